"""Resume points: `resume/<steps>.zip`, an ordinary checkpoint with the rest of the run's state added."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zoo.agents.save import save_model
from zoo.errors import ZooError
from zoo.files import atomic
from zoo.runs.folder import RunFolder
from zoo.runs.layout import resume_points
from zoo.training.resume import state
from zoo.training.resume.packing import pack, unpack
from zoo.training.run import Run

FORMAT = 1
KEPT = 2  # the newest, and one to fall back on


class DamagedPointError(ZooError):
    """A resume point that can't be used."""


def write_point(run: Run, folder: RunFolder, log_offsets: dict[str, Any], keep: int = KEPT) -> Path:
    """Write a point, and only then delete those that retention no longer keeps."""
    buffer = getattr(run.model, "replay_buffer", None)
    tree = {
        "format": FORMAT,
        "run": {"id": run.id, "start_steps": run.start_steps, "options": run.options.lasting()},
        "books": log_offsets | {"callbacks": state.capture_callbacks(run.callbacks)},
        "chance": state.capture_rng_state(run.model),
        "episodes": state.capture_episodes(run),
        "buffer": None if buffer is None else state.capture_buffer(buffer),
    }
    path = folder.point(run.model.num_timesteps)
    for leftover in folder.path.glob("**/.partial-*"):  # of a save that was killed; we hold the run's lock
        leftover.unlink()
    with atomic(path) as partial:
        save_model(run.model, partial, run.manifest)
        pack(tree, partial)
    # A point from later than this one is left over from before a fallback.
    earlier = [point for point in resume_points(folder.path) if point.name < path.name]
    for point in set(resume_points(folder.path)) - {path, *earlier[: keep - 1]}:
        point.unlink()
    return path


def read_point(path: Path) -> dict[str, Any]:
    with blamed_on(path):
        tree = unpack(path)
        if tree["format"] > FORMAT:
            raise ZooError(f"{path} has resume format {tree['format']}, from a newer zoo. Upgrade zoo to resume it.")
        if not (tree["run"]["id"].isalnum() and {"books", "chance", "episodes", "buffer"} <= tree.keys()):
            raise ValueError("a part is missing")
        return tree


@contextmanager
def blamed_on(path: Path) -> Iterator[None]:
    """Turn whatever malformed state raises into one error that names its file."""
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        LookupError,
        ValueError,
        TypeError,
        AttributeError,
        OverflowError,
        RuntimeError,
    ) as error:
        raise DamagedPointError(
            f"The resume point {path} is damaged ({error!r}). Move it away to resume from an earlier checkpoint."
        ) from error

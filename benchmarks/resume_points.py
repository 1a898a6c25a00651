"""Time and memory to save and restore a resume point, for HER buffers of two sizes.

python -m benchmarks.resume_points
"""

import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from zoo.agents.buffers import fill_buffer, storage
from zoo.agents.save import save_model
from zoo.run_folder.folder import RunFolder
from zoo.state.buffers import restore_buffer
from zoo.state.capture import read_point
from zoo.training.callback import POINT_SECONDS
from zoo.training.options import Options, Request
from zoo.training.points import KEPT, write_point
from zoo.training.prepare.fresh import prepare_fresh

SIZES = (100_000, 1_000_000)
REPEATS = 5


def measure(work: Callable[[], object]) -> str:
    """The median time, and the peak of memory allocated on top of what the run already holds."""
    seconds = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{statistics.median(seconds):.2f} s | {peak / 1e6:.0f} MB"


def row(size: int, folder: Path) -> str:
    with ExitStack() as stack:
        run = prepare_fresh(stack, Request("sac", "FetchReach", seed=0), Options())
        run.model._setup_learn(1, None)
        buffer = run.model.replay_buffer  # type: ignore[attr-defined]
        rng = np.random.default_rng(0)
        arrays = {name: rng.random((size, *a.shape[1:]), np.float32) for name, a in storage(buffer).items()}
        arrays["dones"] = (np.arange(size) % 50 == 49).reshape(-1, 1)
        fill_buffer(buffer, arrays)

        def save(path: Path) -> None:
            save_model(run.model, path, run.manifest)

        saving = measure(lambda: write_point(run, RunFolder(folder, "FetchReach"), save, {}, {}, KEPT))
        (path,) = (folder / "resume").iterdir()
        restoring = measure(lambda: restore_buffer(buffer, read_point(path)["buffer"]))
        return f"| {size:,} | {path.stat().st_size / 1e6:.0f} MB | {saving} | {restoring} |"


if __name__ == "__main__":
    print("| transitions | file | save | extra memory | restore | extra memory |\n|--:|--:|--:|--:|--:|--:|")
    for transitions in SIZES:
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            print(row(transitions, Path(scratch)))
    print(f"Points are at least {POINT_SECONDS:.0f} s apart.")

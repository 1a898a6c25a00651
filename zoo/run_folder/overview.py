"""`zoo.runs`: what is running, stopped or finished in a folder, how well it did, and what can be deleted."""

import functools
import glob
import os
import re
import stat
import time
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from zoo.errors import ZooError, did_you_mean
from zoo.files import delete, user_path
from zoo.notes import note, recording
from zoo.run_folder import layout, peek
from zoo.run_folder.folder import is_locked, locked, read_status
from zoo.run_folder.history import RunDescription, describe_run, differing, is_log, search
from zoo.run_folder.listing import child, files
from zoo.run_folder.logs import read_evaluations, read_progress

STATES = ("running", "stopped", "finished", "failed", "pruned")
STUDY, SUMMARY = "study.json", "summary.json"  # two folders above a study's trial
MAX_RECORD = 64 * 1024**2  # bytes of either
Row = dict[str, Any]
# The order that people look for: the best score, the furthest run and the largest folder come first.
SORTS: dict[str, Callable[[Row], Any]] = {
    "name": lambda row: row["name"] or row["run"],
    "state": lambda row: STATES.index(row["state"]),
    "algorithm": lambda row: row["algorithm"],
    "env": lambda row: row["env"],
    "steps": lambda row: -row["num_timesteps"],
    "progress": lambda row: row["progress"] and -row["progress"],
    "best": lambda row: row["best_evaluation"] and -row["best_evaluation"]["mean_reward"],
    "last": lambda row: row["last_evaluation"] and -row["last_evaluation"]["mean_reward"],
    "seed": lambda row: row["seed"],
    "age": lambda row: row["age_seconds"],
    "disk": lambda row: -row["disk_bytes"],
}
_BUFFER = re.compile(r"replay_buffer\.pkl|.*_replay_buffer_\d+_steps\.pkl")
_DATA_BYTES = 4 * 1024**2  # of a zip's `data`, which has its counters near the top


def runs(
    folder: str | os.PathLike[str] = "logs", *, sort: str | None = None, reverse: bool = False, clean: bool = False
) -> list[Row]:
    """Describe each run in and below a folder, without loading any agent.

    :param folder: a run folder, or a folder of them
    :param sort: name, state, algorithm, env, steps, progress, best, last, seed, age, disk, or a setting that differs
    :param reverse: turn the order around
    :param clean: first delete the resume points and replay buffers of the finished runs
    :return: what `zoo runs --json` prints: a dict for each run
    """
    if not isinstance(folder, str | os.PathLike) or not isinstance(sort, str | None):
        raise ZooError(f"runs takes a folder's path and the name of a column to sort by, not {folder!r} and {sort!r}.")
    top = user_path(folder)
    if not os.path.isdir(top):  # noqa: PTH112 (never raises)
        raise ZooError(f"There is no folder {top}. Give the folder that holds the runs, as in `zoo runs logs`.")
    with recording():
        found = {path.resolve(): describe_run(path) for path in search(top, _is_run)}.values()
        trial_states = functools.cache(_trial_states)
        monitored = functools.cache(_monitored_folders)
        rows = [_row(about, trial_states, monitored) for about in found]
        _keep_differences(rows)
        rows = _sorted(rows, sort, reverse)
        if clean and remove(deletable_files(top, rows)):
            return runs(top, sort=sort, reverse=reverse)
    return rows


def deletable_files(top: Path, rows: list[Row]) -> dict[Path, list[Path]]:
    """The resume points and buffers of each finished run whose final checkpoint is sound. No link is followed."""
    spare = {}
    for folder in (Path(row["run"]) for row in rows if row["state"] == "finished"):
        found = [
            *layout.resume_points(folder),
            *layout.round_files(folder),
            *(path for path in files(folder) if _BUFFER.fullmatch(path.name)),
        ]
        inside = folder.resolve().is_relative_to(top.resolve())
        own = [path for path in found if inside and path.resolve() == folder.resolve() / path.relative_to(folder)]
        if own and any(peek.is_intact(zip_) and not zip_.is_symlink() for zip_ in layout.finals(folder)):
            spare[folder] = own
        elif own:
            note(f"{folder} is left as it is: its final checkpoint is missing or damaged")
    return spare


def remove(spare: dict[Path, list[Path]]) -> int:
    """Delete what `deletable_files` found, except from a run that has started again since. Return the bytes freed."""
    freed = 0
    for folder, paths in spare.items():
        try:
            with locked(folder):
                if read_status(folder).get("state", "finished") != "finished":
                    raise ZooError("It has been trained since.")
                for path in filter(Path.exists, paths):
                    freed += path.stat().st_size
                    delete(path)
        except ZooError as error:
            note(f"{folder} is left as it is. {error}")
    return freed


def _is_run(folder: Path) -> bool:
    if read_status(folder).get("state") in STATES:
        return True
    logged = any(is_log(file.name) and file.name != layout.PROGRESS for file in files(folder))
    settings = None if logged else layout.settings_folder(folder)
    return logged or bool(layout.resume_points(folder)) or bool(settings and folder.name.startswith(settings.name))


def _row(
    about: RunDescription, trial_states: Callable[[Path], dict[str, str]], monitored: Callable[[], set[Path]]
) -> Row:
    folder, status = about.folder, about.status
    best, last = _evaluations(folder)
    if status.get("state") in STATES:
        state, steps, total = status["state"], _count(status.get("num_timesteps")), status.get("total_timesteps")
    else:
        state, steps, total = _without_status(about, last["num_timesteps"] if last else 0)
    if is_locked(folder) or (state == "stopped" and not status.get("state") and folder.resolve() in monitored()):
        state = "running"
    else:
        state = "stopped" if state == "running" else state  # it was killed
        if (place := folder.absolute()).parent.name == "trials":
            state = trial_states(place.parent.parent).get(place.name, state)
    entries = list(_walk(folder))
    updated = max((entry.stat().st_mtime for entry in entries if not entry.name.startswith(".")), default=0)
    seed, total = about.args.get("seed"), _count(total) or None
    return {
        "run": str(folder),
        "name": about.name,
        "state": state,
        "message": str(status["message"]) if status.get("message") else None,
        "algorithm": about.algorithm,
        "env": about.env_id,
        "seed": seed if isinstance(seed, int) else None,
        "num_timesteps": steps,
        "total_timesteps": total,
        "progress": min(steps / total, 1.0) if total else None,
        "best_evaluation": best,
        "last_evaluation": last,
        "updated": datetime.fromtimestamp(updated, UTC).isoformat(timespec="seconds"),
        "age_seconds": max(round(time.time() - updated, 3), 0),
        "disk_bytes": sum(entry.stat().st_size for entry in entries),
        "settings": about.settings,
    }


def _without_status(about: RunDescription, evaluated: int) -> tuple[str, int, int]:
    """The state, steps and total of a run of RL Zoo or of the first release, from what it left."""
    folder = about.folder
    total = _count(about.args.get("n_timesteps")) or _count(about.recipe.get("n_timesteps"))
    saved = [int(layout.stem(point)) for point in layout.resume_points(folder)[:1]]
    finals = layout.finals(folder)  # which RL Zoo also writes on Ctrl-C
    if finals and (steps := saved[0] if saved else _steps_in(finals[0])):
        return "finished" if steps >= total else "stopped", steps, total
    saved += [layout.periodic_steps(path) or 0 for path in files(folder, ".zip")]
    progress = read_progress(path, "total_timesteps") if (path := child(folder, layout.PROGRESS)) else None
    logged = progress.series.steps[-1:].tolist() if progress and progress.series else []
    return "stopped", max([evaluated, *saved, *map(_count, logged)]), total


def _monitored_folders() -> set[Path]:
    """Where a process has a monitor file open, as far as Linux shows. RL Zoo takes no lock, but does that all along."""
    folders = set()
    for link in glob.iglob("/proc/[0-9]*/fd/*"):  # noqa: PTH207 (Path.glob raises when a process ends meanwhile)
        with suppress(OSError):
            path = Path(link).readlink()
            if path.name.endswith(layout.MONITOR) and os.lstat(link).st_mode & stat.S_IWUSR:  # open for writing
                folders.add(path.parent)
    return folders


def _trial_states(study: Path) -> dict[str, str]:
    """The trials that a study has given up. The first release says so only in its summary."""
    trials = peek.json_object(study / SUMMARY, MAX_RECORD).get("trials")
    pruned = peek.json_object(study / STUDY, MAX_RECORD).get("pruned")
    if pruned is None and isinstance(trials, list):
        ended = (trial for trial in trials if isinstance(trial, dict) and trial.get("state") in ("pruned", "failed"))
        return {str(trial.get("trial")): trial["state"] for trial in ended}
    return dict.fromkeys(map(str, pruned), "pruned") if isinstance(pruned, list) else {}


def _evaluations(folder: Path) -> tuple[Row | None, Row | None]:
    """The best evaluation, which is best_model.zip's, and the last."""
    path = folder / layout.EVALUATIONS
    metrics = read_evaluations(path, "reward", "success") if path.is_file() else {}
    if "reward" not in metrics or not len(known := np.flatnonzero(np.isfinite(metrics["reward"].values))[::-1]):
        return None, None
    reward, success = metrics["reward"], metrics.get("success")

    def described(row: int) -> Row:
        return {
            "num_timesteps": _count(reward.steps[row]),
            "mean_reward": float(reward.values[row]),
            "success_rate": float(success.values[row]) if success and np.isfinite(success.values[row]) else None,
        }

    return described(known[reward.values[known].argmax()]), described(known[0])


def _keep_differences(rows: list[Row]) -> None:
    """Keep each run's settings that vary among the runs of its algorithm and env. One that it lacks is None."""
    peers = defaultdict(list)
    for row in rows:
        peers[row["algorithm"], row["env"]].append(row)
    for group in peers.values():
        keys = differing([row["settings"] for row in group])
        for row in group:
            row["settings"] = {key: row["settings"].get(key) for key in keys}


def _sorted(rows: list[Row], sort: str | None, reverse: bool) -> list[Row]:
    """A run that lacks the value comes last, in either direction."""
    if sort is None:
        return rows[::-1] if reverse else rows
    known = [*SORTS, *sorted({key for row in rows for key in row["settings"]})]
    if sort not in known:
        raise ZooError(f"Can't sort by {sort!r}.{did_you_mean(sort, known)} Choose from {', '.join(known)}.")
    value = SORTS.get(sort) or (lambda row: row["settings"].get(sort))

    def order(row: Row) -> tuple[int, Any]:
        return (0, value(row)) if isinstance(value(row), int | float) else (1, str(value(row)).lower())

    having = sorted((row for row in rows if value(row) is not None), key=order, reverse=reverse)
    return having + [row for row in rows if value(row) is None]


def _walk(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """The files below a folder, each with its `stat` read. A live run deletes some as we look."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _walk(entry.path)
            elif not entry.is_symlink():
                with suppress(OSError):
                    entry.stat()
                    yield entry


def _steps_in(checkpoint: Path) -> int:
    try:
        with zipfile.ZipFile(checkpoint) as archive, archive.open("data") as data:
            found = re.search(rb'\n    "num_timesteps": *(\d{1,15})', data.read(_DATA_BYTES))
    except Exception:  # zipfile has no one error for a damaged file
        return 0
    return int(found[1]) if found else 0


def _count(value: object) -> int:
    """A number of steps from someone's file; 0 for anything else."""
    return int(value) if isinstance(value, int | float) and 0 <= value < 1e18 else 0

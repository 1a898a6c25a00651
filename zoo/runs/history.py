"""Finding run folders, ours and RL Zoo's, and reading how each went."""

import os
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.algorithms import ALGORITHMS
from zoo.recipes.yaml_files import read_yaml
from zoo.runs.layout import ARGS, CONFIG, EVALUATIONS, METRICS_ZIP, MONITOR, SEARCH_DEPTH, settings_folder
from zoo.runs.listing import child, files, folders
from zoo.runs.logs import File, Monitor, Series, read_evaluations, read_monitor


@dataclass(frozen=True)
class RunHistory:
    folder: Path
    algorithm: str
    env_id: str | None
    settings: dict[str, Any]  # the recipe and the env's arguments: runs that agree on them are seeds of one trial
    start_steps: int
    training: Series | None
    evaluations: Series | None


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The run folders in and below `paths`, each once. A file of a run stands for the run."""
    found: dict[Path, Path] = {}
    for given in paths:
        path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        if not path.exists():
            raise ZooError(
                f"There is no {path}. Give a run folder, such as logs/ppo/CartPole-v1_1, or a folder of them."
            )
        runs = list(_search(path, SEARCH_DEPTH) if path.is_dir() else _search(path.parent, 0))
        if not runs:
            raise ZooError(
                f"{path} has no {MONITOR} or {EVALUATIONS} to draw. "
                "Give a folder that `zoo train` or RL Zoo wrote, or a folder of them."
            )
        for run in runs:
            found.setdefault(run.resolve(), run)
    return list(found.values())


def read_run(folder: Path) -> RunHistory:
    with ExitStack() as stack:
        logs = _logs(folder) or _zipped_logs(folder / METRICS_ZIP, stack)
        monitors = {file.name: monitor for file in logs if file.name != EVALUATIONS and (monitor := read_monitor(file))}
        evaluations = next((read_evaluations(file) for file in logs if file.name == EVALUATIONS), None)
    args, recipe = _settings(folder, ARGS), _settings(folder, CONFIG)
    start_steps = max((monitor.start_steps for monitor in monitors.values()), default=0)
    training = _merged(monitors, recipe, start_steps)
    if training and evaluations:
        evaluations = replace(evaluations, time=np.interp(evaluations.steps, training.steps, training.time))

    named = folder.resolve()
    algorithm = args.get("algo") or (named.parent.name if named.parent.name.lower() in ALGORITHMS else named.name)
    env_id = args.get("env") or next((monitor.env_id for monitor in monitors.values() if monitor.env_id), None)
    settings = {str(key): value for key, value in recipe.items() if key != "n_timesteps"}
    if args.get("env_kwargs"):
        settings["env_kwargs"] = args["env_kwargs"]
    return RunHistory(
        folder, str(algorithm), str(env_id) if env_id else None, settings, start_steps, training, evaluations
    )


def _search(folder: Path, depth: int) -> Iterator[Path]:
    if _logs(folder) or (folder / METRICS_ZIP).is_file():
        yield folder
    elif depth:
        for below in sorted(folders(folder), key=_natural_order):
            yield from _search(below, depth - 1)


def _natural_order(entry: File) -> str:
    """`run_2` comes before `run_10`."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), entry.name)


def _logs(folder: Any) -> list[File]:
    found = (file for file in files(folder) if file.name.lower().endswith(MONITOR) or file.name == EVALUATIONS)
    return sorted((file for file in found if file.is_file()), key=_natural_order)


def _zipped_logs(path: Path, stack: ExitStack) -> list[File]:
    try:
        return _logs(zipfile.Path(stack.enter_context(zipfile.ZipFile(path))))
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        note(f"{path} is left out: it is not a readable zip")
        return []


def _settings(folder: Path, name: str) -> dict[Any, Any]:
    """One of RL Zoo's YAML files, from `<env>/` in a run or from the top of a Hub repo."""
    path = child(settings_folder(folder), name) or child(folder, name)
    try:
        settings = read_yaml(path) if path else None
    except ZooError as error:
        note(f"{name} is left out: {error}")
        return {}
    return settings if isinstance(settings, dict) else {}


def _merged(monitors: dict[str, Monitor], recipe: dict[Any, Any], start_steps: int) -> Series | None:
    """Every env's episodes in one series, placed at the run's total step count.

    Envs step together, so `<rank>.monitor.csv` counts one step in `n_envs`, however few of the files were kept.
    A file without a rank is VecMonitor's, and counts them all.
    """
    parts = [monitor.episodes for monitor in monitors.values() if len(monitor.episodes.steps)]
    if not parts:
        return None
    n_envs, planned = len(monitors), recipe.get("n_envs")
    if isinstance(planned, int | float) and n_envs < planned < 1e9 and all(name[0].isdigit() for name in monitors):
        n_envs = int(planned)
    steps = start_steps + np.concatenate([part.steps for part in parts]) * n_envs / _frame_skip(recipe)
    order = np.argsort(steps, kind="stable")
    time, reward, success = (
        np.concatenate([getattr(part, field) for part in parts])[order] for field in ("time", "reward", "success")
    )
    return Series(steps[order], time, reward, success)


def _frame_skip(recipe: dict[Any, Any]) -> int:
    """Under AtariWrapper, the monitor counts frames rather than the agent's steps."""
    wrappers = str(recipe.get("env_wrapper"))
    chosen = re.search(r"frame_skip\W+([1-9]\d?)", wrappers)
    return 1 if "AtariWrapper" not in wrappers else int(chosen[1]) if chosen else 4

"""From a SOURCE to its logs, which are all that is downloaded of a Hub repo."""

import os
from collections.abc import Iterable
from pathlib import Path

from zoo.errors import ZooError
from zoo.run_folder.history import RunHistory, find_runs, is_log, read_run
from zoo.run_folder.layout import ARGS, CONFIG, EVALUATIONS, METRICS_ZIP, MONITOR, PROGRESS
from zoo.sources.address import Address, is_explicit, is_repo_id, parse_address
from zoo.sources.local import find_path
from zoo.sources.shipped import PREFIX, shipped_history
from zoo.sources.source import read_origin


def read_histories(sources: Iterable[str | os.PathLike[str]], metric: str) -> list[RunHistory]:
    """One metric of the runs that the sources mean, or hold. A run that is named twice counts once."""
    histories: dict[Path, RunHistory] = {}
    for source in sources:
        if isinstance(source, str) and source.lower().startswith(PREFIX) and not find_path(source):
            history = shipped_history(source, metric)
            histories[history.about.folder] = history
        else:
            folders = {folder.resolve(): folder for folder in _find_logs(source)}
            histories |= {key: read_run(folder, metric) for key, folder in folders.items() if key not in histories}
    return list(histories.values())


def _find_logs(source: str | os.PathLike[str]) -> list[Path]:
    if not isinstance(source, str | os.PathLike) or not (text := os.fspath(source)).strip() or "\0" in text:
        raise ZooError(f"{source!r} is not a run. Give a run folder, a folder of them or a Hub repo.")
    absent = f"There is no {text}. Give a run folder, such as logs/ppo/CartPole-v1_1, a folder of them or a Hub repo."
    if path := Path(text) if os.path.isdir(text) else find_path(text):  # noqa: PTH112 (never raises)
        runs = find_runs(path)
        if not runs and (origin := read_origin(path if path.is_dir() else path.parent)):
            runs = _on_the_hub(Address(origin.repo_id, origin.commit))  # it was pulled without them
    elif is_explicit(text):
        runs = _on_the_hub(parse_address(text))
    elif isinstance(source, str) and is_repo_id(text.partition("@")[0]):
        from zoo.sources.client import NoRepoError, OutageError

        try:
            runs = _on_the_hub(parse_address(text))
        except (NoRepoError, OutageError) as error:  # `logs/ppo` may as well be a mistyped path
            mistyped = isinstance(error, NoRepoError) or Path(text).parent.is_dir()
            raise (ZooError if mistyped else type(error))(f"{absent} {error}") from error
    else:
        raise ZooError(absent)
    if not runs:
        raise ZooError(
            f"{text} has no {MONITOR}, {EVALUATIONS} or {PROGRESS} to draw. "
            "Give a folder or a repo that `zoo` or RL Zoo wrote, or a folder of them."
        )
    return runs


def _on_the_hub(address: Address) -> list[Path]:
    from zoo.sources.snapshot import open_snapshot

    snapshot = open_snapshot(address.repo_id, address.revision)
    file = address.file or ""
    folder = file if file in snapshot.folders else file.rpartition("/")[0]
    names = {path: path.rpartition("/")[2] for path in snapshot.sizes if not folder or path.startswith(f"{folder}/")}
    wanted = [path for path, name in names.items() if is_log(name) or name in (METRICS_ZIP, ARGS, CONFIG)]
    if not wanted:
        return []
    root = snapshot.download(wanted)
    snapshot.remember()
    return find_runs(root / folder)

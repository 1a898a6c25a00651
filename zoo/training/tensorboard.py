"""TensorBoard's event files, which lie outside the run's folder."""

import functools
import os
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import TensorBoardOutputFormat

from zoo.files import delete, sync, write_text
from zoo.notes import note
from zoo.run_folder.writers import truncate
from zoo.state.slots import Discard


class TensorBoardEvents(TensorBoardOutputFormat):
    """TensorBoard's files. They bear the run's id, and no file without it is ever touched."""

    def __init__(self, folder: Path, run_folder: Path, run_id: str, step_offset: int = 0) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.folder, self.run_folder, self.run_id, self._step_offset = folder, run_folder, run_id, step_offset
        self._earlier = {path.name for path in _event_files(folder, run_id)}
        write_text(_owner_file(folder, run_id), _route(folder, run_folder))
        self.writer = SummaryWriter(str(folder), filename_suffix=f".{run_id}")
        self._is_closed = False

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        excluded = {key: ("",) if key.startswith("time/") else formats for key, formats in key_excluded.items()}
        super().write(key_values, excluded, step + self._step_offset)

    def offset(self) -> dict[str, Any]:
        self.writer.flush()
        files = _event_files(self.folder, self.run_id)
        for path in files:
            if path.name not in self._earlier:
                sync(path)
        folder = _route(self.run_folder, self.folder)
        sizes = {path.name: path.stat().st_size for path in files}
        return {"run": self.run_folder.resolve().name, "folder": folder, "sizes": sizes}


class LazyEvents(TensorBoardOutputFormat):
    """For a finished round, which adds no file unless the script writes to it."""

    def __init__(self, folder: Path, is_dropped: bool) -> None:
        self._folder, self._is_dropped, self._is_closed = folder, is_dropped, False

    @functools.cached_property
    def writer(self) -> Any:  # type: ignore[override]
        from torch.utils.tensorboard import SummaryWriter

        return Discard() if self._is_dropped else SummaryWriter(str(self._folder))


def rewind_events(run_folder: Path, run_id: str, offsets: dict[str, Any], *, truncates: bool) -> Path | None:
    """The folder of the run's events, with its files as they were at a resume point."""
    folder, sizes = run_folder / offsets["folder"], offsets["sizes"]
    if offsets["run"] != run_folder.resolve().name or not _belongs_to(folder, run_folder, run_id, sizes):
        note("the run was copied or parted from its TensorBoard folder; --tensorboard-log starts another")
        return None
    for path in _event_files(folder, run_id) if truncates else ():
        truncate(path, sizes[path.name]) if path.name in sizes else delete(path)
    return folder


def _route(start: Path, end: Path) -> str:
    """The way from one folder to another: relative, so that they can move together, unless they are on two drives."""
    try:
        return os.path.relpath(end.resolve(), start.resolve())
    except ValueError:
        return str(end.resolve())


def _owner_file(folder: Path, run_id: str) -> Path:
    return folder / f".zoo-{run_id}"


def _belongs_to(folder: Path, run_folder: Path, run_id: str, sizes: dict[str, int]) -> bool:
    """A resume point may be a stranger's, so the folder that it names must itself name the run, or know its files."""
    if _owner_file(folder, run_id).is_file():
        return (folder / _owner_file(folder, run_id).read_text(encoding="utf-8")).resolve() == run_folder.resolve()
    return len(run_id) == 16 and bool(sizes) and sizes.keys() <= {path.name for path in _event_files(folder, run_id)}


def _event_files(folder: Path, run_id: str) -> list[Path]:
    return [path for path in folder.glob("events.out.tfevents.*") if path.suffix == f".{run_id}"]

"""A run's logs: progress.csv, the monitor files and TensorBoard's events.

Each can be marked and later rewound to the mark, so that a resumed run repeats no row and misses none.
"""

import csv
import io
import json
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from numbers import Number
from pathlib import Path
from typing import Any

from stable_baselines3.common.logger import KVWriter, TensorBoardOutputFormat

from zoo.files import atomic, sync, write_text
from zoo.notes import note


def _csv(rows: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _append(path: Path, text: str) -> None:
    with path.open("a", encoding="utf-8", newline="") as file:
        file.write(text)


def _cut(path: Path, size: int) -> None:
    if path.stat().st_size > size:
        with atomic(path) as partial, path.open("rb") as file:
            partial.write_bytes(file.read(size))


class ProgressCsv(KVWriter):
    """SB3's progress.csv. It gains columns as new values appear, so its mark is a number of rows."""

    def __init__(self, folder: Path, mark: int = 0) -> None:
        self.path = folder / "progress.csv"
        self.columns, rows = self._read()
        self._rewrite(rows[:mark])

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        values = {
            key: value
            for key, value in key_values.items()
            if isinstance(value, Number | str) and "csv" not in (key_excluded.get(key) or ())
        }
        if new := sorted(values.keys() - self.columns):
            self.columns += new
            self._rewrite(self._read()[1])
        _append(self.path, _csv([[str(values.get(column, "")) for column in self.columns]]))
        self.rows += 1

    def mark(self) -> int:
        sync(self.path)
        return self.rows

    def close(self) -> None:
        pass

    def _read(self) -> tuple[list[str], list[list[str]]]:
        text = self.path.read_text(encoding="utf-8-sig", errors="replace") if self.path.exists() else ""
        columns, *rows = list(csv.reader(io.StringIO(text))) or [[]]
        return columns, rows

    def _rewrite(self, rows: list[list[str]]) -> None:
        padded = [row + [""] * (len(self.columns) - len(row)) for row in rows]
        write_text(self.path, _csv([self.columns, *padded]) if self.columns else "")
        self.rows = len(rows)


class MonitorFiles:
    """One `<rank>.monitor.csv` for each env, with a row for each episode. Their mark is their sizes."""

    def __init__(
        self, folder: Path, n_envs: int, header: dict[str, Any], extra: Sequence[str], mark: Sequence[int] = ()
    ) -> None:
        self.paths = [folder / f"{rank}.monitor.csv" for rank in range(n_envs)]
        self.extra = extra
        self._pending: defaultdict[int, list[list[Any]]] = defaultdict(list)
        for rank, path in enumerate(self.paths):
            if rank < len(mark) and path.exists():
                _cut(path, mark[rank])
            else:
                write_text(
                    path, f"#{json.dumps({'t_start': time.time(), **header})}\n" + _csv([["r", "l", "t", *extra]])
                )

    def add(self, rank: int, info: dict[str, Any], seconds: float) -> None:
        episode = info["episode"]
        row = [episode["r"], episode["l"], round(seconds, 6), *(info.get(key, "") for key in self.extra)]
        self._pending[rank].append([str(value) for value in row])

    def flush(self) -> None:
        while self._pending:
            rank, rows = self._pending.popitem()
            _append(self.paths[rank], _csv(rows))

    def mark(self) -> list[int]:
        self.flush()
        for path in self.paths:
            sync(path)
        return [path.stat().st_size for path in self.paths]


class Events(TensorBoardOutputFormat):
    """TensorBoard's files. They bear the run's id, and no file without it is ever touched."""

    def __init__(self, folder: Path, run_folder: Path, run_id: str, sizes: dict[str, int] | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.folder, self.run_folder, self.run_id = folder, run_folder, run_id
        for path in _event_files(folder, run_id):
            if sizes and path.name in sizes:
                _cut(path, sizes[path.name])
            else:
                path.unlink()
        self.writer = SummaryWriter(str(folder), filename_suffix=f".{run_id}")
        self._is_closed = False

    @classmethod
    def rewound(cls, run_folder: Path, run_id: str, mark: dict[str, Any]) -> "Events | None":
        folder = run_folder / mark["folder"]
        if mark["run"] == run_folder.resolve().name and folder.is_dir() and _event_files(folder, run_id):
            return cls(folder, run_folder, run_id, mark["sizes"])
        note("the run was copied or parted from its TensorBoard folder; --tensorboard-log starts another")
        return None

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        excluded = {key: ("",) if key.startswith("time/") else formats for key, formats in key_excluded.items()}
        super().write(key_values, excluded, step)

    def mark(self) -> dict[str, Any]:
        self.writer.flush()
        files = _event_files(self.folder, self.run_id)
        for path in files:
            sync(path)
        folder = os.path.relpath(self.folder.resolve(), self.run_folder.resolve())
        sizes = {path.name: path.stat().st_size for path in files}
        return {"run": self.run_folder.resolve().name, "folder": folder, "sizes": sizes}


def _event_files(folder: Path, run_id: str) -> list[Path]:
    return [path for path in folder.glob("events.out.tfevents.*") if path.suffix == f".{run_id}"]

"""Writing a run's logs. Each can be rewound to an offset, so that a resumed run repeats no row and misses none."""

import csv
import io
import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from zoo.files import atomic, delete, sync, when_released, write_text
from zoo.run_folder.layout import EVALUATIONS, MONITOR, PROGRESS


def _csv(rows: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _append(path: Path, text: str) -> None:
    with when_released(path, lambda: path.open("a", encoding="utf-8", newline="")) as file:
        file.write(text)


def truncate(path: Path, size: int) -> None:
    if path.stat().st_size > size:
        with atomic(path) as partial, path.open("rb") as file:
            partial.write_bytes(file.read(size))


class ProgressCsv:
    """SB3's progress.csv. It gains columns as new values appear, so its offset is a number of rows."""

    def __init__(self, folder: Path, offset: int = 0, size: int | None = None) -> None:
        """If the file still has the `size` that it had at `offset`, there is nothing to rewind."""
        self.path, self.rows = folder / PROGRESS, offset
        if size and self.path.is_file() and self.path.stat().st_size == size:
            with self.path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
                self.columns = next(csv.reader(file))
        else:
            self.columns, rows = self._read()
            self._rewrite(rows[:offset])

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]]) -> None:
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

    def offset(self) -> int:
        sync(self.path)
        return self.rows

    def _read(self) -> tuple[list[str], list[list[str]]]:
        text = self.path.read_text(encoding="utf-8-sig", errors="replace") if self.path.exists() else ""
        columns, *rows = list(csv.reader(io.StringIO(text))) or [[]]
        return columns, rows

    def _rewrite(self, rows: list[list[str]]) -> None:
        padded = [row + [""] * (len(self.columns) - len(row)) for row in rows]
        write_text(self.path, _csv([self.columns, *padded]) if self.columns else "")
        self.rows = len(rows)


class MonitorFiles:
    """One `<rank>.monitor.csv` for each env, with a row for each episode. Their offsets are their sizes."""

    def __init__(
        self, folder: Path, n_envs: int, header: dict[str, Any], extra: Sequence[str], offset: Sequence[int] = ()
    ) -> None:
        self.paths = [folder / f"{rank}.{MONITOR}" for rank in range(n_envs)]
        self.extra, self._unsynced = extra, set[Path]()
        self._pending: defaultdict[int, list[list[Any]]] = defaultdict(list)
        for rank, path in enumerate(self.paths):
            if rank < len(offset) and path.exists():
                truncate(path, offset[rank])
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
            self._unsynced.add(self.paths[rank])

    def offset(self) -> list[int]:
        self.flush()
        while self._unsynced:
            sync(self._unsynced.pop())
        return [path.stat().st_size for path in self.paths]


def has_other_monitors(folder: Path) -> bool:
    """Whether a Monitor of the user's writes there. Readers would count each episode twice if we did too."""
    for path in folder.glob(f"*{MONITOR}"):
        with path.open("rb") as file:
            if b'"start_steps"' not in file.readline(4096):
                return True
    return False


def write_evaluations(folder: Path, history: Mapping[int, Sequence[list[Any]]]) -> None:
    """As SB3's EvalCallback writes them. Each step has its episodes' rewards, lengths and successes."""
    if not history:
        delete(folder / EVALUATIONS)
        return
    columns = zip(("results", "ep_lengths", "successes"), zip(*history.values(), strict=True), strict=True)
    arrays: dict[str, Any] = {name: _padded(rows) for name, rows in columns if any(rows)}
    with atomic(folder / EVALUATIONS) as partial:
        np.savez(partial, timesteps=np.array(list(history)), **arrays)


def _padded(rows: Sequence[list[Any]]) -> np.ndarray:
    """Rows differ in length when a resume changes --eval-episodes; the short ones are padded with NaN."""
    width = max(map(len, rows))
    return np.array([row + [np.nan] * (width - len(row)) for row in rows])

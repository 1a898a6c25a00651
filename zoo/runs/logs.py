"""The two logs that SB3 keeps of a run's episodes: Monitor's CSV files and EvalCallback's evaluations.npz."""

import csv
import io
import math
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from zoo.files import decode_text
from zoo.notes import note

File = Path | zipfile.Path
MAX_BYTES = 256 * 1024**2  # some ten million episodes
_GROUPED = re.compile(r"\d{1,3}([.,]\d{3})+")
_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_DAMAGE = (
    OSError,
    ValueError,
    TypeError,
    KeyError,
    EOFError,
    RuntimeError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
)


@dataclass(frozen=True)
class Series:
    """Results in the order of training, one per episode or per evaluation. What is unknown is NaN."""

    steps: np.ndarray
    time: np.ndarray  # seconds
    reward: np.ndarray
    success: np.ndarray  # from 0 to 1


@dataclass(frozen=True)
class Monitor:
    episodes: Series  # whose steps are the file's own, from 0
    env_id: str | None
    start_steps: int  # the steps of the agent that this run went on from


def read_monitor(file: File) -> Monitor | None:
    """Read a monitor.csv, also as a spreadsheet saves it or as a crash leaves it. What is left out gets a note."""
    try:
        lines = decode_text(_read(file)).replace("\0", "").splitlines()
        start, delimiter, columns = _header(lines)
        cells = [row for row in csv.reader(lines[start + 1 :], delimiter=delimiter) if "".join(row).strip()]
    except (*_DAMAGE, csv.Error) as error:
        note(f"{file} is left out: {error}")
        return None
    places = [columns.index(name) if name in columns else None for name in ("l", "t", "r", "is_success")]
    texts = ([row[place] if place is not None and place < len(row) else "" for place in places] for row in cells)
    table = np.array([[_length(length), *map(_number, rest)] for length, *rest in texts]).reshape(-1, 4)
    whole = (table[:, 0] > 0) & np.isfinite(table[:, :2]).all(axis=1)
    if unread := np.flatnonzero(~(whole & np.isfinite(table[:, 2]))[:-1]).tolist():  # the last may be half written
        note(f"{file}: {len(unread)} rows are left out, from episode {unread[0] + 1}: r, l or t is not a number")
    length, time, reward, success = table[whole].T
    # A monitor that appends to an older file starts its clock again.
    elapsed = np.diff(time, prepend=0.0)
    time = np.cumsum(np.where(elapsed < 0, time, elapsed))

    comment = " ".join(lines[:start]).replace('"', "")
    env_id = re.search(r"env_id: *(?!null|None)([^\s,;}]+)", comment)
    start_steps = re.search(r"start_steps: *(\d{1,15})", comment)
    episodes = Series(np.cumsum(length), time, reward, success)
    return Monitor(episodes, env_id[1] if env_id else None, int(start_steps[1]) if start_steps else 0)


def read_evaluations(file: File) -> Series | None:
    """The mean result of each evaluation. Pickled arrays, which old versions could write, are never loaded."""
    try:
        with np.load(io.BytesIO(_read(file)), allow_pickle=False) as arrays:
            if sum(member.file_size for member in arrays.zip.infolist()) > MAX_BYTES:
                raise ValueError("it is too large")
            steps = arrays["timesteps"].astype(float).ravel()
            reward, unknown = _row_means(arrays["results"], len(steps)), np.full(len(steps), np.nan)
            try:
                success = _row_means(arrays["successes"], len(steps))
            except (KeyError, ValueError):
                success = unknown
    except _DAMAGE:
        note(f"{file} is left out: it is damaged, or its `timesteps` and `results` are not tables of numbers")
        return None
    return Series(steps, unknown, reward, success)


def _row_means(results: np.ndarray, rows: int) -> np.ndarray:
    if len(results) != rows or not results.size:
        raise ValueError("the evaluations and their steps don't match")
    return results.astype(float).reshape(rows, -1).mean(axis=1)


def _read(file: File) -> bytes:
    with file.open("rb") as stream:
        raw = stream.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError(f"it is over {MAX_BYTES // 1024**2} MB")
    return raw


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its column names."""
    for number, line in enumerate(lines[:20]):
        for delimiter in ",;\t|":
            columns = [name.strip(" \t\"'").lower().replace(" ", "_") for name in line.split(delimiter)]
            if {"r", "l", "t"} <= set(columns):
                return number, delimiter, columns
    raise ValueError("it has no header with the columns r, l and t")


def _length(cell: str) -> float:
    """A length is whole, so the mark in `1,000` or `1.000` groups thousands."""
    return _number(re.sub(r"[.,]", "", cell) if _GROUPED.fullmatch(cell) else cell)


def _number(cell: str) -> float:
    if not cell:
        return math.nan
    try:
        return float(cell)
    except ValueError:
        text = re.sub(r"[\s'\"]", "", cell).lower().replace("\u2212", "-")
    if "," in text and "." in text:  # the first of the two groups thousands
        text = text.replace("," if text.index(",") < text.index(".") else ".", "")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return _WORDS.get(text, math.nan)

"""A replay buffer in a resume point: its filled rows, which are read straight into the live one."""

from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer

from zoo.agents import buffers
from zoo.notes import note
from zoo.state.contents import digest_of
from zoo.state.packing import Stored, loaded

_NOT_EXPERIENCE = ("infos", "ep_start", "ep_length")


def capture_buffer(buffer: ReplayBuffer) -> dict[str, Any]:
    rows = buffers.filled_rows(buffer)
    return {
        "layout": _layout(buffer),
        "pos": int(buffer.pos),
        "full": bool(buffer.full),
        "open_episodes": getattr(buffer, "_current_ep_start", None),
        "rows": {name: array[:rows] for name, array in buffers.storage(buffer).items()},
    }


def restore_buffer(buffer: ReplayBuffer, saved: dict[str, Any]) -> str | None:
    """Put the experience back. Unless each row is where it was, return the reason."""
    if saved.get("lacks_text"):
        note(
            "this resume is not exact if compute_reward reads text in `info`, which stayed on the machine that saved it"
        )
    if saved["layout"] != _layout(buffer):
        buffers.fill_buffer(buffer, buffers.oldest_first(loaded(saved["rows"]), saved["pos"], saved["full"]))
        return "the buffer has changed"
    for name, array in buffers.storage(buffer).items():
        rows = saved["rows"][name]
        if isinstance(rows, Stored):
            rows.read(out=array)
        elif len(rows):
            array[: len(rows)] = loaded(rows)
    if isinstance(buffer, HerReplayBuffer) and buffer.size() and not saved["full"]:
        buffer.ep_length[saved["pos"] :] = 0  # a live buffer may have got further than its point
    if not 0 <= saved["pos"] < buffer.buffer_size:
        raise ValueError("the buffer's position lies outside it")
    buffer.pos, buffer.full = int(saved["pos"]), bool(saved["full"])
    if saved["open_episodes"] is not None:
        buffer._current_ep_start[:] = loaded(saved["open_episodes"])  # type: ignore[attr-defined]
    _check_episode_index(buffer)
    return None


def rows_digest(buffer: ReplayBuffer) -> str:
    """Of the experience. HER fills in its index of an episode only once that has ended."""
    tables = {name: table for name, table in buffers.storage(buffer).items() if name not in _NOT_EXPERIENCE}
    return digest_of([buffer.pos, buffer.full, [table[: buffer.size()] for table in tables.values()]])


def restore_from_later(buffer: ReplayBuffer, saved: dict[str, Any], later: dict[str, Any]) -> bool:
    """Give a buffer whose position is restored the rows that a later point has there. Tell if they are the same."""
    if later["layout"] == _layout(buffer):
        for name, array in buffers.storage(buffer).items():
            rows, filled = later["rows"][name], array[: buffers.filled_rows(buffer)]
            if isinstance(rows, Stored):
                rows.read(out=filled, in_part=True)
            elif len(rows):
                filled[: len(rows)] = loaded(rows)[: len(filled)]
    if isinstance(buffer, HerReplayBuffer):
        for env, start in enumerate(buffer._current_ep_start):
            open_rows = (start + np.arange((buffer.pos - start) % buffer.buffer_size)) % buffer.buffer_size
            buffer.ep_length[open_rows, env] = 0
        _check_episode_index(buffer)
    return rows_digest(buffer) == saved.get("digest")


def _check_episode_index(buffer: ReplayBuffer) -> None:
    """The fast engine follows HER's episode index without checking bounds."""
    for name in ("ep_start", "ep_length", "_current_ep_start"):
        index = getattr(buffer, name, np.zeros(1))[: max(buffers.filled_rows(buffer), buffer.n_envs)]
        if index.min() < 0 or index.max() > buffer.buffer_size:
            raise ValueError(f"the buffer's {name} points outside it")


def _layout(buffer: ReplayBuffer) -> dict[str, Any]:
    return {"rows": buffer.buffer_size, "envs": buffer.n_envs, "arrays": sorted(buffers.storage(buffer))}


def tables_of(buffer: ReplayBuffer | None) -> list[np.ndarray]:
    """The arrays that have a row for each step. HER's `infos` is one even where it is not used."""
    if buffer is None:
        return []
    return [*buffers.storage(buffer).values(), *([buffer.infos] if isinstance(buffer, HerReplayBuffer) else [])]


def empty(buffer: ReplayBuffer) -> None:
    buffer.reset()
    if isinstance(buffer, HerReplayBuffer):
        buffer._current_ep_start[:] = 0

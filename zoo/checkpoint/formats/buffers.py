"""Any SB3 version's `replay_buffer.pkl` as arrays under today's names: filled rows only, oldest first."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np

from zoo.checkpoint.formats.damage import MAX_PICKLE_STEPS, reading, refuse_non_pickle
from zoo.checkpoint.formats.inert import Instance, foreign_names
from zoo.checkpoint.formats.unpickle import unpickle
from zoo.errors import ZooError
from zoo.recipes.values import is_plain

Arrays = dict[str, np.ndarray]
_GOAL_KEYS = {"observation": "next_obs", "achieved_goal": "next_achieved_goal", "desired_goal": "next_desired_goal"}


def read_replay_buffer(path: Path, *, only_a_buffer: bool = False) -> Arrays:
    """Each array has the shape (rows, n_envs, ...). A Dict observation's are named `observations/<key>`.

    `only_a_buffer` refuses a file that names anything more, which matters before it is handed on as it is.
    """
    with reading(path), path.open("rb") as file:
        refuse_non_pickle(file.read(4096), path, "a replay buffer")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream:  # its reads stop at the file's end
            found = unpickle(stream, max_steps=MAX_PICKLE_STEPS + len(stream) // 4)  # HER has a dict per row
        stored = found.value
        state = stored.state if isinstance(stored, Instance) else None
        if not (isinstance(state, dict) and "pos" in state):
            what = f"it asks for {stored.path}, which is not run" if isinstance(stored, Instance) else "it has no rows"
            raise ZooError(f"{path} is not a replay buffer: {what}. Replace or remove that file.")
        if only_a_buffer and (foreign := foreign_names(found.names)):
            raise ZooError(f"{path} also names {foreign[0]}, which plain SB3 would run. Remove that file.")
        if isinstance(state.get("replay_buffer"), Instance):  # offline HER wraps an ordinary buffer
            state = state["replay_buffer"].state
        arrays = _episodes(state) if "episode_lengths" in state else _rows(state)
        if len({array.shape[:2] for array in arrays.values()}) != 1 or arrays["rewards"].ndim != 2:
            raise ValueError("its arrays have different numbers of rows")
        if any(array.dtype.kind not in "biuf" for key, array in arrays.items() if key != "infos"):
            raise ValueError("it holds something other than numbers")
        return arrays


def _rows(state: dict[str, Any]) -> Arrays:
    size, position = len(state["rewards"]), int(state["pos"])
    if not 0 <= position <= size:
        raise ValueError("its position is outside it")
    shares_rows = state.get("next_observations") is None  # each next observation is then the following row's
    rows = (np.arange(int(shares_rows), size) + position) % size if state["full"] else np.arange(position)
    arrays = {key: state[key][rows] for key in ("actions", "rewards", "dones")}
    if arrays["actions"].ndim == 2:  # before 1.4, a Dict buffer's actions had no axis for the envs
        arrays["actions"] = arrays["actions"][:, None]
    arrays["timeouts"] = state["timeouts"][rows] if "timeouts" in state else np.zeros_like(arrays["dones"])
    following = (state["observations"], (rows + 1) % size) if shares_rows else (state["next_observations"], rows)
    for name, (stored, at) in (("observations", (state["observations"], rows)), ("next_observations", following)):
        parts = {f"{name}/{key}": part for key, part in stored.items()} if isinstance(stored, dict) else {name: stored}
        arrays |= {key: part[at] for key, part in parts.items()}
    if isinstance(state.get("infos"), np.ndarray):
        arrays["infos"] = _infos(state["infos"][rows].reshape(-1)).reshape(arrays["dones"].shape)
    if isinstance(state.get("ep_length"), np.ndarray):
        # HER marks an episode that it cut short by its length alone.
        ends = (state["ep_start"] + state["ep_length"] - 1) % size == np.arange(size)[:, None]
        _end_episodes(arrays, (ends & (state["ep_length"] > 0))[rows])
    return arrays


def _episodes(state: dict[str, Any]) -> Arrays:
    """Before 1.8, HER kept one env's transitions as (episode, step, ...)."""
    stored = state.get("_buffer") or state["buffer"]
    slots, longest = stored["reward"].shape[:2]
    position, lengths = int(state["pos"]), np.clip(state["episode_lengths"], 0, longest)
    lengths[position] = min(state["current_idx"], longest)
    order = np.roll(np.arange(slots), -position - 1) if state["full"] else np.arange(position + 1)
    index, step = np.nonzero(np.arange(longest) < lengths[order, None])
    episode = order[index]
    arrays = {"actions": stored["action"][episode, step][:, None]}
    arrays |= {f"{key}s": stored[key][episode, step] for key in ("reward", "done")}
    for key, following in _GOAL_KEYS.items():
        arrays[f"observations/{key}"] = stored[key][episode, step]
        arrays[f"next_observations/{key}"] = stored[following][episode, step]
    arrays["timeouts"] = np.zeros_like(arrays["dones"])
    infos = state.get("info_buffer") or []
    if len(infos) == slots and all(len(infos[slot]) >= lengths[slot] for slot in order):
        arrays["infos"] = _infos([infos[slot][at][0] for slot, at in zip(episode, step, strict=True)])[:, None]
        timed_out = np.array([bool(info.get("TimeLimit.truncated")) for info in arrays["infos"][:, 0]], dtype=bool)
        arrays["timeouts"][timed_out] = 1
    _end_episodes(arrays, ((step == lengths[episode] - 1) & (episode != position))[:, None])
    return arrays


def _end_episodes(arrays: Arrays, ends: np.ndarray) -> None:
    """An episode that ends without `done` was cut short, as by a time limit."""
    arrays["timeouts"][ends & (arrays["dones"] == 0)] = 1
    arrays["dones"][ends] = 1


def _infos(stored: Any) -> np.ndarray:
    plain = ({key: value for key, value in info.items() if _is_data(value)} for info in stored)
    return np.fromiter(plain, object, len(stored))


def _is_data(value: object) -> bool:
    return not value.dtype.hasobject if isinstance(value, np.ndarray) else is_plain(value)

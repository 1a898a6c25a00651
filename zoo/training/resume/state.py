"""All that training depends on beyond the checkpoint itself, taken between an update and the next rollout."""

from typing import Any

import numpy as np
import torch
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import VecFrameStack

from zoo.agents import buffers
from zoo.agents.global_state import capture_generators, restore_generators
from zoo.envs.recorder import ask
from zoo.envs.vector import layer
from zoo.training.resume.packing import Stored, loaded
from zoo.training.run import Run

_LAST = ("_last_obs", "_last_original_obs", "_last_episode_starts")
_NORMALIZE = ("returns", "old_obs", "old_reward")


def capture_rng_state(model: BaseAlgorithm) -> dict[str, Any]:
    """Every generator, and the action noise. Starting `learn` disturbs these, so they are restored last."""
    return {
        "generators": capture_generators(),
        "action_space": model.action_space.np_random.bit_generator.state,
        "noise": [noise.noise_prev.copy() for noise in _drifting_noises(model)],
    }


def restore_rng_state(model: BaseAlgorithm, rng_state: dict[str, Any]) -> None:
    restore_generators(rng_state["generators"])
    model.action_space.np_random.bit_generator.state = rng_state["action_space"]
    for noise, previous in zip(_drifting_noises(model), rng_state["noise"], strict=False):
        noise.noise_prev = previous


def _drifting_noises(model: BaseAlgorithm) -> list[OrnsteinUhlenbeckActionNoise]:
    noises = getattr(model.action_noise, "noises", [model.action_noise])
    return [noise for noise in noises if isinstance(noise, OrnsteinUhlenbeckActionNoise)]


def capture_callbacks(callbacks: list[BaseCallback]) -> list[dict[str, Any]]:
    """A resume point keeps a callback's numbers, such as `n_calls`, and nothing else of it."""
    return [_numbers(vars(callback)) for callback in callbacks]


def restore_callbacks(callbacks: list[BaseCallback], saved: list[dict[str, Any]]) -> None:
    for callback, numbers in zip(callbacks, saved, strict=False):
        vars(callback).update(
            {key: value for key, value in _numbers(numbers).items() if key in _numbers(vars(callback))}
        )


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if isinstance(value, int | float)}


def capture_episodes(run: Run) -> dict[str, Any]:
    """The episodes in progress, or under `obstacle` the reason that they can't be rebuilt."""
    if obstacle := _obstacle(run):
        return {"obstacle": obstacle}
    records = ask(run.venv, "episode_record")
    if blocked := [record for record in records if "obstacle" in record]:
        return blocked[0]
    normalize = run.model.get_vec_normalize_env()
    lstm = getattr(run.model, "_last_lstm_states", None)
    return {
        "records": records,
        "last": {name: getattr(run.model, name) for name in _LAST},
        "normalize": normalize and {name: getattr(normalize, name, None) for name in _NORMALIZE},
        "frames": [stack.stacked_obs for stack in _frame_stacks(run)],
        "lstm": lstm and [[part.cpu().numpy() for part in pair] for pair in lstm],
    }


def restore_episodes(run: Run, episodes: dict[str, Any]) -> str | None:
    """Rebuild the episodes in progress. If that fails, return the reason."""
    episodes = loaded(episodes)
    if obstacle := episodes.get("obstacle") or _obstacle(run):
        return str(obstacle)
    for rank, record in enumerate(episodes["records"]):
        if not ask(run.venv, "replay_episode", record, rank=rank)[0]:
            return f"replaying the open episode of {run.setup.id} gave another observation"
    run.venv.unwrapped._reset_seeds()  # they were for a first reset, and ARS resets for every candidate
    for name in _LAST:
        setattr(run.model, name, episodes["last"][name])
    if normalize := run.model.get_vec_normalize_env():
        for name in _NORMALIZE:
            setattr(normalize, name, episodes["normalize"][name])
    for stack, frames in zip(_frame_stacks(run), episodes["frames"], strict=True):
        stack.stacked_obs[...] = frames
    if episodes["lstm"]:
        pairs = (tuple(torch.tensor(part, device=run.model.device) for part in pair) for pair in episodes["lstm"])
        run.model._last_lstm_states = RNNStates(*pairs)  # type: ignore[attr-defined]
    return None


def _obstacle(run: Run) -> str | None:
    if run.options.vec_env == "envpool":
        return "the state of EnvPool's simulators can't be saved or rebuilt"
    return "the state of a vec_env_wrapper can't be saved" if run.setup.recipe.get("vec_env_wrapper") else None


def _frame_stacks(run: Run) -> list[Any]:
    wrapper = layer(run.venv, VecFrameStack)
    if wrapper is None:
        return []
    stack = wrapper.stacked_obs
    return list(stack.sub_stacked_observations.values()) if hasattr(stack, "sub_stacked_observations") else [stack]


def capture_buffer(buffer: ReplayBuffer) -> dict[str, Any]:
    rows = buffers.filled_rows(buffer)
    return {
        "layout": _layout(buffer),
        "pos": int(buffer.pos),
        "full": bool(buffer.full),
        "open_episodes": getattr(buffer, "_current_ep_start", None),
        "rows": {name: array[:rows] for name, array in buffers.storage(buffer).items()},
    }


def restore_buffer(buffer: ReplayBuffer, saved: dict[str, Any]) -> bool:
    """Put the experience back, and tell whether each row is where it was."""
    if saved["layout"] != _layout(buffer):
        buffers.fill_buffer(buffer, buffers.oldest_first(loaded(saved["rows"]), saved["pos"], saved["full"]))
        return False
    for name, array in buffers.storage(buffer).items():
        rows = saved["rows"][name]
        if isinstance(rows, Stored):
            rows.read(out=array)
        elif len(rows):
            array[: len(rows)] = loaded(rows)
    if not 0 <= saved["pos"] < buffer.buffer_size:
        raise ValueError("the buffer's position lies outside it")
    buffer.pos, buffer.full = int(saved["pos"]), bool(saved["full"])
    if saved["open_episodes"] is not None:
        buffer._current_ep_start[:] = loaded(saved["open_episodes"])  # type: ignore[attr-defined]
    _check_episode_index(buffer)
    return True


def _check_episode_index(buffer: ReplayBuffer) -> None:
    """The fast engine follows HER's episode index without checking bounds."""
    for name in ("ep_start", "ep_length", "_current_ep_start"):
        index = getattr(buffer, name, np.zeros(1))[: max(buffers.filled_rows(buffer), buffer.n_envs)]
        if index.min() < 0 or index.max() > buffer.buffer_size:
            raise ValueError(f"the buffer's {name} points outside it")


def _layout(buffer: ReplayBuffer) -> dict[str, Any]:
    return {"rows": buffer.buffer_size, "envs": buffer.n_envs, "arrays": sorted(buffers.storage(buffer))}

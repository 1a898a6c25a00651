"""The generators, the callbacks and the buffer, as they are between an update and the next rollout."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise

from zoo.agents import buffers
from zoo.agents.global_state import capture_generators, restore_generators
from zoo.notes import note
from zoo.state.snapshot import load_state_dicts, state_dicts
from zoo.training.resume.packing import Stored, loaded

_SDE_NOISE = ("exploration_mat", "exploration_matrices")


def capture_rng_state(model: BaseAlgorithm, *, noise_is_drawn: bool) -> dict[str, Any]:
    """Every generator, and the action noise. Starting `learn` disturbs these, so they are restored last."""
    sde = _sde(model) if noise_is_drawn else None
    return {
        "sde": sde and [getattr(sde, name).detach().cpu().numpy() for name in _SDE_NOISE],
        "generators": capture_generators(),
        "action_space": model.action_space.np_random.bit_generator.state,
        "noise": [noise.noise_prev.copy() for noise in _drifting_noises(model)],
    }


def restore_rng_state(model: BaseAlgorithm, rng_state: dict[str, Any]) -> None:
    restore_generators(rng_state["generators"])
    model.action_space.np_random.bit_generator.state = rng_state["action_space"]
    for noise, previous in zip(_drifting_noises(model), rng_state["noise"], strict=False):
        noise.noise_prev = previous


def restore_sde_noise(model: Any, rng_state: dict[str, Any]) -> None:
    """SB3 draws it just before a rollout starts, so a point has it, unless the run ended there."""
    if (sde := _sde(model)) is None:
        return
    if not rng_state.get("sde") or len(rng_state["sde"][1]) != model.n_envs:
        getattr(model, "actor", model.policy).reset_noise(model.n_envs)
        return
    for name, array in zip(_SDE_NOISE, rng_state["sde"], strict=True):
        setattr(sde, name, torch.tensor(array, device=model.device).reshape(getattr(sde, name).shape))


def _drifting_noises(model: BaseAlgorithm) -> list[OrnsteinUhlenbeckActionNoise]:
    noises = getattr(model.action_noise, "noises", [model.action_noise])
    return [noise for noise in noises if isinstance(noise, OrnsteinUhlenbeckActionNoise)]


def _sde(model: Any) -> Any:
    """The distribution that holds gSDE's noise."""
    return getattr(model, "actor", model.policy).action_dist if model.use_sde else None


def nested_callbacks(callbacks: Sequence[Any]) -> list[BaseCallback]:
    """With those that they hold, as a CallbackList and an EvalCallback do."""
    found: list[BaseCallback] = []
    for callback in callbacks:
        if isinstance(callback, BaseCallback):
            held = [vars(callback).get(name) for name in ("callback", "callback_on_new_best")]
            listed = callback.callbacks if isinstance(callback, CallbackList) else []
            found += [callback, *nested_callbacks([*held, *listed])]
    return found


def capture_callbacks(callbacks: list[BaseCallback]) -> dict[str, Any]:
    """Each callback's `state_dict()`, and its numbers, such as `n_calls`."""
    return {
        "callbacks": [_numbers(vars(callback)) for callback in callbacks],
        "callback_classes": [type(callback).__name__ for callback in callbacks],
        "callback_states": state_dicts(nested_callbacks(callbacks)),
    }


def restore_callbacks(callbacks: list[BaseCallback], saved: dict[str, Any], *, numbers: bool = True) -> None:
    classes = [type(callback).__name__ for callback in callbacks]
    for rank, (callback, stored) in enumerate(zip(callbacks, saved.get("callbacks", ()), strict=False)):
        if numbers and saved.get("callback_classes", classes)[rank] == classes[rank]:
            known = _numbers(vars(callback))
            vars(callback).update({key: value for key, value in _numbers(stored).items() if key in known})
    load_state_dicts(nested_callbacks(callbacks), saved.get("callback_states", ()))
    if missing := Counter(map(str, saved.get("callback_classes", ()))) - Counter(classes):
        note(f"the run had the callback {', '.join(missing)}, and goes on without; from Python, pass it as callback=")


def _numbers(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if isinstance(value, int | float)}


def start_afresh(model: BaseAlgorithm, obstacle: str) -> None:
    note(f"this resume is not exact, because {obstacle}; the episodes in progress start afresh")
    if (buffer := getattr(model, "replay_buffer", None)) is not None:
        buffers.close_open_episodes(buffer)


def capture_buffer(buffer: ReplayBuffer) -> dict[str, Any]:
    rows = buffers.filled_rows(buffer)
    return {
        "layout": _layout(buffer),
        "pos": int(buffer.pos),
        "full": bool(buffer.full),
        "open_episodes": getattr(buffer, "_current_ep_start", None),
        "rows": {name: array[:rows] for name, array in buffers.storage(buffer).items()},
    }


def restore_buffer(buffer: ReplayBuffer, saved: dict[str, Any] | None) -> str | None:
    """Put the experience back. Unless each row is where it was, return the reason."""
    if saved is None:
        return "its resume point leaves the replay buffer out"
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


def _check_episode_index(buffer: ReplayBuffer) -> None:
    """The fast engine follows HER's episode index without checking bounds."""
    for name in ("ep_start", "ep_length", "_current_ep_start"):
        index = getattr(buffer, name, np.zeros(1))[: max(buffers.filled_rows(buffer), buffer.n_envs)]
        if index.min() < 0 or index.max() > buffer.buffer_size:
            raise ValueError(f"the buffer's {name} points outside it")


def _layout(buffer: ReplayBuffer) -> dict[str, Any]:
    return {"rows": buffer.buffer_size, "envs": buffer.n_envs, "arrays": sorted(buffers.storage(buffer))}

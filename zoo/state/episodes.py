"""What SB3's model and its vec wrappers keep of the open episodes.

A script gets all of this back with its other objects. `zoo resume`, whose point may be a stranger's, takes only this.
"""

from typing import Any

import numpy as np
import torch
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common import vec_env as vec
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecMonitor

from zoo.envs.build.borrowed import Borrowed
from zoo.envs.layers import base_of, find_wrapper, seed_envs, vec_layers
from zoo.envs.vec.envpool import EnvPoolVecEnv
from zoo.envs.vec.episodes import FallbackMonitor
from zoo.state.recorder import ask, has_recorders
from zoo.state.slots import is_stateful
from zoo.state.state_dicts import decode_data, encode_data

_LAST = ("_last_obs", "_last_original_obs", "_last_episode_starts")
_NORMALIZE = ("returns", "old_obs", "old_reward")
_TALLIES = ("episode_returns", "episode_lengths")
# Their state is saved here, or they have none that training depends on.
_KNOWN = (
    vec.VecNormalize,
    VecFrameStack,
    VecMonitor,
    vec.VecTransposeImage,
    vec.VecCheckNan,
    vec.VecExtractDictObs,
    vec.VecVideoRecorder,
    Borrowed,
    FallbackMonitor,
)


def capture_around(model: BaseAlgorithm, venv: VecEnv) -> dict[str, Any]:
    normalize, monitor = model.get_vec_normalize_env(), find_wrapper(venv, VecMonitor)
    lstm = model._last_lstm_states if isinstance(model, RecurrentPPO) else None
    return encode_data(
        {
            "last": {name: getattr(model, name) for name in _LAST},
            "normalize": normalize and {name: vars(normalize).get(name) for name in _NORMALIZE},
            "monitor": monitor and {name: getattr(monitor, name) for name in _TALLIES},
            "frames": [stack.stacked_obs for stack in _frame_stacks(venv)],
            "lstm": lstm and [[part.cpu().numpy() for part in pair] for pair in lstm],
        }
    )


def restore_around(model: BaseAlgorithm, venv: VecEnv, document: dict[str, Any]) -> None:
    saved = decode_data(document)
    base_of(venv)._reset_seeds()  # they were for a first reset, and ARS resets for every candidate
    base_of(venv)._reset_options()
    for name in _LAST:
        setattr(model, name, saved["last"][name])
    if normalize := model.get_vec_normalize_env():
        vars(normalize).update({name: saved["normalize"][name] for name in _NORMALIZE})
    if (monitor := find_wrapper(venv, VecMonitor)) and saved["monitor"]:
        for name in _TALLIES:
            getattr(monitor, name)[:] = saved["monitor"][name]
    for stack, frames in zip(_frame_stacks(venv), saved["frames"], strict=True):
        stack.stacked_obs[...] = frames
    if isinstance(model, RecurrentPPO) and saved["lstm"]:
        pairs = (tuple(torch.tensor(part, device=model.device) for part in pair) for pair in saved["lstm"])
        model._last_lstm_states = RNNStates(*pairs)  # type: ignore[assignment]


def vec_obstacle(venv: VecEnv, *, are_followed: bool) -> str | None:
    """Why the state of a layer of the VecEnv can't be put back. `are_followed` says that their attributes are."""
    for each in vec_layers(venv):
        if isinstance(each, EnvPoolVecEnv):
            return "the state of EnvPool's simulators can't be saved or rebuilt"
        is_recorded = each is base_of(venv) and has_recorders(each)
        if not (are_followed or is_recorded or type(each) in _KNOWN or is_stateful(each)):
            return f"{type(each).__name__} has no state_dict() and load_state_dict(), and its state can't be saved"
    return None


def start_afresh(model: BaseAlgorithm, venv: VecEnv, seed: int) -> None:
    """Give up the open episodes, as the start of `learn` would."""
    if has_recorders(venv):
        ask(venv, "allow_reset")
    seed_envs(venv, (seed + model.num_timesteps) % 2**31)  # not the run's first episodes again
    model._last_obs = venv.reset()  # type: ignore[assignment]
    model._last_episode_starts = np.ones(venv.num_envs, bool)
    if normalize := model.get_vec_normalize_env():
        model._last_original_obs = normalize.get_original_obs()
    if model.action_noise is not None:
        model.action_noise.reset()


def _frame_stacks(venv: VecEnv) -> list[Any]:
    stacks = [each.stacked_obs for each in vec_layers(venv) if isinstance(each, VecFrameStack)]
    return [part for stack in stacks for part in getattr(stack, "sub_stacked_observations", {None: stack}).values()]

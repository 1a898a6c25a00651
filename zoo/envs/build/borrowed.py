"""Using an env that the user made: it is never closed, and what was changed in it is put back."""

import copy
import inspect
from collections import deque
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from zoo.envs.layers import base_of, env_layers, on_each_env
from zoo.errors import ZooError
from zoo.patching import set_until

_COPYABLE = (
    type(None),
    int,
    float,
    str,
    bytes,
    type,
    np.ndarray,
    np.generic,
    np.dtype,
    gym.Space,
    RunningMeanStd,
    gym.envs.registration.EnvSpec,
)


class Borrowed(VecEnvWrapper):
    """The outermost layer around the user's env. Closing it only undoes our changes."""

    added_by_zoo = True

    def __init__(self, venv: VecEnv, undo: ExitStack) -> None:
        super().__init__(venv)
        self.metadata, self._undo = venv.unwrapped.metadata, undo

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        return self.venv.step_wait()

    def close(self) -> None:
        self._undo.close()


def with_copies(env: gym.Env, count: int) -> list[gym.Env]:
    """`env` and enough copies of it to make `count`."""
    if count > 1 and (obstacle := _obstacle_to_copying(env)):
        raise ZooError(
            f"The recipe has {count} envs, and this one can't be copied safely, because of its {obstacle}. Pass its "
            "class or a function that makes it, or set the hyperparameter n_envs to 1."
        )
    return [env, *(copy.deepcopy(env) for _ in range(count - 1))]


def _obstacle_to_copying(env: gym.Env) -> str | None:
    """An attribute whose copy might share a simulator, a file or a stream of random numbers with the original."""
    for layer in env_layers(env):
        if isinstance(layer, gym.utils.EzPickle) and "__getstate__" not in vars(type(layer)):
            continue  # a copy is made anew from the constructor's arguments
        for name, value in vars(layer).items():
            if not (name == "_np_random" or value is vars(layer).get("env") or _is_safe_to_copy(value)):
                return f"attribute {type(layer).__name__}.{name}"
    return None


def _is_safe_to_copy(value: object, depth: int = 8) -> bool:
    if inspect.isfunction(value):
        return (
            all(_is_safe_to_copy(cell.cell_contents, depth - 1) for cell in value.__closure__ or ()) if depth else False
        )
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        items = value.values() if isinstance(value, dict) else value
        return depth > 0 and all(_is_safe_to_copy(item, depth - 1) for item in items)
    return isinstance(value, _COPYABLE)


def switch_render_mode(venv: VecEnv, mode: str | None, undo: ExitStack) -> None:
    """Let the envs of a VecEnv draw in `mode`, until `undo` closes."""
    base = base_of(venv)
    before = base.render_mode
    if mode and mode != before and on_each_env(base, _set_render_mode, mode):
        undo.callback(on_each_env, base, _set_render_mode, before)
        set_until(undo, base, "render_mode", mode)


def _set_render_mode(env: gym.Env, mode: str | None) -> None:
    env.unwrapped.render_mode = mode


def with_inner_env(wrapper: VecEnvWrapper, venv: VecEnv) -> VecEnv:
    """The user's vec wrapper, or where it is to sit on something else, a copy that shares its state."""
    if wrapper.venv is venv:
        return wrapper
    duplicate = object.__new__(type(wrapper))
    vars(duplicate).update(vars(wrapper), venv=venv)
    return duplicate

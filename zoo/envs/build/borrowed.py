"""Using an env that the user made: it is never closed, and what was changed in it is put back."""

from contextlib import ExitStack
from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from zoo.envs.layers import base_of, on_each_env
from zoo.envs.record.copies import NotCopyable, copy_env
from zoo.errors import ZooError
from zoo.patching import set_until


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
    try:
        return [env, *(copy_env(env) for _ in range(count - 1))]
    except NotCopyable as obstacle:
        raise ZooError(
            f"The recipe has {count} envs, and this one can't be copied safely, because of its {obstacle}. Pass its "
            "class or a function that makes it, or set the hyperparameter n_envs to 1."
        ) from None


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

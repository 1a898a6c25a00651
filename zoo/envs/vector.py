"""The VecEnv that steps the envs, and finding one's way through the wrappers around it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import gymnasium as gym
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper

from zoo.cores import usable_cores
from zoo.envs.serial import SerialVecEnv
from zoo.envs.setup import EnvSetup
from zoo.envs.split import SplitVecEnv
from zoo.errors import ZooError
from zoo.recipes.parse import CLASS_LISTS

Layer = TypeVar("Layer", bound=VecEnv)


def make_vec_env(
    kind: str,
    setup: EnvSetup,
    make: Callable[[], gym.Env],
    *,
    n_envs: int,
    seed: int | None,
    training: bool,
    threads: int | None,
) -> VecEnv:
    """`n_envs` envs of the `--vec-env` kind. `make` builds one of Gymnasium's."""
    if kind == "envpool":
        from zoo.envs.envpool import make_envpool

        if setup.recipe.get("env_wrapper"):
            raise ZooError("EnvPool's envs take no env_wrapper. Use --vec-env dummy or subproc for this recipe.")
        return make_envpool(setup.id, n_envs, seed or 0, setup.kwargs, threads)
    venv: VecEnv
    if kind == "subproc":
        make().close()  # a mistake is reported here, not as a worker's traceback
        venv = SubprocVecEnv([make] * n_envs)
    elif training and n_envs > 1 and usable_cores(threads) > 1 and not any(map(setup.recipe.get, CLASS_LISTS)):
        venv = SplitVecEnv([make] * n_envs)  # a user's classes might reach into the envs, or share state
    else:
        venv = SerialVecEnv([make] * n_envs)
    venv.seed(seed)
    return venv


def layers(venv: VecEnv) -> list[VecEnv]:
    """`venv` and all that it wraps, outermost first."""
    return [venv, *layers(venv.venv)] if isinstance(venv, VecEnvWrapper) else [venv]


def layer(venv: VecEnv, kind: type[Layer]) -> Layer | None:
    """The wrapper of this kind in `venv`, if it has one."""
    return next((each for each in layers(venv) if isinstance(each, kind)), None)


def close_env(venv: VecEnv) -> None:
    """Close an env, even when one of its worker processes has died."""
    if not getattr(venv.unwrapped, "waiting", False):  # in mid-step, `close` would wait for answers that never come
        with suppress(EOFError, OSError):
            venv.close()
    for process in getattr(venv.unwrapped, "processes", ()):
        process.kill()


@contextmanager
def replaced(target: object, **attributes: Any) -> Iterator[None]:
    """Give one object other methods for a while. Unlike a wrapper, that leaves its type and its place as they were."""
    before = {name: vars(target)[name] for name in attributes if name in vars(target)}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(target).pop(name, None)
        vars(target).update(before)

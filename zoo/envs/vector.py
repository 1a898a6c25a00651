"""The VecEnv that steps the envs, and finding one's way through the wrappers around it."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from zoo.cores import safe_children, usable_cores
from zoo.envs.movable import can_split
from zoo.envs.serial import SerialVecEnv, step_serially
from zoo.envs.setup import EnvSetup
from zoo.envs.split import Split, SplitVecEnv
from zoo.errors import FailureError, ZooError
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
    wrapping = [key for key in ("env_wrapper", "training_episode_steps") if setup.recipe.get(key)]
    if kind in ("envpool", "native") and wrapping:
        owner = "EnvPool's envs" if kind == "envpool" else "The compiled envs"
        raise ZooError(f"{owner} take no {wrapping[0]}. Use --vec-env dummy or subproc for this recipe.")
    venv: VecEnv
    with safe_children():
        if kind == "envpool":
            from zoo.envs.envpool import make_envpool

            return make_envpool(setup.id, n_envs, seed or 0, setup.kwargs, threads)
        if kind == "native":
            try:
                from zoo.envs.native import make_native
            except (ImportError, OSError) as error:
                raise FailureError(f"The compiled envs did not load ({error}). Leave out --vec-env native.") from None
            venv = make_native(setup.id, n_envs, setup.kwargs)
        elif kind == "subproc":
            make().close()  # a mistake is reported here, not as a worker's traceback
            venv = SubprocVecEnv([make] * n_envs)
        elif training and usable_cores(threads) > 1 and not _has_users_code(setup):
            venv = SplitVecEnv([make] * n_envs)
        else:
            venv = SerialVecEnv([make] * n_envs)
    venv.seed(seed)
    return venv


def _has_users_code(setup: EnvSetup) -> bool:
    return setup.target is not None or any(map(setup.recipe.get, CLASS_LISTS))


@contextmanager
def quickened(venv: VecEnv, threads: int | None = None) -> Iterator[bool]:
    """Step a plain DummyVecEnv with less work, and on two cores where that is safe. Yield whether it will be on two.

    After the block its envs are ordinary and up to date.
    """
    base: Any = venv.unwrapped
    if isinstance(base, SplitVecEnv):
        yield base.split is not None
    elif type(base) not in (DummyVecEnv, SerialVecEnv) or "step_wait" in vars(base):
        yield False
    elif usable_cores(threads) > 1 and can_split(base.envs, private=False):
        split = Split(base, private=False)
        try:
            with replaced(base, step_wait=split.step_wait):
                yield True
        finally:
            split.rejoin()
    else:
        with replaced(base, step_wait=functools.partial(step_serially, base)):
            yield False


def layers(venv: VecEnv) -> list[VecEnv]:
    """`venv` and all that it wraps, outermost first."""
    return [venv, *layers(venv.venv)] if isinstance(venv, VecEnvWrapper) else [venv]


def layer(venv: VecEnv, kind: type[Layer]) -> Layer | None:
    """The wrapper of this kind in `venv`, if it has one."""
    return next((each for each in layers(venv) if isinstance(each, kind)), None)


def close_env(venv: VecEnv) -> None:
    """Close an env, even when one of its worker processes has died. One that a user has lent keeps its workers."""
    if getattr(type(venv), "borrowed", False):
        return venv.close()
    if not getattr(venv.unwrapped, "waiting", False):  # in mid-step, `close` would wait for answers that never come
        with suppress(EOFError, OSError):
            venv.close()
    for process in getattr(venv.unwrapped, "processes", ()):
        process.kill()


@contextmanager
def replaced(target: object, **attributes: Any) -> Iterator[None]:
    """Give one object other methods for a while. Unlike a wrapper, that leaves its type and its place as they were.

    A copy or a pickle that is made meanwhile, as a self-play callback makes, is of the object without them.
    """
    before = {name: vars(target)[name] for name in ("__getstate__", *attributes) if name in vars(target)}

    def undo() -> None:
        for name in attributes:
            vars(target).pop(name, None)
        vars(target).update(before)

    def state_before() -> Any:
        now = {name: vars(target)[name] for name in attributes if name in vars(target)}
        undo()
        try:
            return copy.copy(target.__getstate__())
        finally:
            vars(target).update(now)

    attributes["__getstate__"] = state_before
    vars(target).update(attributes)
    try:
        yield
    finally:
        undo()

"""A leaner step for DummyVecEnv."""

from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from stable_baselines3.common.vec_env.util import dict_to_obs

from zoo.envs.layers import base_of
from zoo.patching import late_bound, patched
from zoo.stock.audit import foreign_code
from zoo.stock.snapshot import ModelSnapshot, Snapshot

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.float32, np.float64})


def _copy(value: Any) -> Any:
    """`deepcopy`, with shortcuts for what infos usually hold."""
    kind = type(value)
    if kind is dict:
        if _IMMUTABLE.issuperset(map(type, value.values())):
            return value.copy()
        return {key: part if type(part) in _IMMUTABLE else _copy(part) for key, part in value.items()}
    return value.copy("K") if kind is np.ndarray and not value.dtype.hasobject else deepcopy(value)


def step_serially(venv: DummyVecEnv) -> VecEnvStepReturn:
    """Does what `DummyVecEnv.step_wait` does, but deep-copies only what could change later."""
    actions, rewards, dones, tables, infos = venv.actions, venv.buf_rews, venv.buf_dones, venv.buf_obs, venv.buf_infos
    flat = tables.get(None)  # type: ignore[call-overload]
    for index, env in enumerate(venv.envs):
        observation, rewards[index], terminated, truncated, info = env.step(actions[index])
        dones[index] = done = terminated or truncated
        info["TimeLimit.truncated"] = truncated and not terminated
        if done:
            info["terminal_observation"] = observation
            observation, venv.reset_infos[index] = env.reset()
        if flat is None:
            for key, table in tables.items():
                table[index] = observation[key]
        else:
            flat[index] = observation
        infos[index] = info
    infos = [info.copy() if len(info) == 1 else _copy(info) for info in infos]  # most have only the flag set above
    if flat is not None:
        return flat.copy(), rewards.copy(), dones.copy(), infos
    copies = tables.copy()
    for key, table in tables.items():
        copies[key] = table.copy()
    return dict_to_obs(venv.observation_space, copies), rewards.copy(), dones.copy(), infos


class SerialVecEnv(DummyVecEnv):
    step_wait = step_serially


class _LeanStep:
    """Takes the leaner step whenever SB3's would run nothing but stock code."""

    def __init__(self, venv: DummyVecEnv) -> None:
        self._venv, self._stock = venv, late_bound(venv, "step_wait", {})
        self._snapshot: Snapshot | None = None

    def __call__(self) -> VecEnvStepReturn:
        if not (self._snapshot and self._snapshot.holds()):
            self._snapshot = ModelSnapshot().per_step
            self._is_stock = not foreign_code(
                [self._venv], ["step_wait"], self._snapshot, ["step", "reset"], [(self._venv, "step_wait")]
            )
        return step_serially(self._venv) if self._is_stock else self._stock()


def lean_stepping(venv: VecEnv) -> AbstractContextManager[None]:
    """Inside the block, a plain DummyVecEnv at the bottom of `venv` takes the leaner step."""
    base = base_of(venv)
    if type(base) is not DummyVecEnv or "step_wait" in vars(base):
        return nullcontext()
    return patched(base, step_wait=_LeanStep(base))

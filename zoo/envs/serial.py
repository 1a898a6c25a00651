"""A leaner DummyVecEnv."""

from collections import OrderedDict
from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn
from stable_baselines3.common.vec_env.util import dict_to_obs

_IMMUTABLE = frozenset({bool, int, float, str, type(None), np.bool_, np.int32, np.int64, np.float32, np.float64})


def _copy(info: dict[str, Any]) -> dict[str, Any]:
    return dict(info) if _IMMUTABLE.issuperset(map(type, info.values())) else deepcopy(info)


class SerialVecEnv(DummyVecEnv):
    """Gives what DummyVecEnv gives, but deep-copies only what could change later."""

    def step_wait(self) -> VecEnvStepReturn:
        return self._results(self._step_envs(range(self.num_envs), self.actions))

    def _step_envs(self, indices: range, actions: np.ndarray) -> list[dict[str, Any]]:
        """Fill these envs' rows of the buffers, and return their infos."""
        rewards, dones, infos, flat = self.buf_rews, self.buf_dones, [], self.buf_obs.get(None)  # type: ignore[call-overload]
        for index in indices:
            env = self.envs[index]
            observation, rewards[index], terminated, truncated, info = env.step(actions[index])
            dones[index] = done = terminated or truncated
            info["TimeLimit.truncated"] = truncated and not terminated
            if done:
                info["terminal_observation"] = observation
                observation, self.reset_infos[index] = env.reset()
            if flat is None:
                self._save_obs(index, observation)
            else:
                flat[index] = observation
            self.buf_infos[index] = info
            infos.append(_copy(info))
        return infos

    def _results(self, infos: list[dict[str, Any]]) -> VecEnvStepReturn:
        return self._obs_from_buf(), self.buf_rews.copy(), self.buf_dones.copy(), infos

    def _obs_from_buf(self) -> VecEnvObs:
        return dict_to_obs(self.observation_space, OrderedDict((k, v.copy()) for k, v in self.buf_obs.items()))

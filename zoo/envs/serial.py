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
        rewards, dones, infos, flat = self.buf_rews, self.buf_dones, [], self.buf_obs.get(None)  # type: ignore[call-overload]
        for index, (env, action) in enumerate(zip(self.envs, self.actions, strict=False)):
            observation, rewards[index], terminated, truncated, info = env.step(action)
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
        return self._obs_from_buf(), rewards.copy(), dones.copy(), infos

    def _obs_from_buf(self) -> VecEnvObs:
        return dict_to_obs(self.observation_space, OrderedDict((k, v.copy()) for k, v in self.buf_obs.items()))

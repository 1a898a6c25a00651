"""How a VecEnv reports its finished episodes. What an env reports itself goes before any sum of its rewards."""

import time
from typing import Any, TypeGuard

import numpy as np
from stable_baselines3.common.vec_env import VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn


def episode_info(reward: float, length: float, started: float) -> dict[str, float]:
    """A finished episode as SB3's Monitor reports it."""
    return {"r": round(float(reward), 6), "l": int(length), "t": round(time.time() - started, 6)}


def is_episode_report(value: object) -> TypeGuard[dict[str, Any]]:
    """Whether an `info["episode"]` has a return and a length. Some envs number their episodes under that key."""
    return isinstance(value, dict) and {"r", "l"} <= value.keys()


class FallbackMonitor(VecMonitor):
    """Reports those episodes that the env doesn't. SB3's VecMonitor would replace the env's own reports."""

    added_by_zoo = True

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        self.episode_returns += rewards
        self.episode_lengths += 1
        infos = list(infos)
        for index in np.flatnonzero(dones).tolist():
            if not is_episode_report(infos[index].get("episode")):
                episode = episode_info(self.episode_returns[index], self.episode_lengths[index], self.t_start)
                infos[index] = infos[index] | {"episode": episode}
            self.episode_returns[index] = self.episode_lengths[index] = 0
        return observations, rewards, dones, infos

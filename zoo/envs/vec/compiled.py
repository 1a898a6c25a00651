"""What the VecEnvs of compiled simulators share: each stands in for a Gymnasium env, its reference."""

import time
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from zoo.envs.ids import register
from zoo.envs.vec.ends import ENDING, FINAL_LENGTH, FINAL_OBSERVATION, FINAL_RETURN, TRUNCATED
from zoo.envs.vec.episodes import episode_info
from zoo.errors import ZooError


def make_reference_env(env_id: str, env_kwargs: dict[str, Any]) -> gym.Env:
    register(env_id)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*is out of date")
            return gym.make(env_id, disable_env_checker=True, **env_kwargs)
    except (ImportError, TypeError, ValueError, AssertionError, gym.error.Error) as error:
        cause = str(error).partition(" was raised from")[0]
        raise ZooError(f"Agents are scored on Gymnasium's {env_id}, which can't be made: {cause}") from None


class CompiledVecEnv(VecEnv):
    """It has the spaces of its reference env, which also answers for attributes and for methods that keep no state.

    With flat observations it also has tables, through which compiled code steps it: from `actions` to `observations`,
    `rewards` and `ends`. Such a step is the plan's `stage` where there is one, and otherwise `step_tables`.
    """

    title: str  # of its envs, in messages
    otherwise: str  # the remedy for what they can't do
    stage: Any = None

    def __init__(self, reference: gym.Env, n_envs: int) -> None:
        self._reference, self._started = reference, time.time()
        super().__init__(n_envs, reference.observation_space, reference.action_space)
        space, actions = self.observation_space, self.action_space
        self.has_tables = isinstance(space, spaces.Box) and len(space.shape) == 1
        self.has_tables &= isinstance(actions, spaces.Box | spaces.Discrete)
        if self.has_tables:
            self.actions = np.zeros((n_envs, *(actions.shape or ())), np.float32)
            self.observations, self.rewards = np.zeros((n_envs, spaces.flatdim(space))), np.zeros(n_envs)
            self.ends = np.zeros((n_envs, FINAL_OBSERVATION + spaces.flatdim(space)))

    @abstractmethod
    def step_tables(self) -> None: ...

    def final_info(self, end: np.ndarray) -> dict[str, Any]:
        """The info of an episode's last step, from its row of `ends`."""
        return {
            "episode": episode_info(end[FINAL_RETURN], end[FINAL_LENGTH], self._started),
            "TimeLimit.truncated": end.item(ENDING) == TRUNCATED,
            "terminal_observation": end[FINAL_OBSERVATION:].astype(self.observation_space.dtype),
        }

    def close(self) -> None:
        self._reference.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [self._reference.get_wrapper_attr(attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise ZooError(f"{self.title} can't be given a new {attr_name}. {self.otherwise}")

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        if any(options or ()):
            raise ZooError(f"{self.title} take no options when they are reset. {self.otherwise}")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name not in ("compute_reward", "compute_terminated", "compute_truncated"):
            raise ZooError(f"{self.title} have no method {method_name}. {self.otherwise}")
        return [method(*args, **kwargs) for method in self.get_attr(method_name, indices)]

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[None]:
        return [None] * self.num_envs

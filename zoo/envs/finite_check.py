"""A thin layer right above the simulators: it times them, reports finished episodes, and stops at a NaN."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


class NotFiniteError(Exception):
    """A NaN or an infinity. The message says where, such as "the reward of env 3"."""


class VecFiniteCheck(VecEnvWrapper):
    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.seconds = 0.0  # spent in the simulators
        self.on_episode: Callable[[int, dict[str, Any]], None] | None = None
        self._started = 0.0

    def reset(self) -> Any:
        observations = self.venv.reset()
        _check(observations, "observation")
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        _check(actions, "action")
        self._started = time.perf_counter()
        self.venv.step_async(actions)

    def step_wait(self) -> Any:
        result = observations, rewards, dones, infos = self.venv.step_wait()
        self.seconds += time.perf_counter() - self._started
        _check(observations, "observation")
        _check(rewards, "reward")
        for rank in dones.nonzero()[0].tolist():
            _check(infos[rank].get("terminal_observation", 0), "final observation", rank)
            if self.on_episode and "episode" in infos[rank]:
                self.on_episode(rank, infos[rank])
        return result


def _check(values: Any, what: str, rank: int | None = None) -> None:
    if isinstance(values, dict):
        for key, part in values.items():
            _check(part, f"{what} {key!r}", rank)
        return
    values = np.asarray(values)
    # One dot product is the cheapest screen. It can overflow, so the exact test has the last word.
    if values.dtype.kind == "f" and not math.isfinite(np.vdot(values, values)):
        bad = np.argwhere(~np.isfinite(np.atleast_1d(values)))
        if len(bad):
            raise NotFiniteError(f"the {what} of env {bad[0][0] if rank is None else rank}")

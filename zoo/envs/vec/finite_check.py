"""Watching the simulators during a run: timing them, reporting finished episodes, and stopping at a NaN."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from zoo.envs.layers import find_wrapper
from zoo.patching import patched

OnEpisode = Callable[[int, dict[str, Any]], None]


class NotFiniteError(Exception):
    """A NaN or an infinity in `what`, such as "reward". `rank` is that of the env, if it was in an env's step."""

    def __init__(self, what: str, rank: int | None = None) -> None:
        super().__init__(f"the {what}" if rank is None else f"the {what} of env {rank}")
        self.what, self.rank = what, rank


class VecFiniteCheck:
    def __init__(self, venv: VecEnv, on_episode: OnEpisode) -> None:
        self._reset, self._step_async, self._step_wait = venv.reset, venv.step_async, venv.step_wait
        self.seconds = 0.0  # spent in the simulators
        self.on_episode = on_episode
        self._started = 0.0

    def reset(self) -> Any:
        observations = self._reset()
        require_finite(observations, "observation")
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        require_finite(actions, "action")
        self._started = time.perf_counter()
        self._step_async(actions)

    def step_wait(self) -> Any:
        result = observations, rewards, dones, infos = self._step_wait()
        self.seconds += time.perf_counter() - self._started
        require_finite(observations, "observation")
        require_finite(rewards, "reward")
        for rank in dones.nonzero()[0].tolist():
            require_finite(infos[rank].get("terminal_observation", 0), "final observation", rank)
            if "episode" in infos[rank]:
                self.on_episode(rank, infos[rank])
        return result


@contextmanager
def finite_checked(venv: VecEnv, on_episode: OnEpisode) -> Iterator[VecFiniteCheck]:
    """Check each step right above the simulators, or above the VecMonitor that reports their episodes."""
    monitored = find_wrapper(venv, VecMonitor) or venv.unwrapped
    check = VecFiniteCheck(monitored, on_episode)
    with patched(monitored, reset=check.reset, step_async=check.step_async, step_wait=check.step_wait):
        yield check


def check_on(venv: VecEnv) -> VecFiniteCheck | None:
    """The check that `finite_checked` has put on this VecEnv, for code that steps its simulators by other means."""
    check = getattr(venv.step_wait, "__self__", None)
    return check if isinstance(check, VecFiniteCheck) else None


def require_finite(values: Any, what: str, rank: int | None = None) -> None:
    """`values` are those of the env with this `rank`, or have a row for each env."""
    if isinstance(values, dict):
        for key, part in values.items():
            require_finite(part, f"{what} {key!r}", rank)
        return
    values = np.asarray(values)
    # One dot product is the cheapest screen. It can overflow, so the exact test has the last word.
    if values.dtype.kind == "f" and not math.isfinite(np.vdot(values, values)):
        bad = np.argwhere(~np.isfinite(np.atleast_1d(values)))
        if len(bad):
            raise NotFiniteError(what, int(bad[0][0]) if rank is None else rank)

"""Rebuilding an episode in progress from the generator's state at its reset and the actions since."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

MAX_ACTIONS = 200_000  # an episode that never ends must not fill the memory


class Recorder(gym.Wrapper):
    """The outermost wrapper of a training env, so that a replay brings the other wrappers along."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        # panda-gym draws its goals from a generator of its own, which an unseeded reset seeds from the OS.
        self._own_generator = type(env.unwrapped).__module__.startswith("panda_gym")
        self._start: dict[str, Any] = {}
        self._actions: list[Any] = []
        self._last: tuple[Any, Any] = (None, 0.0)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is None and self._own_generator:
            seed = int(self.unwrapped.np_random.integers(2**31))
        self._start = {"seed": seed, "generator": None if seed is not None else self._generator_state()}
        self._actions = []
        observation, info = self.env.reset(seed=seed, options=options)
        self._last = (observation, 0.0)
        return observation, info

    def step(self, action: Any) -> Any:
        if len(self._actions) <= MAX_ACTIONS:
            self._actions.append(action.copy() if isinstance(action, np.ndarray) else action)
        result = self.env.step(action)
        self._last = result[:2]
        return result

    def episode_record(self) -> dict[str, Any]:
        """The open episode as data, or under `obstacle` the reason that it can't be rebuilt."""
        if self._own_generator:
            return {"obstacle": "panda-gym keeps a random generator and a simulator state of its own"}
        if len(self._actions) > MAX_ACTIONS:
            return {"obstacle": f"an episode is longer than {MAX_ACTIONS:,} steps"}
        return {**self._start, "actions": np.array(self._actions), "outcome": self._outcome()}

    def replay_episode(self, record: dict[str, Any]) -> bool:
        """Play `record` again, and tell whether it ends on the same observation, reward and generator state."""
        if record["generator"] is not None:
            generator = self.unwrapped.np_random
            if record["generator"]["bit_generator"] != (self._generator_state() or {}).get("bit_generator"):
                return False
            generator.bit_generator.state = record["generator"]
        self.reset(seed=record["seed"])
        for action in record["actions"]:
            if any(self.step(action)[2:4]):
                return False
        return _same(self._outcome(), record["outcome"])

    def _outcome(self) -> dict[str, Any]:
        observation, reward = self._last
        return {
            "observation": copy.deepcopy(observation),
            "reward": float(reward),
            "generator": self._generator_state(),
        }

    def _generator_state(self) -> dict[str, Any] | None:
        generator = self.unwrapped.np_random
        return dict(generator.bit_generator.state) if isinstance(generator, np.random.Generator) else None


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return bool(np.array_equal(a, b))

"""Wrappers that bring an env's spaces into a form that SB3 learns from. A run records those that it needs."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

_COUNTED = (spaces.Discrete, spaces.MultiDiscrete)


class StartAtZero(gym.Wrapper):
    """Counts discrete observations and actions from 0, as SB3 does whatever their space's `start`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = _from_zero(env.observation_space), _from_zero(env.action_space)
        self._observations = env.observation_space
        self._first_action = env.action_space.start if isinstance(env.action_space, _COUNTED) else None

    def reset(self, **kwargs: Any) -> Any:
        observation, info = self.env.reset(**kwargs)
        return _shifted(observation, self._observations), info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action if self._first_action is None else action + self._first_action)
        return _shifted(observation, self._observations), *rest


def starts_elsewhere(space: spaces.Space) -> bool:
    if isinstance(space, spaces.Dict):
        return any(map(starts_elsewhere, space.values()))
    return isinstance(space, _COUNTED) and bool(np.any(space.start))


def _from_zero(space: spaces.Space) -> spaces.Space:
    match space:
        case spaces.Dict():
            return spaces.Dict([(key, _from_zero(part)) for key, part in space.items()])
        case spaces.Discrete():
            return spaces.Discrete(space.n)
        case spaces.MultiDiscrete():
            return spaces.MultiDiscrete(space.nvec)
    return space


def _shifted(value: Any, space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _shifted(value[key], part) for key, part in space.items()}
    return value - space.start if isinstance(space, _COUNTED) else value


class FlattenNested(gym.ObservationWrapper):
    """Turns nested Dict and Tuple observations into one Dict, with keys like `arm_joints` for `["arm"]["joints"]`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        parts = list(leaf_spaces(env.observation_space))
        self._paths = {"_".join(map(str, path)): path for path, _ in parts}
        if len(self._paths) < len(parts):
            raise ValueError("two of the joined keys are the same, so rename one")
        self.observation_space = spaces.Dict([(key, part) for key, (_, part) in zip(self._paths, parts, strict=True)])

    def observation(self, observation: Any) -> dict[str, Any]:
        return {key: functools.reduce(operator.getitem, path, observation) for key, path in self._paths.items()}


def leaf_spaces(space: spaces.Space, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], spaces.Space]]:
    """The spaces inside Dicts and Tuples, each with the keys that lead to it."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        yield path, space
        return
    for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        yield from leaf_spaces(part, (*path, key))

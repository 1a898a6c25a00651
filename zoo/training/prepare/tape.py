"""A tape: a few episodes of an env, which can be played back through any agent's wrappers, stack and normalisation."""

import copy
import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from zoo.agents.global_state import fork_generators
from zoo.checkpoint.formats.statistics import Statistics
from zoo.envs.build.vectorize import build_env
from zoo.envs.build.wrap import add_wrapper
from zoo.envs.layers import seed_envs
from zoo.envs.spec import EnvSpec
from zoo.envs.vec.wrapper_statistics import with_normalizer
from zoo.state.recorder import ask, has_recorders

STEPS = 128  # in all envs together
_FEWEST_STEPS = 16  # in each
Moment = tuple[int, int]  # an episode of a tape, and a step of it


@dataclass(frozen=True)
class Step:
    """An action and the env's answer. A reset has no action."""

    action: Any
    observation: Any
    reward: float = 0.0
    info: dict[str, Any] | None = None


@dataclass(frozen=True)
class Tape:
    episodes: list[list[Step]]
    observation_space: spaces.Space
    action_space: spaces.Space
    seed: int
    simulator: gym.Env | None = None  # is stepped along, for the wrappers that look into it


def tape_vec_env(venv: VecEnv, seed: int) -> Tape:
    """Play a run's own envs at random, and then give them back their `state_dict()` and their seed."""
    records = [record for record, _ in ask(venv, "episode_record")] if has_recorders(venv) else []
    actions, is_masked = _seeded(venv.action_space, seed), has_recorders(venv) and is_masking_supported(venv)
    with fork_generators(seed):
        seed_envs(venv, seed)
        first = venv.reset()
        streams = [[[Step(None, _row(first, rank))]] for rank in range(venv.num_envs)]
        for _ in range(max(STEPS // venv.num_envs, _FEWEST_STEPS)):
            masks = get_action_masks(venv) if is_masked else [None] * venv.num_envs
            chosen = np.array([_random_action(actions, mask) for mask in masks])
            observations, rewards, dones, infos = venv.step(chosen)
            for rank, episodes in enumerate(streams):
                seen = _row(observations, rank)
                last = infos[rank].get("terminal_observation", seen) if dones[rank] else seen
                episodes[-1].append(Step(chosen[rank], copy.deepcopy(last), float(rewards[rank])))
                episodes += [[Step(None, seen)]] if dones[rank] else []
    for rank, record in enumerate(records):
        ask(venv, "restore_states", record, rank=rank)
        ask(venv, "allow_reset", rank=rank)
    seed_envs(venv, seed)
    episodes = [episode for stream in streams for episode in stream if len(episode) > 1]
    return Tape(episodes, venv.observation_space, venv.action_space, seed)


def tape_simulator(env: gym.Env, seed: int, actions: list[Any] | None = None) -> Tape:
    """Play one env at random, or play one episode of it with these actions."""
    space, episodes = _seeded(env.action_space, seed), list[list[Step]]()
    has_masks, is_over = env.has_wrapper_attr("action_masks"), True
    with fork_generators(seed):
        for count in range(STEPS if actions is None else len(actions)):
            if is_over and episodes and actions is not None:
                break
            if is_over:
                observation, info = env.reset(seed=None if episodes else seed)
                episodes.append([Step(None, copy.deepcopy(observation), info=info)])
            mask = env.get_wrapper_attr("action_masks")() if has_masks else None
            action = _random_action(space, mask) if actions is None else actions[count]
            observation, reward, terminated, truncated, info = env.step(action)
            episodes[-1].append(Step(action, copy.deepcopy(observation), float(reward), info))
            is_over = terminated or truncated
    return Tape(episodes, env.observation_space, env.action_space, seed, env)


class Playback:
    """A tape under the wrappers, the frame stack and a copy of the statistics that `spec` and `statistics` give."""

    def __init__(self, tape: Tape, spec: EnvSpec, statistics: Statistics | None = None, updates: bool = False) -> None:
        self._tape, self._player = tape, _Player(tape)
        env: gym.Env = self._player
        with fork_generators(tape.seed):
            for name, arguments in spec.recipe.get("env_wrapper") or ():
                env = add_wrapper(env, name, arguments, spec, False)
                _seed_own_generators(env, tape.seed)
            env = with_normalizer(env, spec.wrapper_statistics)
            outer = {key: spec.recipe.get(key) for key in ("vec_env_wrapper", "frame_stack", "stack_before_normalize")}
            on_tape = replace(spec, kwargs={}, recipe=outer, target=DummyVecEnv([lambda: env]), described=None)
            self.venv = build_env(on_tape, training=updates, statistics=statistics)

    def as_a_model_sees_it(self) -> "Playback":
        self.venv = BaseAlgorithm._wrap_env(self.venv, verbose=0)  # images get their channels first
        return self

    def observations(self, chosen: Mapping[Moment, np.ndarray] | None = None) -> list[tuple[Moment, Any, np.ndarray]]:
        """Each observation as a batch of one, with its moment, and whether it begins an episode."""
        actions, starts = _seeded(self.venv.action_space, self._tape.seed), np.ones(1, bool)
        seen: list[tuple[Moment, Any, np.ndarray]] = []
        with fork_generators(self._tape.seed):
            observation = self.venv.reset()
            while self._player.moment[0] < len(self._tape.episodes) and len(seen) < STEPS:
                seen.append((self._player.moment, copy.deepcopy(observation), starts))
                action = (chosen or {}).get(self._player.moment, actions.sample())
                observation, _, starts, _ = self.venv.step(np.array([action]))
        return seen

    def received(self, chosen: Mapping[Moment, np.ndarray]) -> dict[Moment, np.ndarray]:
        """An agent's actions as they reach the env, through the wrappers."""
        self.observations(chosen)
        return {moment: action for moment, action in self._player.received.items() if moment in chosen}


class _Player(gym.Wrapper):
    """Answers with the tape, whatever the action."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape.simulator or gym.Env())
        # A wrapper may change a space in place, as TimeFeatureWrapper does.
        self.observation_space, self.action_space = copy.deepcopy((tape.observation_space, tape.action_space))
        self._tape, self.moment, self._steps_along = tape, (-1, 0), False
        self.received: dict[Moment, np.ndarray] = {}

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        self.moment, self._steps_along = (self.moment[0] + 1, 0), self._tape.simulator is not None
        if self._steps_along:
            self.env.reset(seed=None if self.moment[0] else self._tape.seed)
        first = self._episode()[0]
        return copy.deepcopy(first.observation), dict(first.info or {})

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        episode = self._episode()
        self.received.setdefault(self.moment, np.array(action))
        self.moment = self.moment[0], min(self.moment[1] + 1, len(episode) - 1)
        step = episode[self.moment[1]]
        if self._steps_along:
            self._steps_along = not any(self.env.step(step.action)[2:4])
        return copy.deepcopy(step.observation), step.reward, False, step is episode[-1], dict(step.info or {})

    def _episode(self) -> list[Step]:
        return self._tape.episodes[self.moment[0] % len(self._tape.episodes)]


def _seed_own_generators(wrapper: gym.Env, seed: int) -> None:
    """So that a wrapper that adds noise gives both agents the same."""
    kinds = {
        np.random.Generator: np.random.default_rng,
        np.random.RandomState: np.random.RandomState,
        random.Random: random.Random,
    }
    vars(wrapper).update(
        {name: kinds[type(value)](seed % 2**32) for name, value in vars(wrapper).items() if type(value) in kinds}
    )


def _seeded(space: spaces.Space, seed: int) -> spaces.Space:
    space = copy.deepcopy(space)
    space.seed(seed)
    return space


def _random_action(space: spaces.Space, mask: Any) -> Any:
    if mask is None or isinstance(space, spaces.Box):
        return space.sample()
    luck = np.ravel(mask) * (1 + space.np_random.random(np.size(mask)))
    if isinstance(space, spaces.Discrete):
        return luck.argmax()
    ends = np.cumsum(space.nvec) if isinstance(space, spaces.MultiDiscrete) else range(2, len(luck) + 1, 2)
    return np.array([part.argmax() for part in np.split(luck, ends[:-1])])


def _row(batch: Any, rank: int) -> Any:
    return {key: _row(part, rank) for key, part in batch.items()} if isinstance(batch, dict) else batch[rank].copy()

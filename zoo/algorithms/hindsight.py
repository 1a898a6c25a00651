"""Minibatches for goal envs in which the achieved goal seldom moves, such as a block that an arm has yet to find.

Where nothing moved, every goal that HER relabels is reached from the start, and the agent learns to keep away.
"""

import copy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

STILL = 1e-3  # an achieved goal has moved if one of its numbers changed by more: a millimetre, in the robot tasks


def _has_moved(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    return (np.abs(after.astype(float) - before) > STILL).reshape(len(before), -1).any(axis=1)


def _take(table: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """A cell is a transition's place in the buffer: row * n_envs + env."""
    return table.reshape(-1, *table.shape[2:]).take(cells, axis=0)


class Draw(NamedTuple):
    """A minibatch before it is read from the buffer. The transitions at the places `relabelled` get the new `goals`."""

    cells: np.ndarray
    rewards: np.ndarray
    relabelled: np.ndarray
    goals: np.ndarray


@dataclass(frozen=True)
class MotionSampler:
    """Stands in for a HER buffer's `sample`. It keeps no state, so a resume needs nothing but the buffer."""

    buffer: HerReplayBuffer
    still_episodes: float
    still_goals: float
    motion_bonus: float

    def _draw_cells(self, size: int) -> np.ndarray:
        """Transitions of finished episodes, by rejection sampling."""
        buffer, found = self.buffer, np.zeros(0, np.int64)
        while len(found) < size:
            cells = np.random.randint(max(buffer.size(), 1) * buffer.n_envs, size=4 * size)
            cells = cells[_take(buffer.ep_length, cells) > 0]
            if not len(cells):
                if not buffer.ep_length.any():
                    buffer.sample(size)  # raises SB3's own error, with its advice
                continue
            starts, envs = _take(buffer.ep_start, cells), cells % buffer.n_envs
            ends = (starts + _take(buffer.ep_length, cells) - 1) % buffer.buffer_size
            first = _take(buffer.observations["achieved_goal"], starts * buffer.n_envs + envs)
            last = _take(buffer.next_observations["achieved_goal"], ends * buffer.n_envs + envs)
            found = np.append(
                found, cells[_has_moved(first, last) | (np.random.rand(len(cells)) < self.still_episodes)]
            )
        return found[:size]

    def draw(self, batch_size: int) -> Draw:
        buffer, cells = self.buffer, self._draw_cells(batch_size)
        before = _take(buffer.observations["achieved_goal"], cells)
        after = _take(buffer.next_observations["achieved_goal"], cells)
        rewards, relabelled, goals = _take(buffer.rewards, cells), np.zeros(0, np.int64), after
        if n := int(buffer.her_ratio * batch_size):
            goals = buffer._sample_goals(*np.divmod(cells[:n], buffer.n_envs))
            relabelled = np.flatnonzero(_has_moved(before[:n], goals) | (np.random.rand(n) < self.still_goals))
        goals = goals[relabelled]
        if len(relabelled):
            rewards[relabelled] = self._rewards(after[relabelled], goals, cells[relabelled])
        rewards[(rewards < 0) & _has_moved(before, after)] *= 1 - self.motion_bonus
        return Draw(cells, rewards, relabelled, goals)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> DictReplayBufferSamples:
        buffer, (cells, rewards, relabelled, goals) = self.buffer, self.draw(batch_size)
        before, after = (
            {key: _take(table, cells) for key, table in tables.items()}
            for tables in (buffer.observations, buffer.next_observations)
        )
        before["desired_goal"][relabelled] = after["desired_goal"][relabelled] = goals
        observations, next_observations = (
            {key: buffer.to_torch(part) for key, part in buffer._normalize_obs(parts, env).items()}  # type: ignore[union-attr]
            for parts in (before, after)
        )
        dones = _take(buffer.dones, cells) * (1 - _take(buffer.timeouts, cells))
        return DictReplayBufferSamples(
            observations=observations,
            actions=buffer.to_torch(_take(buffer.actions, cells)),
            next_observations=next_observations,
            dones=buffer.to_torch(dones[:, None]),
            rewards=buffer.to_torch(buffer._normalize_reward(rewards[:, None], env)),
        )

    def _rewards(self, achieved: np.ndarray, desired: np.ndarray, cells: np.ndarray) -> np.ndarray:
        buffer = self.buffer
        assert buffer.env is not None
        infos: Any = copy.deepcopy(_take(buffer.infos, cells)) if buffer.copy_info_dict else [{} for _ in cells]
        return np.ravel(buffer.env.env_method("compute_reward", achieved, desired, infos, indices=[0])[0])

"""Minibatches from SB3's own replay buffers, HER's included. The same seed draws the same transitions as SB3 does."""

import copy
from typing import Any

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import GoalSelectionStrategy

from zoo.fast.features import Features, apply
from zoo.fast.normalization import Normalizer


def _take(tables: Any, cells: np.ndarray) -> Any:
    """Transitions of a table, or of a dict of tables. A cell is row * n_envs + env."""
    return apply(lambda table: table.reshape(-1, *table.shape[2:]).take(cells, axis=0), tables)


class Transitions:
    """A minibatch's tables, which `sample` refills. `discounts` is zero where an episode ended for good."""

    def __init__(self, model: Any, features: Features, size: int) -> None:
        self._model, self._features, self.size = model, features, size
        self.buffer, self.env = model.replay_buffer, model.get_vec_normalize_env()
        known = type(self.buffer) in (ReplayBuffer, DictReplayBuffer, HerReplayBuffer)
        self._direct = known and not self.buffer.optimize_memory_usage and type(self.env) in (VecNormalize, type(None))
        self._normalizer = Normalizer(self.env if self._direct else None, features, 2 * size, size)
        self.observations, self.next_observations = np.split(self._normalizer.observations, 2)
        self.rewards = self._normalizer.rewards[:, 0]
        self.actions = np.zeros((size, self.buffer.action_dim), np.float32)
        self.discounts = np.zeros(size, np.float32)
        self._hindsight = Hindsight(model) if type(self.buffer) is HerReplayBuffer else None

    def prepare(self) -> None:
        """Catch up with the env and the buffer, before any number of calls to `sample`."""
        if self._normalizer.env:
            self._normalizer.read_statistics()
        if self._hindsight:
            self._hindsight.find_finished_episodes()

    def sample(self) -> None:
        if self._direct:
            self._sample_directly()
        else:
            self._sample_through_buffer()

    def _sample_directly(self) -> None:
        buffer, normalizer = self.buffer, self._normalizer
        if self._hindsight:
            cells = self._hindsight.draw(self.size)
        else:
            cells = np.random.randint(0, buffer.size(), self.size)
            if buffer.n_envs > 1:
                cells = cells * buffer.n_envs + np.random.randint(0, buffer.n_envs, self.size)
        observations, next_observations = _take(buffer.observations, cells), _take(buffer.next_observations, cells)
        rewards = buffer.rewards.take(cells)
        if self._hindsight:
            self._hindsight.relabel(cells, observations, next_observations, rewards)
        self._features.write(normalizer.raw_observations[: self.size], observations)
        self._features.write(normalizer.raw_observations[self.size :], next_observations)
        normalizer.raw_rewards[:, 0] = rewards
        if normalizer.env:
            normalizer.normalize()
        self.actions[:] = _take(buffer.actions, cells)
        self.discounts[:] = (1 - buffer.dones.take(cells) * (1 - buffer.timeouts.take(cells))) * self._model.gamma

    def _sample_through_buffer(self) -> None:
        """For n-step and custom buffers."""
        batch = self.buffer.sample(self.size, env=self.env)
        self._features.write(self.observations, apply(lambda tensor: tensor.numpy(), batch.observations))
        self._features.write(self.next_observations, apply(lambda tensor: tensor.numpy(), batch.next_observations))
        self.actions[:], self.rewards[:] = batch.actions.numpy(), batch.rewards.numpy()[:, 0]
        discounts = self._model.gamma if batch.discounts is None else batch.discounts
        self.discounts[:] = ((1 - batch.dones) * discounts).numpy()[:, 0]


class Hindsight:
    """HER's sampling: transitions of finished episodes, most with a goal that their episode achieved."""

    def __init__(self, model: Any) -> None:
        self._model, self._buffer = model, model.replay_buffer
        self._finished = np.zeros((0, self._buffer.n_envs), bool)
        self._cells = np.zeros(0, np.int64)
        self._seen = (0, 0, b"")

    def find_finished_episodes(self) -> None:
        """SB3 searches the whole buffer for every minibatch. Search only if an episode has ended or been overwritten."""
        buffer, (steps, position, starts) = self._buffer, self._seen
        self._seen = (self._model.num_timesteps, buffer.pos, buffer._current_ep_start.tobytes())
        just_added_to = (buffer.pos - position) * buffer.n_envs == self._model.num_timesteps - steps
        if just_added_to and starts == self._seen[2] and not self._finished[position : buffer.pos].any():
            return
        self._finished = buffer.ep_length[: buffer.size()] > 0
        self._cells = np.flatnonzero(self._finished)

    def _n_relabelled(self, size: int) -> int:
        return int(self._buffer.her_ratio * size)

    def draw(self, size: int) -> np.ndarray:
        """Cells, with those to be relabelled last."""
        if not len(self._cells):
            self._buffer.sample(size)  # raises SB3's advice to raise learning_starts
        cells, n = self._cells[np.random.randint(0, len(self._cells), size)], self._n_relabelled(size)
        return np.concatenate((cells[n:], cells[:n]))

    def _goal_cells(self, cells: np.ndarray) -> np.ndarray:
        buffer = self._buffer
        rows, envs = np.divmod(cells, buffer.n_envs)
        starts, lengths = buffer.ep_start.take(cells), buffer.ep_length.take(cells)
        if buffer.goal_selection_strategy == GoalSelectionStrategy.FINAL:
            offsets = lengths - 1
        elif buffer.goal_selection_strategy == GoalSelectionStrategy.FUTURE:
            offsets = np.random.randint((rows - starts) % buffer.buffer_size, lengths)
        else:
            offsets = np.random.randint(0, lengths)
        return (starts + offsets) % buffer.buffer_size * buffer.n_envs + envs

    def relabel(self, cells: np.ndarray, observations: Any, next_observations: Any, rewards: np.ndarray) -> None:
        buffer = self._buffer
        tail = slice(len(cells) - self._n_relabelled(len(cells)), None)
        cells = cells[tail]
        if not len(cells):
            return
        goals = _take(buffer.next_observations["achieved_goal"], self._goal_cells(cells))
        observations["desired_goal"][tail] = next_observations["desired_goal"][tail] = goals
        infos = copy.deepcopy(buffer.infos.take(cells)) if buffer.copy_info_dict else [{} for _ in range(len(cells))]
        achieved = next_observations["achieved_goal"][tail]
        rewards[tail] = buffer.env.env_method("compute_reward", achieved, goals, infos, indices=[0])[0].reshape(-1)

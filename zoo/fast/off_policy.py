"""What the off-policy algorithms share: the loop that steps the envs, and the frame of an update."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from zoo.fast.batches import Batch, Tile, lanes_for
from zoo.fast.features import Features, apply
from zoo.fast.native.plan import Plan, WorkerThread, aligned
from zoo.fast.normalization import Normalizer, stepper
from zoo.fast.parameters import Adam, Parameters, Target
from zoo.fast.replay import Transitions, transitions_for


class OffPolicy(ABC):
    optimizers: list[Adam]
    targets: list[Target]
    acting: Parameters  # those of the network that chooses actions
    transitions: Transitions
    batch: Batch

    def __init__(self, model: Any, worker: WorkerThread | None) -> None:
        self.model, self.worker = model, worker
        self.features = Features(model.observation_space)
        self.tau = aligned(1)
        self.observations = np.zeros((model.n_envs, self.features.size), np.float32)
        self.outputs = np.zeros((model.n_envs, spaces.flatdim(model.action_space)), np.float32)
        self._env: VecEnv | None = None
        self._statistics: Normalizer | None = None
        self.adopt()
        self._act = Plan(Batch(model.n_envs).stage(self.record_acting))

    @abstractmethod
    def adopt(self) -> None:
        """Take the model's networks and optimizers over."""

    @abstractmethod
    def record_acting(self, tile: Tile) -> None:
        """Record the calls that fill `outputs` from `observations`."""

    @abstractmethod
    def plan_updates(self) -> None:
        """Make the plans that learn from `transitions`."""

    @abstractmethod
    def train(self, gradient_steps: int, batch_size: int) -> None: ...

    def explore(self) -> np.ndarray:
        """An action for each env, as the buffer stores it, before any action noise."""
        self.acting.attach()
        self.features.write(self.observations, self.model._last_obs)
        self._act()
        return self.outputs

    def after_step(self) -> None:
        self.model._on_step()

    def update(self, plan: Plan) -> None:
        """Run a gradient step's plan."""
        plan()

    def attach(self) -> None:
        for optimizer in self.optimizers:
            optimizer.attach()
        for target in self.targets:
            target.parameters.attach()
        self.tau[0] = self.model.tau

    def _current_statistics(self) -> Normalizer | None:
        env = self.model._vec_normalize_env
        if type(env) is not VecNormalize:
            return None
        if self._statistics is None or self._statistics.env is not env:
            self._statistics = Normalizer(env)
        return self._statistics

    def begin_training(self, batch_size: int) -> None:
        self.attach()
        if not (hasattr(self, "batch") and self.transitions.size == batch_size and self.transitions.prepare()):
            self.transitions = transitions_for(self.model, self.features, batch_size, self._current_statistics())
            self.transitions.prepare()
            lanes = lanes_for(batch_size, sum(optimizer.parameters.size for optimizer in self.optimizers))
            self.batch = Batch(batch_size, lanes, n_tallies=4)
            self.plan_updates()
        self.model._update_learning_rate([optimizer.optimizer for optimizer in self.optimizers])
        for optimizer in self.optimizers:
            optimizer.configure()

    def _sample_action(self, learning_starts: int, noise: ActionNoise | None) -> tuple[np.ndarray, np.ndarray]:
        """Actions for the envs, and as the buffer stores them."""
        model, space = self.model, self.model.action_space
        if model.num_timesteps < learning_starts:
            return model._sample_action(learning_starts, noise, model.n_envs)
        actions = self.explore()
        if not isinstance(space, spaces.Box):
            return actions, actions
        scaled = actions.reshape(-1, *space.shape).astype(np.promote_types(space.dtype, np.float32))
        if noise is not None:
            scaled = np.minimum(np.maximum(scaled + noise(), -1), 1)
        return model.policy.unscale_action(scaled), scaled

    def _store(
        self, buffer: Any, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: Any, infos: Any
    ) -> None:
        """`_store_transition`, without its deep copies unless an episode has ended."""
        model, normalized = self.model, self.model._vec_normalize_env
        if dones.any():
            model._store_transition(buffer, actions, new_obs, rewards, dones, infos)
        elif normalized is None:
            model._last_original_obs = model._last_obs
            buffer.add(model._last_obs, apply(np.copy, new_obs), actions, rewards, dones, infos)
        else:
            raw = apply(np.copy, normalized.old_obs)
            buffer.add(model._last_original_obs, raw, actions, normalized.get_original_reward(), dones, infos)
            model._last_original_obs = raw
        model._last_obs = new_obs

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: Any,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        model, steps, episodes = self.model, 0, 0
        assert train_freq.frequency > 0, "Should at least collect one step or episode."
        assert env.num_envs == 1 or train_freq.unit.value == "step", "Episodic training needs a single env."
        if env is not self._env:
            self._env, self._step_env = env, stepper(env, self._current_statistics())
        callback.on_rollout_start()
        while should_collect_more_steps(train_freq, steps, episodes):
            actions, buffer_actions = self._sample_action(learning_starts, action_noise)
            new_obs, rewards, dones, infos = self._step_env(actions)
            model.num_timesteps += env.num_envs
            steps += 1

            callback.update_locals(  # what SB3's loop shows to callbacks
                {
                    "self": model,
                    "env": env,
                    "callback": callback,
                    "train_freq": train_freq,
                    "replay_buffer": replay_buffer,
                    "action_noise": action_noise,
                    "learning_starts": learning_starts,
                    "log_interval": log_interval,
                    "continue_training": True,
                    "num_collected_steps": steps,
                    "num_collected_episodes": episodes,
                    "actions": actions,
                    "buffer_actions": buffer_actions,
                    "new_obs": new_obs,
                    "rewards": rewards,
                    "dones": dones,
                    "infos": infos,
                }
            )
            if not callback.on_step():
                return RolloutReturn(steps * env.num_envs, episodes, continue_training=False)

            model._update_info_buffer(infos, dones)
            self._store(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
            self.after_step()
            for index in dones.nonzero()[0].tolist():
                episodes += 1
                model._episode_num += 1
                if action_noise is not None:
                    action_noise.reset(**({"indices": [index]} if env.num_envs > 1 else {}))
                if log_interval is not None and model._episode_num % log_interval == 0:
                    model.dump_logs()
        callback.on_rollout_end()
        return RolloutReturn(steps * env.num_envs, episodes, continue_training=True)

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

from zoo.algorithms.off_policy import OffPolicyOptions
from zoo.fast.batches import Batch, Tile, lanes_for
from zoo.fast.features import Features, apply
from zoo.fast.native.plan import Plan, WorkerThread, aligned
from zoo.fast.normalization import Normalizer, stepper
from zoo.fast.on_policy import quiet_until
from zoo.fast.optimizers import Optimizer
from zoo.fast.parameters import Parameters, Target
from zoo.fast.replay import Transitions, add_quickly, transitions_for


class OffPolicy(ABC):
    optimizers: list[Optimizer]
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
        self._options = model if isinstance(model, OffPolicyOptions) else None
        self._env: VecEnv | None = None
        self._statistics: Normalizer | None = None
        self._callback: BaseCallback | None = None
        self._stock = type(model).__module__.startswith(("stable_baselines3.", "sb3_contrib.", "zoo."))
        self._checked = False  # whether an update has looked the model over since that callback came
        self.no_user_code = False  # from a rollout's start to its update: no user's code can have changed the model
        self._rate: float | None = None  # the learning rate that the optimizers were last given
        self._updates_left = 0  # before the last of them, `_actions` wait for the envs
        self._actions = self.outputs
        self._stepped: Any = None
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
        if not self.no_user_code:
            self.acting.attach()
        self.features.write(self.observations, self.model._last_obs)
        self._act()
        return self.outputs

    def after_step(self) -> None:
        self.model._on_step()

    def update(self, plan: Plan) -> None:
        """Run a gradient step's plan. With `overlap`, the envs step beside the last one."""
        self._updates_left -= 1
        if self._updates_left:
            plan()
        else:
            plan.alongside(self._take_step)

    def _take_step(self) -> None:
        self._stepped = self._step_env(self._actions)

    def _step_and_train(self, actions: np.ndarray, updates: int) -> Any:
        """Give what the updates and then a step would give. Only native code runs beside the step, so none can race."""
        self._actions, self._updates_left, self._stepped = actions, updates, None
        try:
            self.model.train(gradient_steps=updates, batch_size=self.model.batch_size)
        finally:
            self._updates_left = 0
        return self._stepped or self._step_env(actions)  # a changed model may have been trained by other code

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
        model, same = self.model, self.no_user_code
        self.no_user_code, self._checked = False, True
        if not same:
            self.attach()
        self.tau[0] = model.tau
        if not (hasattr(self, "batch") and self.transitions.size == batch_size and (same or self.transitions.fits())):
            self.transitions = transitions_for(model, self.features, batch_size, self._current_statistics())
            lanes = lanes_for(batch_size, sum(optimizer.parameters.size for optimizer in self.optimizers))
            self.batch = Batch(batch_size, lanes, n_tallies=4)
            self.plan_updates()
        self.transitions.prepare()
        rate = model.lr_schedule(model._current_progress_remaining)
        if same and rate == self._rate and "_update_learning_rate" not in vars(model):
            model.logger.record("train/learning_rate", rate)
            return
        model._update_learning_rate([optimizer.optimizer for optimizer in self.optimizers])
        for optimizer in self.optimizers:
            optimizer.configure()
        self._rate = rate

    def _sample_action(self, learning_starts: int, noise: ActionNoise | None) -> tuple[np.ndarray, np.ndarray]:
        """Actions for the envs, and as the buffer stores them."""
        model, space = self.model, self.model.action_space
        if model.num_timesteps < learning_starts and not (model.use_sde and model.use_sde_at_warmup):
            return model._sample_action(learning_starts, noise, model.n_envs)
        actions = self.explore()
        if not isinstance(space, spaces.Box):
            return actions, actions
        scaled = actions.reshape(-1, *space.shape).astype(np.promote_types(space.dtype, np.float32))
        if noise is not None:
            scaled = np.minimum(np.maximum(scaled + noise(), -1), 1)
        actions = model.policy.unscale_action(scaled)
        return self._options.with_random_actions(actions, scaled) if self._options else (actions, scaled)

    def _store(
        self, buffer: Any, actions: np.ndarray, new_obs: Any, rewards: np.ndarray, dones: Any, infos: Any
    ) -> None:
        """`_store_transition` for a step that ended no episode, without its deep copies."""
        model, normalized = self.model, self.model._vec_normalize_env
        if normalized is None:
            before = model._last_original_obs = model._last_obs
            after = new_obs
        else:
            before, after, rewards = model._last_original_obs, apply(np.copy, normalized.old_obs), normalized.old_reward
            model._last_original_obs = after
        if not add_quickly(buffer, before, after, actions, rewards, infos):
            buffer.add(before, apply(np.copy, after), actions, rewards.copy(), dones, infos)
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
        model, n_envs, steps, episodes = self.model, env.num_envs, 0, 0
        if callback is not self._callback or env is not self._env:
            assert train_freq.frequency > 0, "Should at least collect one step or episode."
            assert n_envs == 1 or train_freq.unit.value == "step", "Episodic training needs a single env."
            self._env, self._step_env = env, stepper(env, self._current_statistics())
            self._callback, self._quiet_until, self._checked = callback, quiet_until(callback), False
        self.no_user_code = False
        if model.use_sde:
            model.actor.reset_noise(n_envs)
        callback.on_rollout_start()
        self.no_user_code = self._checked and self._stock and self._quiet_until() > 0  # a user's is never quiet
        while should_collect_more_steps(train_freq, steps, episodes):
            if model.use_sde and model.sde_sample_freq > 0 and steps % model.sde_sample_freq == 0:
                model.actor.reset_noise(n_envs)
            actions, buffer_actions = self._sample_action(learning_starts, action_noise)
            if self._options and (updates := self._options.overlapped_updates()):
                new_obs, rewards, dones, infos = self._step_and_train(actions, updates)
            else:
                new_obs, rewards, dones, infos = self._step_env(actions)
            model.num_timesteps += n_envs
            steps += 1

            if model.num_timesteps >= self._quiet_until():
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
                    self.no_user_code = False
                    return RolloutReturn(steps * n_envs, episodes, continue_training=False)

            model._update_info_buffer(infos, dones)
            ended = dones.nonzero()[0].tolist()
            store = model._store_transition if ended else self._store
            store(replay_buffer, buffer_actions, new_obs, rewards, dones, infos)
            model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
            self.after_step()
            for index in ended:
                episodes += 1
                model._episode_num += 1
                if action_noise is not None:
                    action_noise.reset(**({"indices": [index]} if n_envs > 1 else {}))
                if log_interval is not None and model._episode_num % log_interval == 0:
                    model.dump_logs()
        callback.on_rollout_end()
        return RolloutReturn(steps * n_envs, episodes, continue_training=True)

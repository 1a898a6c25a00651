"""PPO's rollouts and updates, with the options of `zoo.agents.ppo`."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import explained_variance
from stable_baselines3.common.vec_env import VecEnv

from zoo.agents.ppo import PPO, adapt_rate
from zoo.agents.probes import record_gradients, rollout_td_error
from zoo.fast.actor_critic import Acting, ActorCritic
from zoo.fast.batches import Batch, Tile, lanes_for
from zoo.fast.features import apply
from zoo.fast.kernels import ppo as losses
from zoo.fast.kernels.rollouts import estimate_advantages
from zoo.fast.native.plan import Helper, Plan, single
from zoo.fast.networks import backward_heads, forward
from zoo.fast.normalization import stepper
from zoo.fast.parameters import Adam


class Samples:
    """A rollout's tables, in the order of rows that SB3 shuffles: env by env."""

    def __init__(self, size: int, policy: ActorCritic) -> None:
        self._features = policy.features
        self.observations = np.zeros((size, policy.features.size), np.float32)
        self.actions = np.zeros((size, policy.distribution.action_size), np.float32)
        self.values, self.log_probs, self.advantages, self.returns, self.latest = np.zeros((5, size), np.float32)

    def read(self, buffer: RolloutBuffer) -> None:
        flat = np.asarray if buffer.generator_ready else buffer.swap_and_flatten
        self._features.write(self.observations, apply(flat, buffer.observations))
        for name in ("actions", "values", "log_probs", "advantages", "returns"):
            table = getattr(self, name)
            table[:] = flat(getattr(buffer, name)).reshape(table.shape)
        self.latest[:] = self.log_probs


@dataclass(frozen=True)
class Minibatch:
    batch: Batch
    find_gradient: Plan
    step: Plan


class FastPPO:
    def __init__(self, model: Any, helper: Helper | None) -> None:
        self.model, self._helper = model, helper
        self._adam = Adam(model.policy.optimizer, model.policy.parameters())
        self._policy = ActorCritic(model.policy, self._adam.parameters)
        self._acting = Acting(self._policy, model.n_envs, helper)
        self._acting_once = Acting(self._policy, 1, None)
        self._samples = Samples(0, self._policy)
        self._minibatches: dict[int, Minibatch] = {}
        self._settings = np.zeros(6, np.float32)
        self._standardize = np.zeros(2, np.float32)

    def _option(self, name: str, stock: Any) -> Any:
        return getattr(self.model, name) if isinstance(self.model, PPO) else stock

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        model, buffer, space = self.model, rollout_buffer, self.model.action_space
        model.policy.set_training_mode(False)
        buffer.reset()
        callback.on_rollout_start()
        step_env, reward_scale = stepper(env), self._option("reward_scale", 1)
        visible = {"self": model, "env": env, "callback": callback, "rollout_buffer": buffer}
        visible["n_rollout_steps"] = n_rollout_steps
        for n_steps in range(n_rollout_steps):
            actions, values, log_probs = self._acting.act(model._last_obs)
            if isinstance(space, spaces.Box):
                actions = actions.reshape(-1, *space.shape)
                clipped_actions = np.minimum(np.maximum(actions, space.low), space.high)
            else:
                clipped_actions = actions = actions[:, 0].astype(np.int64)
            new_obs, rewards, dones, infos = step_env(clipped_actions)
            if reward_scale != 1:
                rewards = rewards * reward_scale
            model.num_timesteps += env.num_envs

            visible.update(  # what SB3's loop shows to callbacks
                n_steps=n_steps,
                obs_tensor=apply(torch.from_numpy, model._last_obs),
                actions=actions,
                clipped_actions=clipped_actions,
                values=torch.from_numpy(values[:, None]),
                log_probs=torch.from_numpy(log_probs),
                new_obs=new_obs,
                rewards=rewards,
                dones=dones,
                infos=infos,
            )
            callback.update_locals(visible)
            if not callback.on_step():
                return False

            model._update_info_buffer(infos, dones)
            for index in dones.nonzero()[0]:
                last = infos[index].get("terminal_observation")
                if last is not None and infos[index].get("TimeLimit.truncated", False):
                    rewards[index] += model.gamma * self._acting_once.values(last)[0]
            _add(buffer, model._last_obs, actions, rewards, model._last_episode_starts, values, log_probs)
            model._last_obs, model._last_episode_starts = new_obs, dones

        values = self._acting.values(new_obs)
        tables = (buffer.advantages, buffer.rewards, buffer.values, buffer.episode_starts)
        Plan(single(estimate_advantages, *tables, values, dones.astype(np.float32), buffer.gamma, buffer.gae_lambda))()
        buffer.returns = buffer.advantages + buffer.values
        callback.update_locals(visible | {"n_steps": n_rollout_steps, "values": torch.from_numpy(values[:, None])})
        callback.on_rollout_end()
        return True

    def _record_gradient(self, tile: Tile) -> None:
        policy, samples, distribution = self._policy, self._samples, self._policy.distribution
        trunk = forward(tile, policy.trunk, tile.load(samples.observations))
        actor, critic = forward(tile, policy.actor, trunk[-1]), forward(tile, policy.critic, trunk[-1])
        action = tile.load(samples.actions)
        distribution.prepare(tile, actor[-1])
        log_prob, entropy = distribution.score(tile, actor[-1], action)

        d_scores, d_value = tile.new(2), tile.new(1)
        d_log_prob, d_entropy = d_scores
        taken = (tile.load(samples.log_probs), tile.load(samples.advantages), self._standardize)
        scores = (d_log_prob, d_entropy, tile.tallies, log_prob, entropy)
        tile.call(losses.surrogate_loss, *scores, *taken, tile.share, self._settings)
        valued = (critic[-1][0], tile.load(samples.values), tile.load(samples.returns))
        tile.call(losses.value_loss, d_value[0], tile.tallies, *valued, tile.share, self._settings)
        if self._option("adaptive_kl", None):
            tile.call(losses.tally_movement, tile.tallies, samples.latest, tile.rows, log_prob, tile.share)

        d_output = distribution.backward(tile, actor[-1], action, entropy, d_scores)
        backward_heads(tile, policy.trunk, trunk, (policy.actor, actor, d_output), (policy.critic, critic, d_value))

    def _minibatch(self, size: int) -> Minibatch:
        if size not in self._minibatches:
            batch = Batch(size, lanes_for(size, self._adam.parameters.size), n_tallies=6)
            standardize = single(
                losses.standardizer, self._standardize, self._samples.advantages, batch.rows, self._settings
            )
            stages = (standardize, batch.stage(self._record_gradient), batch.total_stage())
            step = Plan(*self._adam.stages(batch.lanes, clip=True), helper=self._helper)
            self._minibatches[size] = Minibatch(batch, Plan(*stages, helper=self._helper), step)
        return self._minibatches[size]

    def _run_epoch(self, means: list[np.ndarray], gradients: list[tuple[float, float]]) -> bool:
        """Append each minibatch's figures. Return False if `target_kl` ends the update."""
        model, adam = self.model, self._adam
        adaptive_kl = self._option("adaptive_kl", None)
        order = np.random.permutation(len(self._samples.returns))
        for start in range(0, len(order), model.batch_size):
            rows = order[start : start + model.batch_size]
            minibatch = self._minibatch(len(rows))
            minibatch.batch.rows[:] = rows
            minibatch.find_gradient()
            means.append(minibatch.batch.means())
            if model.target_kl is not None and means[-1][losses.KL] > 1.5 * model.target_kl:
                return False
            minibatch.step()
            gradients.append(adam.gradient_size())
            if adaptive_kl:
                model.adapted_rate = adapt_rate(model.adapted_rate, means[-1][losses.MOVED], adaptive_kl)
                model._update_learning_rate(adam.optimizer)
                adam.configure()
        return True

    def train(self) -> None:
        model, buffer, record = self.model, self.model.rollout_buffer, self.model.logger.record
        model.policy.set_training_mode(True)
        self._adam.attach()
        model._update_learning_rate(self._adam.optimizer)
        self._adam.configure()
        clip = model.clip_range(model._current_progress_remaining)
        value_clip = np.inf if model.clip_range_vf is None else model.clip_range_vf(model._current_progress_remaining)
        smooth = self._option("smooth_clamp", False)
        self._settings[:] = clip, value_clip, model.ent_coef, model.vf_coef, smooth, model.normalize_advantage
        self._adam.max_norm[0] = model.max_grad_norm
        if len(self._samples.returns) != buffer.returns.size:
            self._samples, self._minibatches = Samples(buffer.returns.size, self._policy), {}

        means: list[np.ndarray] = []
        gradients: list[tuple[float, float]] = []
        with self._option("normalized_values", nullcontext)():
            self._samples.read(buffer)
            for epoch in range(model.n_epochs):
                model._n_updates += 1
                epoch_start = len(means)
                if not self._run_epoch(means, gradients):
                    if model.verbose >= 1:
                        print(f"Early stopping at step {epoch} due to reaching max kl: {means[-1][losses.KL]:.2f}")
                    break

        policy_loss, value_loss, entropy, kl, clipped, _ = np.transpose(means)
        record("train/entropy_loss", -entropy.mean())
        record("train/policy_gradient_loss", policy_loss.mean())
        record("train/value_loss", value_loss.mean())
        record("train/approx_kl", kl[epoch_start:].mean())
        record("train/clip_fraction", clipped.mean())
        record("train/loss", float(policy_loss[-1] - model.ent_coef * entropy[-1] + model.vf_coef * value_loss[-1]))
        record("train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel()))
        if hasattr(model.policy, "log_std"):
            record("train/std", model.policy.log_std.exp().mean().item())
        record("train/n_updates", model._n_updates, exclude="tensorboard")
        record("train/clip_range", clip)
        if model.clip_range_vf is not None:
            record("train/clip_range_vf", value_clip)
        record("train/entropy", entropy.mean())
        record("train/td_error", rollout_td_error(buffer))
        record_gradients(model.logger, gradients)


def _add(buffer: Any, observations: Any, actions: np.ndarray, *columns: np.ndarray) -> None:
    """`RolloutBuffer.add`, without its copies."""
    row = buffer.pos
    if isinstance(observations, dict):
        for key, table in buffer.observations.items():
            table[row] = observations[key].reshape(table.shape[1:])
    else:
        buffer.observations[row] = observations.reshape(buffer.observations.shape[1:])
    buffer.actions[row] = actions.reshape(buffer.n_envs, -1)
    buffer.rewards[row], buffer.episode_starts[row], buffer.values[row], buffer.log_probs[row] = columns
    buffer.pos += 1
    buffer.full = buffer.pos == buffer.buffer_size

"""PPO's update, with the options of `zoo.agents.ppo`."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.utils import explained_variance

from zoo.agents.ppo import adapt_rate
from zoo.agents.probes import record_gradients, rollout_td_error
from zoo.fast.actor_critic import ActorCritic
from zoo.fast.batches import Batch, Tile, lanes_for
from zoo.fast.features import apply
from zoo.fast.kernels import ppo as losses
from zoo.fast.native.plan import Plan, WorkerThread, single
from zoo.fast.networks import backward_heads, forward
from zoo.fast.on_policy import OnPolicy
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


class FastPPO(OnPolicy):
    def __init__(self, model: Any, worker: WorkerThread | None) -> None:
        self._adam = Adam(model.policy.optimizer, model.policy.parameters())
        super().__init__(model, ActorCritic(model.policy, self._adam.parameters), worker)
        self._samples = Samples(0, self._policy)
        self._minibatches: dict[int, Minibatch] = {}
        self._settings = np.zeros(6, np.float32)
        self._standardize = np.zeros(2, np.float32)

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
            step = Plan(*self._adam.stages(batch.lanes, clip=True), worker=self._worker)
            self._minibatches[size] = Minibatch(batch, Plan(*stages, worker=self._worker), step)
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

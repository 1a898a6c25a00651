"""The update of SAC, and of TQC and distributional SAC, which differ from it only in their critics."""

import math

import numpy as np
import torch

from zoo.agents.probes import record_gradients
from zoo.fast.batches import Tile
from zoo.fast.critics import Critics, QuantileCritics, TruncatedCritics
from zoo.fast.kernels.critics import LOG_PROB, entropy_loss, subtract_entropy
from zoo.fast.kernels.distributions import squashed_backward, squashed_sample
from zoo.fast.native.plan import Plan, aligned
from zoo.fast.networks import backward_heads, forward, infer, network
from zoo.fast.off_policy import OffPolicy
from zoo.fast.parameters import Adam


class FastSAC(OffPolicy):
    def make_critics(self) -> Critics:
        return Critics(self.model, self.tau, loss_weight=0.5)

    def adopt(self) -> None:
        model, actor = self.model, self.model.actor
        self._critics = self.make_critics()
        self._actor = Adam(actor.optimizer, actor.parameters())
        self.acting = self._actor.parameters
        self._trunk, self._mean, self._log_std = (
            network(self.acting, module) for module in (actor.latent_pi, actor.mu, actor.log_std)
        )
        self.optimizers, self.targets = [self._actor, self._critics.adam], [self._critics.target]
        self._alpha = aligned(1)
        self._temperature = None
        if model.ent_coef_optimizer is not None:
            self._temperature = Adam(model.ent_coef_optimizer, [model.log_ent_coef])
            self._step_temperature = Plan(*self._temperature.stages(1))
            self.optimizers.append(self._temperature)
        self._acting_noise = torch.zeros(self.outputs.shape)

    def _sample(self, tile: Tile, observations: np.ndarray, noise: torch.Tensor, actions: np.ndarray) -> np.ndarray:
        """Fill `actions`, and return their log-probabilities."""
        log_prob = tile.row()
        with tile.scope():
            latent = infer(tile, self._trunk, observations)
            heads = infer(tile, self._mean, latent), infer(tile, self._log_std, latent)
            tile.call(squashed_sample, actions, log_prob, *heads, tile.load(noise.numpy()))
        return log_prob

    def record_acting(self, tile: Tile) -> None:
        actions = tile.new(self._critics.action_size)
        self._sample(tile, tile.load(self.observations), self._acting_noise, actions)
        tile.store(self.outputs, actions)

    def explore(self) -> np.ndarray:
        self._acting_noise.normal_()
        return super().explore()

    def _record_critics(self, tile: Tile) -> None:
        x, observations, actions = self._critics.inputs(tile, self.transitions.next_observations)
        log_prob = self._sample(tile, observations, self._next_noise, actions)
        next_values = self._critics.next_values(tile, x)
        tile.call(subtract_entropy, next_values, log_prob, self._alpha)
        self._critics.learn(tile, self.transitions, next_values)

    def _record_actor(self, tile: Tile) -> None:
        x, observations, actions = self._critics.inputs(tile, self.transitions.observations)
        trunk = forward(tile, self._trunk, observations)
        mean, log_std = forward(tile, self._mean, trunk[-1]), forward(tile, self._log_std, trunk[-1])
        noise, (log_prob, d_log_prob) = tile.load(self._noise.numpy()), tile.new(2)
        tile.call(squashed_sample, actions, log_prob, mean[-1], log_std[-1], noise)
        tile.call(entropy_loss, d_log_prob, tile.tallies, log_prob, self._alpha, tile.share)
        d_actions = self._critics.actor_gradient(tile, x)
        d_mean, d_log_std = tile.new(len(actions)), tile.new(len(actions))
        tile.call(squashed_backward, d_mean, d_log_std, d_actions, d_log_prob, actions, log_std[-1], noise)
        backward_heads(tile, self._trunk, trunk, (self._mean, mean, d_mean), (self._log_std, log_std, d_log_std))

    def plan_updates(self) -> None:
        batch, critics = self.batch, self._critics
        self._noise, self._next_noise = (torch.zeros(self.transitions.actions.shape) for _ in range(2))
        for_critics, for_actor = batch.stage(self._record_critics), batch.stage(self._record_actor)
        finish = (for_actor, *self._actor.stages(batch.lanes), batch.total_stage())
        self._update = Plan(for_critics, *critics.adam.stages(batch.lanes), *finish, worker=self.worker)
        following = critics.target.follow(critics.adam.stages(batch.lanes))
        self._update_with_target = Plan(for_critics, *following, *finish, worker=self.worker)

    def _learn_temperature(self, temperature: Adam, log_prob: float) -> float:
        """Step the entropy coefficient, and return its loss."""
        log_alpha, excess = temperature.parameters.values, log_prob + float(self.model.target_entropy)
        loss = -float(log_alpha[0]) * excess
        temperature.parameters.gradients[0][0] = -excess
        self._step_temperature()
        return loss

    def enforce_bounds(self) -> None:
        pass

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        model, temperature = self.model, self._temperature
        self.begin_training(batch_size)
        totals, alphas, alpha_losses, gradients = np.zeros(4), 0.0, 0.0, []
        self.enforce_bounds()
        for step in range(gradient_steps):
            self.transitions.sample()
            self._noise.normal_()
            self._next_noise.normal_()
            self._alpha[0] = np.exp(temperature.parameters.values[0]) if temperature else model.ent_coef_tensor.item()
            (self._update if step % model.target_update_interval else self._update_with_target)()
            means = self.batch.means()
            totals += means
            alphas += float(self._alpha[0])
            gradients.append(self._critics.adam.gradient_size())
            if temperature:
                alpha_losses += self._learn_temperature(temperature, means[LOG_PROB])
                self.enforce_bounds()

        model._n_updates += gradient_steps
        record = model.logger.record
        critic_loss, actor_loss, td_error, log_prob = (totals / gradient_steps).tolist()
        record("train/n_updates", model._n_updates, exclude="tensorboard")
        record("train/ent_coef", alphas / gradient_steps)
        record("train/actor_loss", actor_loss)
        record("train/critic_loss", critic_loss)
        if temperature:
            record("train/ent_coef_loss", alpha_losses / gradient_steps)
        record("train/td_error", td_error)
        record("train/entropy", -log_prob)
        record_gradients(model.logger, gradients)


class FastTQC(FastSAC):
    def make_critics(self) -> Critics:
        return TruncatedCritics(self.model, self.tau)


class FastDSAC(FastSAC):
    def make_critics(self) -> Critics:
        return QuantileCritics(self.model, self.tau)

    def enforce_bounds(self) -> None:
        if self._temperature is None or self._temperature.parameters.values[0] > math.log(self.model.max_ent_coef):
            self.model.enforce_bounds()

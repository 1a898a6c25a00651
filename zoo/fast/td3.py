"""The update of TD3, and of DDPG, which is TD3 with one critic, no delay and no smoothing."""

import numpy as np
import torch

from zoo.agents.probes import record_gradients
from zoo.fast.batches import Tile
from zoo.fast.critics import Critics
from zoo.fast.kernels.distributions import smooth_action
from zoo.fast.native.plan import Plan, aligned
from zoo.fast.networks import backward, forward, infer, network
from zoo.fast.off_policy import OffPolicy
from zoo.fast.parameters import Adam, Target


class FastTD3(OffPolicy):
    def adopt(self) -> None:
        model = self.model
        self._critics = Critics(model, self.tau)
        self._actor = Adam(model.actor.optimizer, model.actor.parameters())
        self.acting = self._actor.parameters
        self._actor_target = Target(model.actor_target.parameters(), self.acting, self.tau)
        self._online = network(self.acting, model.actor.mu)
        self._target = network(self._actor_target.parameters, model.actor_target.mu)
        self.optimizers = [self._actor, self._critics.adam]
        self.targets = [self._actor_target, self._critics.target]
        self._noise_limit = aligned(1)

    def record_acting(self, tile: Tile) -> None:
        tile.store(self.outputs, infer(tile, self._online, tile.load(self.observations)))

    def _record_critics(self, tile: Tile) -> None:
        x, observations, actions = self._critics.inputs(tile, self.transitions.next_observations)
        chosen, noise = infer(tile, self._target, observations), tile.load(self._noise.numpy())
        tile.call(smooth_action, actions.reshape(-1), chosen.reshape(-1), noise.reshape(-1), self._noise_limit)
        self._critics.learn(tile, self.transitions, self._critics.next_values(tile, x))

    def _record_actor(self, tile: Tile) -> None:
        x, observations, actions = self._critics.inputs(tile, self.transitions.observations)
        values = forward(tile, self._online, observations, actions)
        backward(tile, self._online, values, self._critics.actor_gradient(tile, x, first_only=True))

    def plan_updates(self) -> None:
        batch, critics = self.batch, self._critics
        self._noise = torch.zeros(self.transitions.actions.shape)
        for_critics = batch.stage(self._record_critics)
        self._update_critics = Plan(
            for_critics, *critics.adam.stages(batch.lanes), batch.total_stage(), worker=self.worker
        )
        self._update_all = Plan(
            for_critics,
            *critics.target.follow(critics.adam.stages(batch.lanes)),
            batch.stage(self._record_actor),
            *self._actor_target.follow(self._actor.stages(batch.lanes)),
            batch.total_stage(),
            worker=self.worker,
        )

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        model, record = self.model, self.model.logger.record
        self.begin_training(batch_size)
        self._noise_limit[0] = model.target_noise_clip
        totals, actor_steps, gradients = np.zeros(4), 0, []
        for _ in range(gradient_steps):
            model._n_updates += 1
            self.transitions.sample()
            self._noise.normal_(0, model.target_policy_noise)
            if model._n_updates % model.policy_delay:
                self._update_critics()
            else:
                self._update_all()
                actor_steps += 1
            totals += self.batch.means()
            gradients.append(self._critics.adam.gradient_size())

        critic_loss, actor_loss, td_error, _ = totals.tolist()
        record("train/n_updates", model._n_updates, exclude="tensorboard")
        if actor_steps:
            record("train/actor_loss", actor_loss / actor_steps)
        record("train/critic_loss", critic_loss / gradient_steps)
        record("train/td_error", td_error / gradient_steps)
        record_gradients(model.logger, gradients)

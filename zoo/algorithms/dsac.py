"""Distributional SAC: SAC whose two critics each predict the quantiles of the return.

It borrows TQC's networks, so stock `TQC.load` opens its zips. Where TQC pools every critic's quantiles and drops
the highest, this takes, for each sample, the whole distribution of the critic with the lower mean.

The idea is that of Ma et al., "DSAC: Distributional Soft Actor Critic for Risk-Sensitive Reinforcement Learning", 2020,
and the loss that of Dabney et al., "Distributional Reinforcement Learning with Quantile Regression", 2018. Choosing a
whole distribution by its mean, and `max_ent_coef`, are our own.
"""

import math
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from sb3_contrib import TQC
from sb3_contrib.common.utils import quantile_huber_loss
from sb3_contrib.tqc.policies import LOG_STD_MAX, LOG_STD_MIN, TQCPolicy
from stable_baselines3.common.type_aliases import GymEnv, ReplayBufferSamples
from stable_baselines3.common.utils import polyak_update
from torch import Tensor

from zoo.algorithms.checks import require_positive
from zoo.notes import note


def lower_distribution(quantiles: Tensor) -> Tensor:
    """Clipped double-Q for distributions: of (batch, critics, quantiles), each sample's critic with the lowest mean."""
    return quantiles[torch.arange(len(quantiles)), quantiles.mean(dim=2).argmin(dim=1)]


class DSAC(TQC):
    """TQC's arguments, bar `top_quantiles_to_drop_per_net`, and one more.

    :param max_ent_coef: The ceiling on the entropy coefficient, learnt or fixed. Without one, an entropy target that
        the policy can't meet raises the coefficient until the losses overflow.
    """

    unused_keys = ("top_quantiles_to_drop_per_net",)

    def __init__(
        self, policy: str | type[TQCPolicy], env: GymEnv | str, *, max_ent_coef: float = 10.0, **kwargs: Any
    ) -> None:
        self.max_ent_coef = max_ent_coef
        super().__init__(policy, env, top_quantiles_to_drop_per_net=0, **kwargs)

    def _setup_model(self) -> None:
        require_positive(self, "max_ent_coef")
        super()._setup_model()
        # 1 is where a plain "auto" starts; only a value that the user chose is worth a note.
        if self.ent_coef != "auto" and self._entropy_coefficient() > self.max_ent_coef * (1 + 1e-6):
            note(f"ent_coef {self.ent_coef} is held to max_ent_coef, {self.max_ent_coef:g}; raise that to allow more")
        self.enforce_bounds()

    def _entropy_coefficient(self) -> Tensor:
        return self.ent_coef_tensor if self.log_ent_coef is None else self.log_ent_coef.detach().exp()

    @torch.no_grad()
    def enforce_bounds(self) -> None:
        """Clamp the entropy coefficient, and gSDE's log-sigma. The actor clamps an ordinary log-sigma itself."""
        if self.log_ent_coef is None:
            self.ent_coef_tensor.clamp_(max=self.max_ent_coef)
        else:
            self.log_ent_coef.clamp_(max=math.log(self.max_ent_coef))
        if isinstance(self.actor.log_std, Tensor):
            self.actor.log_std.clamp_(LOG_STD_MIN, LOG_STD_MAX)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        assert self.replay_buffer is not None
        self.policy.set_training_mode(True)
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        self._update_learning_rate([optimizer for optimizer in optimizers if optimizer is not None])
        self.enforce_bounds()  # loaded values may be above a ceiling that was lowered since

        logs = defaultdict(list)
        for step in range(gradient_steps):
            batch = self.replay_buffer.sample(batch_size, env=self._vec_normalize_env)
            for name, value in self._step(batch).items():
                logs[name].append(value.item())
            self.enforce_bounds()
            if step % self.target_update_interval == 0:
                polyak_update(self.critic.parameters(), self.critic_target.parameters(), self.tau)
                polyak_update(self.batch_norm_stats, self.batch_norm_stats_target, 1.0)

        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, values in logs.items():
            self.logger.record(f"train/{name}", np.mean(values))

    def _step(self, batch: ReplayBufferSamples) -> dict[str, Tensor]:
        """One step each for the entropy coefficient, the critics and the actor, in SAC's order."""
        if self.use_sde:
            self.actor.reset_noise()
        actions, log_prob = self.actor.action_log_prob(batch.observations)
        alpha = self._entropy_coefficient()
        logs = {"ent_coef": alpha}
        if self.log_ent_coef is not None and self.ent_coef_optimizer is not None:
            excess = log_prob.detach() + float(self.target_entropy)
            logs["ent_coef_loss"] = _descend(self.ent_coef_optimizer, -(self.log_ent_coef * excess).mean())

        with torch.no_grad():
            next_actions, next_log_prob = self.actor.action_log_prob(batch.next_observations)
            future = lower_distribution(self.critic_target(batch.next_observations, next_actions))
            discounts = self.gamma if batch.discounts is None else batch.discounts
            future = future - alpha * next_log_prob.reshape(-1, 1)
            target_quantiles = (batch.rewards + (1 - batch.dones) * discounts * future).unsqueeze(1)
        current_quantiles = self.critic(batch.observations, batch.actions)
        critic_loss = quantile_huber_loss(current_quantiles, target_quantiles, sum_over_quantiles=False)
        logs["critic_loss"] = _descend(self.critic.optimizer, critic_loss)

        value = lower_distribution(self.critic(batch.observations, actions)).mean(dim=1)
        logs["actor_loss"] = _descend(self.actor.optimizer, (alpha * log_prob - value).mean())
        return logs


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss

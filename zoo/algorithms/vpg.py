"""Vanilla policy gradient with GAE: each epoch takes one policy step, then several value steps.

Williams, "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning", 1992; Schulman et
al., "High-Dimensional Continuous Control Using Generalized Advantage Estimation", 2016.

SB3 collects the epoch, and bootstraps from the critic wherever its end or a time limit truncates a trajectory.
The networks are A2C's, so stock `A2C.load` opens the zips.
"""

from typing import Any

from gymnasium import spaces
from stable_baselines3 import A2C
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import FloatSchedule, explained_variance, update_learning_rate
from torch import Tensor, nn

from zoo.algorithms.checks import require_positive


class VPG(A2C):
    """A2C's arguments, bar those of RMSprop and `vf_coef`, and two more.

    :param learning_rate: The policy's learning rate.
    :param n_steps: The steps that each env takes in an epoch.
    :param vf_learning_rate: The value function's learning rate.
    :param vf_steps: The value function's gradient steps in an epoch.
    """

    unused_keys = ("use_rms_prop", "rms_prop_eps", "vf_coef")

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        *,
        learning_rate: float | Schedule = 3e-3,
        n_steps: int = 2048,
        gae_lambda: float = 0.97,
        normalize_advantage: bool = True,
        vf_learning_rate: float | Schedule = 1e-3,
        vf_steps: int = 20,
        **kwargs: Any,
    ) -> None:
        self.vf_learning_rate = vf_learning_rate
        self.vf_steps = vf_steps
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            n_steps=n_steps,
            gae_lambda=gae_lambda,
            normalize_advantage=normalize_advantage,
            use_rms_prop=False,
            **kwargs,
        )

    def _setup_model(self) -> None:
        require_positive(self, "vf_steps", whole=True)
        if not callable(self.vf_learning_rate):
            require_positive(self, "vf_learning_rate")
        super()._setup_model()

    def train(self) -> None:
        self.policy.set_training_mode(True)
        epoch = next(self.rollout_buffer.get(batch_size=None))
        actions = epoch.actions.long().flatten() if isinstance(self.action_space, spaces.Discrete) else epoch.actions
        advantages = epoch.advantages
        if self.normalize_advantage and len(advantages) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

        self._update_learning_rate(self.policy.optimizer)
        _, log_prob, entropy = self.policy.evaluate_actions(epoch.observations, actions)
        policy_loss = -(advantages * log_prob).mean()
        entropy_loss = log_prob.mean() if entropy is None else -entropy.mean()
        self._descend(policy_loss + self.ent_coef * entropy_loss)

        vf_rate = FloatSchedule(self.vf_learning_rate)(self._current_progress_remaining)
        update_learning_rate(self.policy.optimizer, vf_rate)
        for _ in range(self.vf_steps):
            values = self.policy.predict_values(epoch.observations).flatten()
            value_loss = nn.functional.mse_loss(epoch.returns, values)
            self._descend(value_loss)

        self._n_updates += 1
        buffer, record = self.rollout_buffer, self.logger.record
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        record("train/explained_variance", explained_variance(buffer.values.ravel(), buffer.returns.ravel()))
        record("train/entropy_loss", entropy_loss.item())
        record("train/policy_loss", policy_loss.item())
        record("train/value_loss", value_loss.item())
        if hasattr(self.policy, "log_std"):
            record("train/std", self.policy.log_std.exp().mean().item())

    def _descend(self, loss: Tensor) -> None:
        """Step the parameters that `loss` depends on.

        Adam skips a parameter without a gradient and counts steps for each one apart. So the single optimizer
        that stock A2C expects does the work of two, one for the policy and one for the value function.
        """
        self.policy.optimizer.zero_grad(set_to_none=True)
        loss.backward()
        nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()

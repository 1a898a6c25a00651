"""PPO with the options that large batches call for, after rl_games' recipes.

PPO is from Schulman et al., "Proximal Policy Optimization Algorithms", 2017. An option that cites no paper follows
rl_games (Makoviichuk and Makoviychuk, 2021).

Between updates the policy is an ordinary SB3 one, so stock `PPO.load` gives the same actions and values.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO as StockPPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import FloatSchedule, explained_variance, update_learning_rate
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn
from torch import Tensor, nn

from zoo.algorithms.checks import require_positive
from zoo.errors import ZooError
from zoo.notes import note

MIN_RATE, MAX_RATE, RATE_STEP = 1e-6, 1e-2, 1.5
VALUE_EPSILON = 1e-5


def adapt_rate(rate: float, kl: float, target: float) -> float:
    """Slow down when the policy moves over twice as far as `target`, and speed up when under half as far."""
    if kl > 2 * target:
        return max(rate / RATE_STEP, MIN_RATE)
    if kl < target / 2:
        return min(rate * RATE_STEP, MAX_RATE)
    return rate


def smoothly_clamped(ratio: Tensor, clip: float) -> Tensor:
    """A curve through (1, 1) with slope 1 that levels off at 1 - clip and 1 + clip."""
    return 1 + clip * torch.tanh((ratio - 1) / clip) if clip > 0 else ratio.clamp(1, 1)


def approximate_kl(log_ratio: Tensor) -> float:
    """KL(old, new) from log(new / old) at the old policy's actions: Schulman, "Approximating KL Divergence", 2020."""
    return (log_ratio.exp() - 1 - log_ratio).mean().item()


class PPO(StockPPO):
    """SB3's PPO and six more arguments, each of which works alone.

    :param adaptive_kl: Steer the learning rate so that an epoch moves the policy by about this KL divergence (Rudin et
        al., "Learning to Walk in Minutes Using Massively Parallel Deep Reinforcement Learning", 2021).
    :param normalize_value: Fit the critic to returns standardised by their running mean and variance (van Hasselt et
        al., "Learning values across many orders of magnitude", 2016).
    :param reward_scale: Multiply rewards by this before learning from them. Logged returns stay as they were.
    :param shared_trunk: Let the actor and the critic share their hidden layers.
    :param smooth_clamp: Clip the probability ratio with a smooth curve.
    :param variance_scaling: Draw the hidden layers' first weights with variance `variance_scaling / fan_in` (for 2, He
        et al., "Delving Deep into Rectifiers", 2015).
    """

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str,
        *,
        adaptive_kl: float | None = None,
        normalize_value: bool = False,
        reward_scale: float = 1.0,
        shared_trunk: bool = False,
        smooth_clamp: bool = False,
        variance_scaling: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.adaptive_kl = adaptive_kl
        self.normalize_value = normalize_value
        self.reward_scale = reward_scale
        self.shared_trunk = shared_trunk
        self.smooth_clamp = smooth_clamp
        self.variance_scaling = variance_scaling
        # Training state, as plain numbers so that it travels in the zip's `data`.
        self.adapted_rate: float | None = None
        self.value_mean, self.value_var, self.value_count = 0.0, 1.0, 1e-4
        super().__init__(policy, env, **kwargs)

    def _setup_model(self) -> None:
        require_positive(self, "reward_scale")
        require_positive(self, "adaptive_kl", "variance_scaling", optional=True)
        super()._setup_model()
        hidden = self.policy.mlp_extractor
        if self.variance_scaling:
            for layer in hidden.modules():
                if isinstance(layer, nn.Linear):
                    nn.init.normal_(layer.weight, std=math.sqrt(self.variance_scaling / layer.in_features))
                    nn.init.zeros_(layer.bias)
        if self.shared_trunk:
            if [p.shape for p in hidden.policy_net.parameters()] != [p.shape for p in hidden.value_net.parameters()]:
                raise ZooError("shared_trunk needs the same layers for pi and vf. Give net_arch as one list.")
            # The state dict now lists the trunk under both of SB3's names. The optimizer keeps the spare
            # layers, which never get a gradient, so its state has the stock layout too.
            self._spare_trunk, hidden.value_net = hidden.value_net, hidden.policy_net

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_spare_trunk"]

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto"
    ) -> None:
        parameters = load_path_or_dict
        if not isinstance(parameters, dict):
            parameters = load_from_zip_file(parameters, device=device, load_data=False)[1]
        if self.shared_trunk and _trunks_differ(parameters.get("policy", {})):
            note("shared_trunk is off, because this agent's actor and critic have trained apart")
            self.shared_trunk, self.policy.mlp_extractor.value_net = False, self._spare_trunk
        super().set_parameters(parameters, exact_match, device)

    def collect_rollouts(
        self, env: VecEnv, callback: BaseCallback, rollout_buffer: RolloutBuffer, n_rollout_steps: int
    ) -> bool:
        scaled = env if self.reward_scale == 1 else _ScaledRewards(env, self.reward_scale)
        return super().collect_rollouts(scaled, callback, rollout_buffer, n_rollout_steps)

    @contextmanager
    def normalized_values(self) -> Iterator[None]:
        """Inside the block, the value head and the rollout's values and returns are in standard units.

        The head is rescaled on the way in and out, so new statistics leave its predictions as they were
        (PopArt), and nothing outside an update has to know about them.
        """
        if not self.normalize_value:
            yield
            return
        buffer, head = self.rollout_buffer, self.policy.value_net
        values, returns = buffer.values, buffer.returns
        moments = RunningMeanStd(epsilon=self.value_count)
        moments.mean, moments.var = np.array(self.value_mean), np.array(self.value_var)
        moments.update(returns.astype(np.float64).ravel())
        self.value_mean, self.value_var, self.value_count = float(moments.mean), float(moments.var), moments.count
        mean, std = self.value_mean, math.sqrt(self.value_var + VALUE_EPSILON)

        buffer.values, buffer.returns = (values - mean) / std, (returns - mean) / std
        head.weight.data.div_(std)
        head.bias.data.sub_(mean).div_(std)
        try:
            yield
        finally:
            head.weight.data.mul_(std)
            head.bias.data.mul_(std).add_(mean)
            buffer.values, buffer.returns = values, returns

    def _update_learning_rate(self, optimizers: list[torch.optim.Optimizer] | torch.optim.Optimizer) -> None:
        if not self.adaptive_kl:
            return super()._update_learning_rate(optimizers)
        if self.adapted_rate is None:
            self.adapted_rate = float(self.lr_schedule(self._current_progress_remaining))
        update_learning_rate(self.policy.optimizer, self.adapted_rate)
        self.logger.record("train/learning_rate", self.adapted_rate)

    def train(self) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        clips = {
            name: FloatSchedule(schedule)(self._current_progress_remaining)
            for name, schedule in (("clip_range", self.clip_range), ("clip_range_vf", self.clip_range_vf))
            if schedule is not None
        }
        logs: dict[str, list[float]] = defaultdict(list)
        with self.normalized_values():
            rollout = _Rollout(self.rollout_buffer)
            for _ in range(self.n_epochs):
                self._n_updates += 1
                logs["approx_kl"].clear()  # as in SB3, the last epoch's is the one reported
                if not all(self._step(rollout, rows, logs, **clips) for rows in rollout.minibatches(self.batch_size)):
                    break

        buffer = self.rollout_buffer
        record = {name: np.mean(values) for name, values in logs.items()} | clips | {"loss": logs["loss"][-1]}
        record["explained_variance"] = explained_variance(buffer.values.ravel(), buffer.returns.ravel())
        if hasattr(self.policy, "log_std"):
            record["std"] = self.policy.log_std.exp().mean().item()
        for name, value in record.items():
            self.logger.record(f"train/{name}", value)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")

    def _step(
        self,
        rollout: "_Rollout",
        rows: np.ndarray,
        logs: dict[str, list[float]],
        clip_range: float,
        clip_range_vf: float | None = None,
    ) -> bool:
        """Learn from one minibatch. Return False when `target_kl` ends the update instead."""
        values, log_prob, entropy = self.policy.evaluate_actions(rollout.observations(rows), rollout.actions[rows])
        advantages = rollout.advantages[rows]
        if self.normalize_advantage and len(rows) > 1:
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        log_ratio = log_prob - rollout.log_probs[rows]
        ratio = log_ratio.exp()
        if self.smooth_clamp:
            clamped = smoothly_clamped(ratio, clip_range)
        else:
            clamped = ratio.clamp(1 - clip_range, 1 + clip_range)
        policy_loss = -torch.min(advantages * ratio, advantages * clamped).mean()

        values = values.flatten()
        if clip_range_vf is not None:
            values = rollout.values[rows] + (values - rollout.values[rows]).clamp(-clip_range_vf, clip_range_vf)
        value_loss = nn.functional.mse_loss(rollout.returns[rows], values)
        entropy_loss = log_prob.mean() if entropy is None else -entropy.mean()
        loss = policy_loss + self.ent_coef * entropy_loss + self.vf_coef * value_loss

        logs["loss"].append(loss.item())
        logs["policy_gradient_loss"].append(policy_loss.item())
        logs["value_loss"].append(value_loss.item())
        logs["entropy_loss"].append(entropy_loss.item())
        logs["clip_fraction"].append(((ratio - 1).abs() > clip_range).float().mean().item())
        logs["approx_kl"].append(approximate_kl(log_ratio))
        if self.target_kl is not None and logs["approx_kl"][-1] > 1.5 * self.target_kl:
            return False

        self.policy.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()

        if self.adaptive_kl and self.adapted_rate is not None:
            step_kl = approximate_kl(log_prob - rollout.last_log_probs[rows])
            rollout.last_log_probs[rows] = log_prob.detach()
            self.adapted_rate = adapt_rate(self.adapted_rate, step_kl, self.adaptive_kl)
            self._update_learning_rate(self.policy.optimizer)
        return True


class _Rollout:
    """A full rollout buffer as flat tensors. Unlike `RolloutBuffer.get`, it tells which rows a minibatch has."""

    def __init__(self, buffer: RolloutBuffer) -> None:
        self._to_torch, flat = buffer.to_torch, buffer.swap_and_flatten
        stored: Any = buffer.observations
        self._observations = {key: flat(stored[key]) for key in stored} if isinstance(stored, dict) else flat(stored)
        self.actions = buffer.to_torch(flat(buffer.actions)).float()
        if isinstance(buffer.action_space, spaces.Discrete):
            self.actions = self.actions.long().flatten()
        self.values, self.returns, self.advantages, self.log_probs = (
            buffer.to_torch(flat(array)).flatten()
            for array in (buffer.values, buffer.returns, buffer.advantages, buffer.log_probs)
        )
        self.last_log_probs = self.log_probs.clone()  # as of each row's latest minibatch

    def observations(self, rows: np.ndarray) -> Any:
        if isinstance(self._observations, dict):
            return {key: self._to_torch(array[rows]) for key, array in self._observations.items()}
        return self._to_torch(self._observations[rows])

    def minibatches(self, size: int) -> list[np.ndarray]:
        order = np.random.permutation(len(self.returns))
        return [order[start : start + size] for start in range(0, len(order), size)]


class _ScaledRewards(VecEnvWrapper):
    def __init__(self, venv: VecEnv, scale: float) -> None:
        super().__init__(venv)
        self.scale = scale

    def reset(self) -> VecEnvObs:
        return self.venv.reset()

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations, rewards * self.scale, dones, infos


def _trunks_differ(weights: dict[str, Tensor]) -> bool:
    return any(
        not torch.equal(tensor.nan_to_num(), weights.get(name.replace("value_net", "policy_net"), tensor).nan_to_num())
        for name, tensor in weights.items()
        if name.startswith("mlp_extractor.value_net.")
    )

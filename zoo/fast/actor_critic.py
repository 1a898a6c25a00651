"""PPO's policy: acting with it, and scoring and learning from actions already taken."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.policies import ActorCriticPolicy

from zoo.fast.batches import Batch, Tile, lanes_for
from zoo.fast.features import Features
from zoo.fast.kernels import distributions
from zoo.fast.native.plan import Plan, WorkerThread
from zoo.fast.networks import infer, network
from zoo.fast.parameters import Parameters


class Categorical:
    """Its methods take the actor's output after `prepare`."""

    action_size = 1
    draw = staticmethod(torch.Tensor.exponential_)

    def prepare(self, tile: Tile, logits: np.ndarray) -> None:
        tile.call(distributions.log_softmax, logits, tile.row())

    def sample(self, tile: Tile, log_probs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        action = tile.new(1)
        tile.call(distributions.categorical_sample, action[0], tile.row(), log_probs, noise)
        return action

    def score(self, tile: Tile, log_probs: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_prob, entropy = tile.new(2)
        tile.call(distributions.categorical_score, log_prob, entropy, log_probs, action[0])
        return log_prob, entropy

    def backward(
        self, tile: Tile, log_probs: np.ndarray, action: np.ndarray, entropy: np.ndarray, d_scores: np.ndarray
    ) -> np.ndarray:
        d_logits = tile.new(len(log_probs))
        tile.call(distributions.categorical_backward, d_logits, log_probs, action[0], entropy, *d_scores)
        return d_logits


@dataclass(frozen=True)
class Gaussian:
    log_std: np.ndarray
    d_log_std: list[np.ndarray]  # for each lane
    draw = staticmethod(torch.Tensor.normal_)

    @property
    def action_size(self) -> int:
        return len(self.log_std)

    def prepare(self, tile: Tile, mean: np.ndarray) -> None:
        pass

    def sample(self, tile: Tile, mean: np.ndarray, noise: np.ndarray) -> np.ndarray:
        action = tile.new(len(mean))
        tile.call(distributions.gaussian_sample, action, mean, self.log_std, noise)
        return action

    def score(self, tile: Tile, mean: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_prob, entropy = tile.new(2)
        tile.call(distributions.gaussian_score, log_prob, entropy, mean, self.log_std, action)
        return log_prob, entropy

    def backward(
        self, tile: Tile, mean: np.ndarray, action: np.ndarray, entropy: np.ndarray, d_scores: np.ndarray
    ) -> np.ndarray:
        d_mean, d_log_std = tile.new(len(mean)), self.d_log_std[tile.side]
        d_log_prob, d_entropy = d_scores
        arguments = (d_mean, d_log_std, mean, self.log_std, action, d_log_prob, d_entropy, tile.accumulate)
        tile.call(distributions.gaussian_backward, *arguments)
        return d_mean


class ActorCritic:
    """Two heads on a trunk. The trunk is empty unless the actor and the critic hold the same hidden layers."""

    def __init__(self, policy: ActorCriticPolicy, parameters: Parameters) -> None:
        self.parameters = parameters
        self.features = Features(policy.observation_space)
        actor, critic = policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net
        shared = len(actor) if list(actor)[:1] == list(critic)[:1] else 0
        self.trunk = network(parameters, actor[:shared])
        self.actor = network(parameters, actor[shared:], policy.action_net)
        self.critic = network(parameters, critic[shared:], policy.value_net)
        self.distribution: Categorical | Gaussian = Categorical()
        if hasattr(policy, "log_std"):
            self.distribution = Gaussian(parameters.value_of(policy.log_std), parameters.gradients_of(policy.log_std))


class Acting:
    """Samples an action in each env, drawing the noise that SB3 would draw."""

    def __init__(self, policy: ActorCritic, n_envs: int, worker: WorkerThread | None) -> None:
        self._policy = policy
        self._observations = np.zeros((n_envs, policy.features.size), np.float32)
        self._noise = torch.ones(n_envs, len(policy.actor[-1].bias))
        self._actions = np.zeros((n_envs, policy.distribution.action_size), np.float32)
        self._values, self._log_probs = np.zeros((2, n_envs), np.float32)
        batch = Batch(n_envs, lanes_for(n_envs // 4, policy.parameters.size))
        self._act = Plan(batch.stage(self._record_acting), worker=worker)
        self._evaluate = Plan(batch.stage(self._record_values))

    def _record_values(self, tile: Tile) -> np.ndarray:
        shared = infer(tile, self._policy.trunk, tile.load(self._observations))
        tile.store(self._values, infer(tile, self._policy.critic, shared))
        return shared

    def _record_acting(self, tile: Tile) -> None:
        distribution = self._policy.distribution
        output = infer(tile, self._policy.actor, self._record_values(tile))
        distribution.prepare(tile, output)
        action = distribution.sample(tile, output, tile.load(self._noise.numpy()))
        tile.store(self._actions, action)
        tile.store(self._log_probs, distribution.score(tile, output, action)[0])

    def _observe(self, observations: Any) -> None:
        self._policy.parameters.attach()
        self._policy.features.write(self._observations, observations)

    def act(self, observations: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return actions, values and log-probabilities."""
        self._observe(observations)
        self._policy.distribution.draw(self._noise)
        self._act()
        return self._actions.copy(), self._values.copy(), self._log_probs.copy()

    def values(self, observations: Any) -> np.ndarray:
        self._observe(observations)
        self._evaluate()
        return self._values.copy()

"""What a user might write: an env, an extractor, a wrapper and a callback. Nothing here imports `zoo`."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


class Shop(gym.Env):
    """Order up to four of each of three goods a day, and sell what is asked for."""

    def __init__(self) -> None:
        goods = spaces.Box(0, 1, (3,), np.float32)
        self.observation_space = spaces.Dict(stock=goods, demand=goods, day=spaces.Box(0, 1, (1,), np.float32))
        self.action_space = spaces.MultiDiscrete([5, 5, 5])

    def _observe(self) -> dict[str, np.ndarray]:
        parts = {"stock": self.stock / 20, "demand": self.demand / 4, "day": [self.day / 100]}
        return {key: np.array(part, np.float32) for key, part in parts.items()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.stock, self.demand, self.day = np.zeros(3), np.zeros(3), 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Any:
        self.demand = np.floor(self.np_random.random(3) * 5)
        stock = np.minimum(self.stock + action, 20)
        sold = np.minimum(stock, self.demand)
        self.stock, self.day = stock - sold, self.day + 1
        return self._observe(), float((sold - 0.1 * self.stock).sum()), False, self.day == 100, {}

    def action_masks(self) -> np.ndarray:
        return (self.stock[:, None] + np.arange(5) <= 20).ravel()


gym.register("Shop-v0", Shop)


class GoodsExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space: spaces.Dict) -> None:
        super().__init__(observation_space, features_dim=33)
        self.goods = nn.Sequential(nn.Linear(6, 32), nn.ReLU())

    def forward(self, observations: dict[str, torch.Tensor]) -> torch.Tensor:
        goods = self.goods(torch.cat([observations["stock"], observations["demand"]], dim=1))
        return torch.cat([goods, observations["day"]], dim=1)


class ScaledReward(gym.RewardWrapper):
    def reward(self, reward: Any) -> float:
        return 0.1 * reward


class BestEpisode(BaseCallback):
    """Looks at every step, and logs the best return so far."""

    best = -np.inf

    def _on_step(self) -> bool:
        for info in self.locals["infos"]:
            if "episode" in info:
                self.best = max(self.best, info["episode"]["r"])
                self.logger.record("rollout/best_return", self.best)
        return True

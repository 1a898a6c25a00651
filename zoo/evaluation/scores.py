"""Playing episodes and scoring them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from zoo.agents.global_state import own_randomness, torch_threads
from zoo.envs.build import EPISODE_CAP
from zoo.notes import note

MAX_ENVS = 5  # played side by side, to share the cost of a prediction


@dataclass
class Scores:
    """Each episode's unnormalised reward and length, and its success where the env reports one."""

    rewards: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    successes: list[bool] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        return {
            "episodes": len(self.rewards),
            "mean_reward": float(np.mean(self.rewards)),
            "std_reward": float(np.std(self.rewards)),
            "min_reward": min(self.rewards),
            "max_reward": max(self.rewards),
            "mean_length": float(np.mean(self.lengths)),
            "success_rate": float(np.mean(self.successes)) if self.successes else None,
        }


def play(model: BaseAlgorithm, venv: VecEnv, seed: int, deterministic: bool) -> Iterator[list[dict[str, Any]]]:
    """Act for ever, yielding the envs' infos after each step."""
    masked = isinstance(model, MaskablePPO) and is_masking_supported(venv)
    venv.seed(seed)
    observations: Any = venv.reset()
    state, starts = None, np.ones(venv.num_envs, dtype=bool)
    while True:
        masks = {"action_masks": get_action_masks(venv)} if masked else {}
        actions, state = model.predict(observations, state, starts, deterministic, **masks)
        observations, _, starts, infos = venv.step(actions)
        yield infos


def score(model: BaseAlgorithm, venv: VecEnv, episodes: int, seed: int, deterministic: bool = True) -> Scores:
    """Score `episodes` episodes without touching any generator that training uses."""
    # Each env has its share fixed beforehand: taking episodes as they finish would favour short ones.
    owed = [(episodes + rank) // venv.num_envs for rank in reversed(range(venv.num_envs))]
    scores = Scores()
    with own_randomness(seed), torch_threads(1):  # more gain nothing here, and stall on a busy machine
        for infos in play(model, venv, seed, deterministic):
            for rank, info in enumerate(infos):
                if "episode" in info and owed[rank]:
                    owed[rank] -= 1
                    scores.rewards.append(float(info["episode"]["r"]))
                    scores.lengths.append(int(info["episode"]["l"]))
                    if info.get("is_success") is not None:
                        scores.successes.append(bool(info["is_success"]))
            if not any(owed):
                break
    if EPISODE_CAP in scores.lengths:
        note(f"an episode was cut at {EPISODE_CAP:,} steps; --env-kwargs max_episode_steps:N sets a time limit")
    return scores

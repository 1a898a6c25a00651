"""Playing episodes and scoring them."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from zoo.agents.global_state import fork_generators, torch_threads
from zoo.envs.build.base import EPISODE_CAP
from zoo.notes import note
from zoo.patching import patched

MAX_ENVS = 5  # played side by side, to share the cost of a prediction


@dataclass
class Scores:
    """Each episode's unnormalised reward and length, and its success where the env reports one."""

    rewards: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    successes: list[bool] = field(default_factory=list)

    def extend(self, more: "Scores") -> None:
        self.rewards += more.rewards
        self.lengths += more.lengths
        self.successes += more.successes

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


@contextmanager
def predicting(model: BaseAlgorithm, seed: int) -> Iterator[None]:
    """Let a model predict, and leave it and every generator that training uses as they were."""
    modes = {module: module.training for module in model.policy.modules()}
    actions = copy.deepcopy(model.action_space)  # DQN explores with its space's generator
    actions.seed(seed)
    try:
        # More threads gain nothing here, and stall on a busy machine.
        with fork_generators(seed), torch_threads(1), patched(model, action_space=actions):
            yield
    finally:
        for module, training in modes.items():
            module.training = training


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
    """Score `episodes` episodes: each env's first, then each env's second, and so on."""
    # Each env has its share fixed beforehand: taking episodes as they finish would favour short ones.
    remaining = [list(range(rank, episodes, venv.num_envs)) for rank in range(venv.num_envs)]
    ends: dict[int, dict[str, Any]] = {}
    with predicting(model, seed):
        for infos in play(model, venv, seed, deterministic):
            for rank, info in enumerate(infos):
                if "episode" in info and remaining[rank]:
                    ends[remaining[rank].pop(0)] = {**info["episode"], "success": info.get("is_success")}
            if len(ends) == episodes:
                break
    ordered = [ends[number] for number in range(episodes)]
    scores = Scores(
        [float(end["r"]) for end in ordered],
        [int(end["l"]) for end in ordered],
        [bool(end["success"]) for end in ordered if end["success"] is not None],
    )
    if EPISODE_CAP in scores.lengths:
        note(f"an episode was cut at {EPISODE_CAP:,} steps; --env-kwargs max_episode_steps:N sets a time limit")
    return scores

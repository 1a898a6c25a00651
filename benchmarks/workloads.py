"""The work that is measured, as plain data. Every contender gets the same hyperparameters from here."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Workload:
    algo: str
    env: str
    steps: int  # of a whole run
    arguments: dict[str, Any] = field(default_factory=dict)  # of the algorithm's constructor
    n_envs: int = 1
    normalize: bool = False
    her: bool = False


LUNAR_LANDER = Workload(
    "ppo",
    "LunarLander-v3",
    1_000_000,
    {"n_steps": 1024, "batch_size": 64, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    n_envs=16,
)
FETCH_REACH = Workload(
    "sac",
    "FetchReach-v4",
    20_000,
    {
        "batch_size": 256,
        "learning_rate": 1e-3,
        "gamma": 0.95,
        "learning_starts": 1000,
        "policy_kwargs": {"net_arch": [64, 64]},
        "replay_buffer_kwargs": {"goal_selection_strategy": "future", "n_sampled_goal": 4},
    },
    normalize=True,
    her=True,
)

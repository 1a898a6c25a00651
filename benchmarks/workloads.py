"""The work that is measured, as plain data. Every contender gets the same hyperparameters from here."""

from dataclasses import dataclass, field, replace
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
    warm_up: int = 150  # steps before the timing starts
    turn: int = 100  # steps that a contender is timed for at a time
    preset: str | None = None  # zoo's own recipe, in place of `arguments`

    def recipe(self) -> dict[str, Any]:
        """In RL Zoo's format, for `zoo train`."""
        policy = "MultiInputPolicy" if self.her else "MlpPolicy"
        recipe = {"policy": policy, "n_timesteps": self.steps, "n_envs": self.n_envs, "normalize": self.normalize}
        return recipe | self.arguments | ({"replay_buffer_class": "HerReplayBuffer"} if self.her else {})


LUNAR_LANDER = Workload(
    "ppo",
    "LunarLander-v3",
    1_000_000,
    {"n_steps": 1024, "batch_size": 64, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01},
    n_envs=16,
    warm_up=16_384,
    turn=16_384,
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
    warm_up=1050,
    turn=500,
)
PENDULUM = Workload("sac", "Pendulum-v1", 20_000, {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [256, 256]}})
_WIDE = {"learning_rate": 1e-3, "gamma": 0.98, "policy_kwargs": {"net_arch": [400, 300]}}
_CART_POLE = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}

WORKLOADS = {
    "lunar": LUNAR_LANDER,
    "fetch": FETCH_REACH,
    "sac": PENDULUM,
    "td3": Workload("td3", "Pendulum-v1", 20_000, _WIDE),
    "ddpg": Workload("ddpg", "Pendulum-v1", 20_000, _WIDE),
    "dqn": Workload("dqn", "CartPole-v1", 50_000, _CART_POLE, warm_up=1280, turn=1024),
    "tqc": replace(PENDULUM, algo="tqc"),
    "dsac": replace(PENDULUM, algo="dsac"),
    "cheetah": Workload("ppo", "HalfCheetah-v4", 16_384_000, n_envs=64, warm_up=16_384, turn=16_384, preset="envpool"),
}

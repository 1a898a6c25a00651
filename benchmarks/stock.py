"""Build a workload as a user of stock SB3 or SBX would. Nothing here imports `zoo`."""

import copy
from types import ModuleType
from typing import Any

import gymnasium
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from benchmarks.workloads import Workload


def make_env(workload: Workload) -> gymnasium.Env:
    if workload.env.startswith("Fetch"):
        import gymnasium_robotics

        gymnasium.register_envs(gymnasium_robotics)
    return gymnasium.make(workload.env)


def make_envs(workload: Workload, n_envs: int, seed: int) -> VecEnv:
    return make_vec_env(lambda: make_env(workload), n_envs, seed)


def make_model(
    workload: Workload, seed: int, library: ModuleType = stable_baselines3, env: VecEnv | None = None
) -> Any:
    env = env or make_envs(workload, workload.n_envs, seed)
    if workload.normalize:
        env = VecNormalize(env, gamma=workload.arguments.get("gamma", 0.99))
    arguments = copy.deepcopy(workload.arguments)
    if workload.her:
        arguments["replay_buffer_class"] = stable_baselines3.HerReplayBuffer
    policy = "MultiInputPolicy" if workload.her else "MlpPolicy"
    return getattr(library, workload.algo.upper())(policy, env, seed=seed, device="cpu", **arguments)

"""What a recipe leaves open, settled from the algorithm and the env."""

import math

from stable_baselines3.common.vec_env import VecEnv

from zoo.agents.build import default_policy
from zoo.algorithms.off_policy import NO_MOTION
from zoo.envs.from_user import episode_limit
from zoo.envs.spaces import is_goal_space
from zoo.envs.spec import EnvSpec
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.algorithms import Algorithm
from zoo.recipes.expressions import full_name
from zoo.recipes.values import Recipe, uses_her

_HER = full_name("HerReplayBuffer")


def _is_goal_env(venv: VecEnv) -> bool:
    return is_goal_space(venv.observation_space) and venv.has_attr("compute_reward")


def recipe_for_any_env(algorithm: Algorithm, venv: VecEnv) -> Recipe:
    """Where SB3's own defaults would learn nothing on this kind of env, or fill the memory."""
    recipe: Recipe = {}
    if algorithm.name in ("td3", "ddpg"):
        recipe |= {"noise_type": "normal", "noise_std": 0.1}
    if algorithm.off_policy and _is_goal_env(venv):
        recipe |= {"replay_buffer_class": _HER, "gamma": 0.95, "learning_rate": 0.001, "learning_starts": 1000}
    if algorithm.off_policy and default_policy(algorithm, venv.observation_space) == "CnnPolicy":
        recipe["buffer_size"] = 50_000
    return recipe


def completed(algorithm: Algorithm, recipe: Recipe, venv: VecEnv, spec: EnvSpec) -> Recipe:
    """`recipe` with its policy, and with HER able to sample by the time it is first asked."""
    recipe = {"policy": default_policy(algorithm, venv.observation_space), **recipe}
    settings = recipe.get("replay_buffer_kwargs") or {}
    if "n_sampled_goal" in settings or "goal_selection_strategy" in settings:
        recipe.setdefault("replay_buffer_class", _HER)
    without = [f"{key}:{neutral}" for key, neutral in NO_MOTION.items() if recipe.get(key, neutral) != neutral]
    without += ["replay_buffer_class:None", "replay_buffer_kwargs:None"] * uses_her(recipe)
    if without and not _is_goal_env(venv):
        raise ZooError(
            f"HER needs goal observations and a compute_reward(), and {spec.id} lacks them. "
            f"Train without it, as in --hyperparams {' '.join(without)}"
        )
    if not uses_her(recipe):
        return recipe
    limits = filter(None, (episode_limit(spec), recipe.get("training_episode_steps")))
    first_episode = min(limits, default=0) * venv.num_envs
    if recipe.get("buffer_size", math.inf) < 2 * first_episode:
        raise ZooError(f"HER needs room for two episodes of each env. Set buffer_size to {2 * first_episode} or more.")
    if recipe.get("learning_starts", 100) < first_episode:
        note(f"learning_starts is raised to {first_episode:,}, since HER can only sample from finished episodes")
        recipe["learning_starts"] = first_episode
    return recipe


def env_count(algorithm: Algorithm, recipe: Recipe) -> int:
    n_envs = recipe.get("n_envs", 1)
    if n_envs > 1 and algorithm.name == "ars":
        note(f"ARS plays its candidates one after another, so it gets 1 env instead of {n_envs}")
        return 1
    if n_envs > 1 and isinstance(recipe.get("train_freq"), tuple) and recipe["train_freq"][1] == "episode":
        raise ZooError(
            "A train_freq in episodes needs n_envs: 1. Give it in steps, such as --hyperparams train_freq:1."
        )
    return n_envs

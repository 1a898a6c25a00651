"""What a checkpoint's attributes say about how it was trained: its algorithm, and its recipe."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from zoo.checkpoint.formats.inert import Instance, Unknown
from zoo.recipes.algorithms import ALGORITHMS
from zoo.recipes.allow_list import is_allowed
from zoo.recipes.values import Name, Recipe, Schedule, is_plain, leaves

_SDE = "use_sde sde_sample_freq"
_ROLLOUTS = "rollout_buffer_class rollout_buffer_kwargs"
_ON_POLICY = "n_steps gamma gae_lambda normalize_advantage"
_PPO = f"{_ON_POLICY} batch_size n_epochs clip_range clip_range_vf ent_coef vf_coef max_grad_norm target_kl"
_OFF_POLICY = (
    "buffer_size learning_starts batch_size gamma train_freq gradient_steps n_steps optimize_memory_usage "
    "replay_buffer_class replay_buffer_kwargs"
)
_SOFT = f"{_OFF_POLICY} ent_coef target_entropy {_SDE} use_sde_at_warmup"
_DQN = (
    f"{_OFF_POLICY} tau target_update_interval exploration_initial_eps exploration_final_eps exploration_fraction "
    "max_grad_norm"
)
_ARGUMENTS = {
    "a2c": f"{_ON_POLICY} ent_coef vf_coef max_grad_norm {_SDE} {_ROLLOUTS}",
    "ars": "n_delta n_top delta_std zero_policy alive_bonus_offset n_eval_episodes",
    "crossq": f"{_SOFT} policy_delay",
    "ddpg": f"{_OFF_POLICY} tau",
    "dqn": _DQN,
    "dsac": f"{_SOFT} tau target_update_interval",
    "ppo": f"{_PPO} {_SDE} {_ROLLOUTS}",
    "ppo_lstm": f"{_PPO} {_SDE}",
    "ppo_mask": f"{_PPO} {_ROLLOUTS}",
    "qrdqn": _DQN,
    "sac": f"{_SOFT} tau target_update_interval",
    "td3": f"{_OFF_POLICY} tau policy_delay target_policy_noise target_noise_clip",
    "tqc": f"{_SOFT} tau target_update_interval top_quantiles_to_drop_per_net",
    "trpo": f"{_ON_POLICY} batch_size target_kl n_critic_updates cg_max_steps cg_damping line_search_max_iter "
    f"line_search_shrinking_factor sub_sampling_factor {_SDE} {_ROLLOUTS}",
    "vpg": f"{_ON_POLICY} ent_coef max_grad_norm {_SDE} {_ROLLOUTS}",
}
NOISES = {
    "stable_baselines3.common.noise.NormalActionNoise": "normal",
    "stable_baselines3.common.noise.OrnsteinUhlenbeckActionNoise": "ornstein-uhlenbeck",
}


def argument_keys(algorithm: str) -> list[str]:
    """The attributes that are arguments of the algorithm's constructor."""
    return ["learning_rate", *_ARGUMENTS[algorithm].split(), *ALGORITHMS[algorithm].options, "policy_kwargs"]


def stored_arguments(algorithm: str, data: dict[str, Any]) -> dict[str, Any]:
    """The constructor's arguments as inert values, without those that SB3 filled in by itself."""
    arguments = {key: _with_scalars(data[key]) for key in argument_keys(algorithm) if key in data}
    if ALGORITHMS[algorithm].off_policy and "policy_kwargs" in arguments:
        arguments["policy_kwargs"].pop("use_sde", None)
    if algorithm == "a2c" and "optimizer_class" not in arguments.get("policy_kwargs", {}):
        arguments["use_rms_prop"] = False
    if (window := data.get("_stats_window_size", 100)) != 100:
        arguments["stats_window_size"] = window
    for kind in ("replay_buffer", "rollout_buffer"):
        buffer, settings = arguments.get(f"{kind}_class"), arguments.get(f"{kind}_kwargs")
        name = buffer.path.rpartition(".")[2] if isinstance(buffer, Name) and is_allowed(buffer.path) else "own"
        if name == "NStepReplayBuffer" and isinstance(settings, dict) and arguments.get("n_steps", 1) > 1:
            settings = {key: value for key, value in settings.items() if key not in ("n_steps", "gamma")}
            name, arguments[f"{kind}_kwargs"] = "ReplayBuffer", settings
        if buffer is None or name not in ("own", "HerReplayBuffer", "NStepReplayBuffer"):
            arguments.pop(f"{kind}_class", None)
    return {key: value for key, value in arguments.items() if value or not key.endswith("_kwargs")}


def _with_scalars(value: Any) -> Any:
    """A copy, with arrays of one number as that number."""
    if isinstance(value, np.ndarray) and value.size == 1:
        return value.item()
    return {key: _with_scalars(item) for key, item in value.items()} if isinstance(value, dict) else value


def hyperparameters(algorithm: str | None, data: dict[str, Any]) -> Recipe:
    """Values that a recipe can't spell, such as an unknown schedule, are left out."""
    if algorithm is None:
        return {key: value for key, value in data.items() if key[:1] != "_" and is_plain(value)}
    recipe: Recipe = {}
    if isinstance(policy := data.get("policy_class"), Name):
        recipe["policy"] = policy_alias(algorithm, policy)
    if "n_envs" in data:
        recipe["n_envs"] = data["n_envs"]
    for key, value in stored_arguments(algorithm, data).items():
        if isinstance(value, dict):
            value = {name: item for name, item in value.items() if _is_serializable(item)}
        if _is_serializable(value):
            recipe[key] = value
    noise = base_noise(data.get("action_noise"))
    if isinstance(noise, Instance) and noise.path in NOISES:
        sigma = np.asarray(noise.state["_sigma"], dtype=float).reshape(-1)
        sigmas = [float(f"{value:.7g}") for value in sigma[:10_000]]
        recipe |= {"noise_type": NOISES[noise.path], "noise_std": sigmas[0] if len(set(sigmas)) == 1 else sigmas}
    return recipe


def base_noise(noise: Any) -> Any:
    """With several envs, SB3 keeps a copy of the user's noise for each."""
    if isinstance(noise, Instance) and noise.path == "stable_baselines3.common.noise.VectorizedActionNoise":
        return noise.state.get("_base_noise", Unknown("it lacks its base noise"))
    return noise


def policy_alias(algorithm: str, policy: Name) -> str | Name:
    """`MlpPolicy` and the like for a stock policy."""
    if not is_allowed(policy.path):
        return policy
    kind = next((kind for kind in ("Cnn", "MultiInput", "Linear") if kind in policy.path), "Mlp")
    return f"{kind}{'Lstm' if ALGORITHMS[algorithm].recurrent else ''}Policy"


def _is_serializable(value: object) -> bool:
    return all(isinstance(leaf, str | int | float | Name | Schedule | None) for leaf in leaves(value))


_IDENTIFYING_KEYS = {
    "n_delta": "ars",
    "cg_max_steps": "trpo",
    "vf_steps": "vpg",
    "max_ent_coef": "dsac",
    "top_quantiles_to_drop_per_net": "tqc",
}


def identify(data: dict[str, Any], names: Iterable[str], weights: Iterable[str]) -> str | None:
    """`names` are those that the policy's and the buffer's classes refer to, so a user's subclass shows its base."""
    weights = list(weights)
    clues = " ".join((*names, *weights))
    networks = {name.partition(".")[0] for name in weights}  # a subclass may add another algorithm's attribute
    if algorithm := next((algorithm for key, algorithm in _IDENTIFYING_KEYS.items() if key in data), None):
        return algorithm
    if "value_net" not in networks and "gae_lambda" not in data:
        if "exploration_fraction" in data and "actor" not in networks:
            return "qrdqn" if "n_quantiles" in data or "qrdqn" in clues or "quantile_net" in clues else "dqn"
        if "target_entropy" in data and "actor_target" not in networks:
            return "crossq" if "policy_delay" in data and "critic_target" not in networks else "sac"
        if "policy_delay" in data:
            return "ddpg" if data["policy_delay"] == 1 and data.get("target_noise_clip") == 0 else "td3"
    if "clip_range" in data:
        if "sb3_contrib.common.recurrent" in clues or "lstm_actor." in clues or "_last_lstm_states" in data:
            return "ppo_lstm"
        return "ppo_mask" if "sb3_contrib.common.maskable" in clues else "ppo"
    return "a2c" if "gae_lambda" in data else None


def foreign_library(data: dict[str, Any], names: Iterable[str], members: Iterable[str]) -> str | None:
    """The library that wrote a zip which looks like SB3's and isn't."""
    packages = {name.partition(".")[0] for name in names}
    if "stable_baselines" in packages or "parameter_list" in members or "_vectorize_action" in data:
        return "the TensorFlow stable-baselines"
    return "SBX (JAX)" if "sbx" in packages else None

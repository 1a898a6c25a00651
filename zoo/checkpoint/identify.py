"""A zip doesn't name its algorithm, but each algorithm leaves attributes that no other has."""

from collections.abc import Iterable
from typing import Any

_TELLTALES = {
    "n_delta": "ars",
    "cg_max_steps": "trpo",
    "vf_steps": "vpg",
    "max_ent_coef": "dsac",
    "top_quantiles_to_drop_per_net": "tqc",
}


def identify(data: dict[str, Any], names: Iterable[str], weights: Iterable[str]) -> str | None:
    """`names` are those that the policy's and the buffer's classes refer to, so a user's subclass shows its base."""
    clues = " ".join((*names, *weights))
    if algorithm := next((algorithm for key, algorithm in _TELLTALES.items() if key in data), None):
        return algorithm
    if "exploration_fraction" in data:
        return "qrdqn" if "n_quantiles" in data or "qrdqn" in clues or "quantile_net" in clues else "dqn"
    if "target_entropy" in data:
        return "crossq" if "policy_delay" in data else "sac"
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

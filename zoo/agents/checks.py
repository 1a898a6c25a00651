"""Finding, before any training, what SB3 would silently learn wrong with a model that is already built."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from zoo.envs.build.checks import check_frame_stack, check_spaces
from zoo.envs.families.atari import avoid_double_frame_skip
from zoo.envs.record.describe import describe_env
from zoo.envs.spaces import parts_of
from zoo.envs.vec.normalize import normalizes_integers
from zoo.notes import note


def check_model(model: BaseAlgorithm) -> None:
    """Refuse a live model that SB3 has built but would train wrongly. Its env is not stepped."""
    check_spaces(model.observation_space, model.action_space, off_policy=isinstance(model, OffPolicyAlgorithm))
    if model.env is not None:
        check_frame_stack(model.env)
    normalize = model.get_vec_normalize_env()
    if isinstance(model, OffPolicyAlgorithm) and normalize and normalizes_integers(normalize):
        note(
            "SB3 garbles the last observation of each episode that it stores, since VecNormalize gets integers. To "
            "avoid that, wrap each env in gymnasium.wrappers.DtypeObservation with dtype float32"
        )
    if model.env is not None and "ale_py" in sys.modules:
        avoid_double_frame_skip(replace(describe_env(model.env), target=model.env))


def store_normalized_as_floats(model: BaseAlgorithm) -> None:
    """SB3 keeps a rollout in the space's own type, so it would learn from normalised integers cut back to integers."""
    normalize = model.get_vec_normalize_env()
    if not isinstance(model, OnPolicyAlgorithm) or normalize is None or not normalize.norm_obs:
        return
    buffer = model.rollout_buffer
    parts: dict[Any, spaces.Space] = parts_of(buffer.observation_space)
    floats = {
        key: spaces.Box(-np.inf, np.inf, parts[key].shape)
        for key in normalize.norm_obs_keys or parts
        if isinstance(parts.get(key), spaces.Box) and not np.issubdtype(parts[key].dtype, np.floating)
    }
    if floats:
        note("rollouts are stored as floats, since SB3 would cut the normalised observations back to whole numbers")
        buffer.observation_space = floats[None] if None in floats else spaces.Dict(list((parts | floats).items()))
        buffer.reset()

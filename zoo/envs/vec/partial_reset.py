"""Resetting only those envs of a Gymnasium vector env whose episodes have ended."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from gymnasium import vector
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import VectorEnv
from gymnasium.wrappers import vector as wrappers

from zoo.envs.layers import vector_layers
from zoo.patching import patched

Reset = tuple[Any, dict[str, Any]]


def reset_some(env: VectorEnv, ended: np.ndarray) -> Reset:
    """Observations and infos, of which those of the `ended` envs are their next episodes' first."""
    with ExitStack() as stack:
        for layer in vector_layers(env):
            if mended := _MENDED.get(type(layer).reset):
                stack.enter_context(patched(layer, reset=partial(mended, layer, ended)))
        return env.reset(options={"reset_mask": ended.copy()})


def expects_reset_step(env: VectorEnv) -> VectorEnv | None:
    """The layer of a next-step env that may depend on the step that resets, if there is one."""
    if env.num_envs == 1:  # its own reset is a partial one
        return None
    known = {*_MENDED, *(method for kind in _KNOWN for method in (kind.reset, kind.step))}
    return next((layer for layer in vector_layers(env) if not {type(layer).reset, type(layer).step} <= known), None)


def _cart_poles(env: CartPoleVectorEnv, ended: np.ndarray, **_: Any) -> Reset:
    """What its next step would do."""
    assert env.state is not None
    env.state[:, ended] = env.np_random.uniform(env.low, env.high, (4, ended.sum()))
    env.steps[ended], env.prev_done[ended] = 0, False
    return env.state.T.astype(np.float32), {}


def _episode_statistics(layer: wrappers.RecordEpisodeStatistics, ended: np.ndarray, **arguments: Any) -> Reset:
    """It looks for the mask after the env has taken it out of the options, and would start every tally again."""
    result = layer.env.reset(**arguments)
    with patched(layer.env, reset=lambda **_: result):
        return type(layer).reset(layer, options={"reset_mask": ended})


def _normalized_rewards(layer: wrappers.NormalizeReward, ended: np.ndarray, **arguments: Any) -> Reset:
    """It would forget every env's return."""
    layer._prev_dones[ended] = 0
    return layer.env.reset(**arguments)


def _normalized_observations(layer: wrappers.NormalizeObservation, ended: np.ndarray, **arguments: Any) -> Reset:
    """It would refuse, since it can't leave out the observations that it has counted already."""
    observations, infos = layer.env.reset(**arguments)
    normalized = np.zeros(observations.shape, np.float32)
    normalized[ended] = layer.observations(observations[ended])
    return normalized, infos


_MENDED: dict[object, Callable[..., Reset]] = {
    CartPoleVectorEnv.reset: _cart_poles,
    wrappers.RecordEpisodeStatistics.reset: _episode_statistics,
    wrappers.NormalizeReward.reset: _normalized_rewards,
    wrappers.NormalizeObservation.reset: _normalized_observations,
}
_KNOWN = (
    vector.SyncVectorEnv,
    vector.AsyncVectorEnv,
    CartPoleVectorEnv,
    vector.VectorWrapper,
    vector.VectorObservationWrapper,
    vector.VectorActionWrapper,
    vector.VectorRewardWrapper,
    wrappers.VectorizeTransformObservation,
    wrappers.RecordEpisodeStatistics,
    wrappers.NormalizeReward,
)

"""Between a checkpoint's statistics and Gymnasium's NormalizeObservation, in whichever process its env runs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import vector, wrappers
from gymnasium.wrappers.utils import RunningMeanStd
from stable_baselines3.common import vec_env as vec
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from zoo.checkpoint.formats.statistics import Moments
from zoo.checkpoint.formats.wrapper_statistics import WrapperStatistics
from zoo.envs.layers import base_of, env_layers, on_each_env, on_each_vector_env, vec_layers, vector_layers
from zoo.envs.vec.gym_vector import GymVecEnv
from zoo.errors import ZooError

_NORMALIZERS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
_KEEP_OBSERVATIONS = (
    *(gym.ActionWrapper, gym.RewardWrapper, vector.VectorActionWrapper, vector.VectorRewardWrapper),
    *(wrappers.NormalizeReward, wrappers.RecordEpisodeStatistics, wrappers.RecordVideo, wrappers.TimeLimit),
    *(wrappers.HumanRendering, wrappers.RenderCollection, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
    *(wrappers.vector.NormalizeReward, wrappers.vector.RecordEpisodeStatistics),
    *(Monitor, vec.VecMonitor, vec.VecCheckNan, vec.VecVideoRecorder),
)
_LENT = "zoo_own_statistics"  # where a user's wrapper keeps its own while it has an agent's


def wrapper_statistics_of(venv: VecEnv | None) -> tuple[WrapperStatistics, ...]:
    """A copy of the statistics of each NormalizeObservation in `venv`, from the inside out."""
    if venv is None:
        return ()
    by_env = _on_single_envs(venv, _read)
    found = [_pooled(group) for group in zip(*filter(None, by_env), strict=False)]
    outer = _vector_wrappers(venv)
    found = [replace(each, is_last=each.is_last and all(map(_keeps_observations, outer))) for each in found]
    found += _read(outer)
    above = vec_layers(venv)[:-1]
    is_passed_on = all(map(_keeps_observations, above)) and sum(isinstance(e, vec.VecFrameStack) for e in above) < 2
    return tuple(replace(each, is_last=each.is_last and is_passed_on and len(found) == 1) for each in found)


def load_wrapper_statistics(venv: VecEnv, stored: Sequence[WrapperStatistics], *, training: bool) -> None:
    """Give every env's wrappers a copy of `stored`. Outside training they stay frozen."""
    outer = _vector_wrappers(venv)
    inner = max(len(stored) - len(_normalizers(outer)), 0)
    counts = _on_single_envs(venv, partial(_load, stored[:inner], training)) or [0]
    if _load(stored[inner:], training, outer) + inner != len(stored) or set(counts) != {inner}:
        raise ZooError(
            f"The agent was trained under {len(stored)} NormalizeObservation, and this env has another number. Pass an "
            "env with the wrappers that it was trained with, or a function that makes one."
        )


def lend_wrapper_statistics(venv: VecEnv, stored: Sequence[WrapperStatistics], undo: ExitStack) -> None:
    """Freeze an env that is to be played, at `stored` or else at what it has learnt itself, until `undo` closes."""
    learnt = stored or [each for each in wrapper_statistics_of(venv) if each.moments.count > 2]  # more than a trial
    if learnt:
        _on_all(venv, _set_aside)
        undo.callback(_on_all, venv, _put_back)
        load_wrapper_statistics(venv, learnt, training=False)


def with_normalizer(env: gym.Env, stored: Sequence[WrapperStatistics]) -> gym.Env:
    """Add the wrapper if the agent needs it last. No recipe names one that was inside a function's env."""
    if stored and stored[0].is_last and not _normalizers(env_layers(env)):
        return wrappers.NormalizeObservation(env)
    return env


def as_identity(stored: WrapperStatistics) -> WrapperStatistics:
    """Statistics with which the wrapper changes nothing."""
    mean = np.zeros_like(stored.moments.mean)
    return replace(stored, moments=Moments(mean, mean + 1, 1.0), epsilon=0.0)


class RunningState:
    """Gives a NormalizeObservation or a NormalizeReward the `state_dict()` with which a resume rebuilds its episode."""

    def __init__(self, wrapper: wrappers.NormalizeObservation | wrappers.NormalizeReward) -> None:
        self._wrapper = wrapper

    def _places(self) -> list[tuple[object, str]]:
        wrapper = self._wrapper
        if isinstance(wrapper, wrappers.NormalizeObservation):
            return [(wrapper.obs_rms, name) for name in ("mean", "var", "count")]
        return [(wrapper, "discounted_reward"), *((wrapper.return_rms, name) for name in ("mean", "var", "count"))]

    def state_dict(self) -> dict[str, Any]:
        return {name: vars(owner)[name] for owner, name in self._places()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for owner, name in self._places():
            setattr(owner, name, state[name])


def running_states(layers: Sequence[gym.Env]) -> list[RunningState]:
    kinds = wrappers.NormalizeObservation, wrappers.NormalizeReward
    return [RunningState(layer) for layer in layers if isinstance(layer, kinds)]


def _on_single_envs(venv: VecEnv, function: Callable[[list[Any]], Any]) -> list[Any]:
    """`function` of the layers of each Gymnasium env. Workers are only sent it if they have statistics."""
    base = base_of(venv)
    if isinstance(base, vec.SubprocVecEnv) and (base.closed or base.waiting or not base.has_attr("obs_rms")):
        return []
    if not isinstance(base, GymVecEnv):
        return on_each_env(base, _with_layers, function)
    env = base.vector_env.unwrapped
    if (isinstance(env, vector.AsyncVectorEnv) and env.closed) or not base.has_attr("obs_rms"):
        return []
    return on_each_vector_env(env, _with_layers, function)


def _with_layers(env: gym.Env, function: Callable[[list[Any]], Any]) -> Any:
    return function(env_layers(env))


def _vector_wrappers(venv: VecEnv) -> list[Any]:
    base = base_of(venv)
    return vector_layers(base.vector_env)[1:] if isinstance(base, GymVecEnv) else []


def _on_all(venv: VecEnv, function: Callable[[list[Any]], None]) -> None:
    _on_single_envs(venv, function)
    function(_vector_wrappers(venv))


def _normalizers(layers: list[Any]) -> list[Any]:
    return [layer for layer in layers if isinstance(layer, _NORMALIZERS)]


def _keeps_observations(layer: Any) -> bool:
    if isinstance(layer, vec.VecNormalize):
        return not layer.norm_obs
    if type(layer) is vec.VecFrameStack:  # each frame is normalised by itself
        return isinstance(layer.observation_space, gym.spaces.Box) and not layer.stacked_obs.channels_first
    if type(layer).step is gym.Wrapper.step and type(layer).reset is gym.Wrapper.reset:  # such as an ActionMasker
        return True
    return isinstance(layer, _KEEP_OBSERVATIONS) or getattr(type(layer), "added_by_zoo", False)


def _read(layers: list[Any]) -> list[WrapperStatistics]:
    found = []
    for layer in _normalizers(layers):
        running, is_last = layer.obs_rms, all(map(_keeps_observations, layers[layers.index(layer) + 1 :]))
        moments = Moments(np.array(running.mean), np.array(running.var), float(running.count))
        found.append(WrapperStatistics(moments, float(layer.epsilon), bool(layer.update_running_mean), is_last))
    return found


def _pooled(group: Sequence[WrapperStatistics]) -> WrapperStatistics:
    """The moments of all that the envs have seen. Each env's wrapper keeps its own."""
    first, counts = group[0], [each.moments.count for each in group]
    means = np.array([each.moments.mean for each in group], np.float64)
    if (means == first.moments.mean).all():
        return first
    mean = np.average(means, 0, counts)
    var = np.average(np.array([each.moments.var for each in group]) + (means - mean) ** 2, 0, counts)
    dtype = first.moments.mean.dtype
    return replace(first, moments=Moments(np.array(mean, dtype), np.array(var, dtype), float(np.mean(counts))))


def _load(stored: Sequence[WrapperStatistics], training: bool, layers: list[Any]) -> int:
    """Return how many wrappers there are. Values that fine-tuning adds at an observation's end start afresh."""
    for layer, each in zip(_normalizers(layers), stored, strict=False):
        moments = each.moments
        running = RunningMeanStd(moments.count, layer.obs_rms.mean.shape, moments.mean.dtype)
        if running.mean.ndim == moments.mean.ndim:
            shared = tuple(slice(min(sizes)) for sizes in zip(running.mean.shape, moments.mean.shape, strict=True))
            running.mean[shared], running.var[shared] = moments.mean[shared], moments.var[shared]
        layer.obs_rms, layer.epsilon, layer.update_running_mean = running, each.epsilon, training and each.is_updated
    return len(_normalizers(layers))


def _set_aside(layers: list[Any]) -> None:
    for layer in _normalizers(layers):
        vars(layer).setdefault(_LENT, (layer.obs_rms, layer.epsilon, layer.update_running_mean))


def _put_back(layers: list[Any]) -> None:
    for layer in _normalizers(layers):
        if own := vars(layer).pop(_LENT, None):
            layer.obs_rms, layer.epsilon, layer.update_running_mean = own

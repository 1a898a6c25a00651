"""Keeping true raw transitions in the replay buffer of a model under VecNormalize.

SB3 stores observations as they enter VecNormalize, and normalises each minibatch anew. That fails where frames are
stacked or images transposed afterwards, and it cuts an episode's last observation where the raw ones are integers.
"""

from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from zoo.envs.layers import vec_layers
from zoo.envs.spaces import parts_of
from zoo.envs.vec.normalize import normalizes_integers, running_by_key
from zoo.patching import is_patch, late_bound

Parts = dict[Any, np.ndarray]  # under None, where an observation is not a Dict


def raw_replay_patches(model: BaseAlgorithm, *, keep_results: bool = False) -> dict[str, Any]:
    """What the model needs in place of its own, if anything. With `keep_results`, only where SB3 would crash."""
    normalize = model.get_vec_normalize_env()
    if not isinstance(model, OffPolicyAlgorithm) or normalize is None or is_patch(model, "_store_transition"):
        return {}
    assert model.env is not None
    layers = vec_layers(model.env)
    above = layers[: layers.index(normalize)]
    is_reshaped = any(isinstance(layer, VecFrameStack | VecTransposeImage) for layer in above)
    would_crash = is_reshaped and _shapes(model.env) != _shapes(normalize)
    if not would_crash and (keep_results or not normalizes_integers(normalize)):
        return {}
    replay = _RawReplay(model, normalize, next((layer for layer in above if isinstance(layer, VecFrameStack)), None))
    return {"_vec_normalize_env": replay, "get_vec_normalize_env": lambda: normalize, "_store_transition": replay.store}


class _RawReplay:
    """Stands in for VecNormalize where the model stores and samples. Its raw observations have the model's shape."""

    def __init__(self, model: OffPolicyAlgorithm, normalize: VecNormalize, stack: VecFrameStack | None) -> None:
        self._model, self._normalize = model, normalize
        self._store = late_bound(model, "_store_transition", vars(model))
        self._frames = stack.stacked_obs.n_stack if stack else 1
        self._axes = dict.fromkeys(running_by_key(normalize), -1)  # along which each normalised part is stacked
        whole: Any = stack and stack.stacked_obs
        for key in self._axes if whole else ():
            part = whole if key is None else whole.sub_stacked_observations[key]
            self._axes[key] = -len(part.stacked_shape) if part.channels_first else -1
        self._after_step: Any = None
        self.get_original_reward, self.normalize_reward = normalize.get_original_reward, normalize.normalize_reward

    def get_original_obs(self) -> Any:
        return self._normalize.get_original_obs() if self._after_step is None else self._after_step

    def unnormalize_obs(self, observation: Any) -> Any:
        """SB3 asks this of an episode's last observation, which `store` has made raw already."""
        return observation

    def normalize_obs(self, observations: Any) -> Any:
        """Frame by frame. The zeros from before an episode's start stay zeros, as they were for the agent."""
        parts = _parts(observations)
        for key, running in running_by_key(self._normalize).items():
            *earlier, newest = np.split(parts[key], self._frames, self._axes[key])
            axes = tuple(range(-running.mean.ndim, 0))
            frames = [self._normalize._normalize_obs(raw, running) * raw.any(axes, keepdims=True) for raw in earlier]
            frames.append(self._normalize._normalize_obs(newest, running))
            parts[key] = np.concatenate(frames, self._axes[key]).astype(np.float32)
        return _whole(parts)

    def store(self, buffer: Any, actions: np.ndarray, seen: Any, rewards: Any, dones: np.ndarray, infos: Any) -> None:
        """The parts that are not normalised are stored as the model saw them."""
        model, newest = self._model, _parts(self._normalize.get_original_obs())
        before, after = _parts(model._last_obs), _parts(seen)
        for key in self._axes:
            raw = _parts(model._last_original_obs)[key]  # after a reset, one frame
            is_whole = raw.shape == before[key].shape
            before[key] = raw if is_whole else self._pushed(key, np.zeros_like(before[key], raw.dtype), raw)
            kept = before[key].copy()
            kept[dones] = 0
            after[key] = self._pushed(key, kept, newest[key])
        infos = list(infos)
        for index in np.flatnonzero(dones).tolist():
            if (final := infos[index].get("terminal_observation")) is not None:
                earlier = {key: before[key][index] for key in self._axes}
                infos[index] = infos[index] | {"terminal_observation": self._raw_final(_parts(final), earlier)}
        model._last_original_obs, self._after_step = _whole(before), _whole(after)
        try:
            self._store(buffer, actions, seen, rewards, dones, infos)
        finally:
            self._after_step = None

    def _raw_final(self, final: Parts, earlier: Parts) -> Any:
        for key, running in running_by_key(self._normalize).items():
            frame = self._normalize._unnormalize_obs(np.split(final[key], self._frames, self._axes[key])[-1], running)
            final[key] = self._pushed(key, earlier[key], frame if earlier[key].dtype.kind == "f" else np.rint(frame))
        return _whole(final)

    def _pushed(self, key: Any, stack: np.ndarray, frame: np.ndarray) -> np.ndarray:
        kept = np.split(stack, self._frames, self._axes[key])[1:]
        return np.concatenate([*kept, frame.astype(stack.dtype)], self._axes[key])


def _shapes(venv: VecEnv) -> dict[str | None, object]:
    return {key: part.shape for key, part in parts_of(venv.observation_space).items()}


def _parts(observation: Any) -> Parts:
    return dict(observation) if isinstance(observation, dict) else {None: observation}


def _whole(parts: Parts) -> Any:
    return parts.get(None, parts)

"""`zoo.load`: an agent that is ready to predict."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from zoo.agents.loadable import inert_arguments
from zoo.checkpoint.formats.statistics import Moments, Statistics
from zoo.errors import ZooError
from zoo.notes import note, recording
from zoo.recipes.trust import Trust
from zoo.sources.resolve import resolve

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm


@dataclass(frozen=True)
class Agent:
    model: "BaseAlgorithm"
    _statistics: Statistics | None = None

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        **kwargs: Any,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """SB3's `predict`, for one raw observation or a batch: the saved normalisation is applied here.

        The caller still applies the recipe's `env_wrapper`, `vec_env_wrapper` and `frame_stack`.
        """
        if statistics := self._statistics:
            observation = dict(observation) if isinstance(observation, dict) else observation
            for key, moments in statistics.by_key.items():
                if key is None:
                    observation = _normalized(observation, moments, statistics)
                elif key in observation:
                    observation[key] = _normalized(observation[key], moments, statistics)
        return self.model.predict(observation, state, episode_start, deterministic, **kwargs)


def load(
    source: str | os.PathLike[str], *, trust: Collection[str] = (), device: str = "auto", load_best: bool = False
) -> Agent:
    """Load an agent from any SOURCE, running nothing that is stored in it. `.model` is the SB3 object."""
    with recording():
        checkpoint = resolve(source, load_best=load_best).read(Trust.of(trust))
        inert_arguments(checkpoint, {}, need_schedules=False)
        from zoo.agents.load import load_model  # torch takes seconds to import, so refusals come first

        model = load_model(checkpoint, device=device)
        if checkpoint.lacks_statistics:
            note("it was trained with VecNormalize, but its vecnormalize.pkl is missing: expect poor actions")
    return Agent(model, checkpoint.statistics)


def _normalized(observation: Any, moments: Moments, statistics: Statistics) -> np.ndarray:
    """In training, frames were normalised one by one, then stacked along the last axis behind a padding of zeros."""
    values, shape = np.asarray(observation), moments.mean.shape
    count = values.shape[-1] // shape[-1] if values.ndim and shape and shape[-1] else 1
    frames = np.split(values, count, axis=-1) if count > 1 and values.shape[-1] % count == 0 else [values]
    if frames[0].shape[max(0, values.ndim - len(shape)) :] != shape:
        raise ZooError(f"This agent takes observations of shape {shape}, not {values.shape}.")
    deviation, limit = np.sqrt(moments.var + statistics.epsilon), statistics.clip_obs
    scaled = (np.clip((frame - moments.mean) / deviation, -limit, limit) for frame in frames)
    *earlier, newest = (frame.astype(np.float32) for frame in scaled)
    axes = tuple(range(-len(shape), 0))
    padded = [done * raw.any(axis=axes, keepdims=True) for done, raw in zip(earlier, frames, strict=False)]
    return np.concatenate([*padded, newest], axis=-1) if padded else newest

"""`zoo.load`: an agent that is ready to predict."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from zoo.agents.loadable import inert_arguments
from zoo.checkpoint.statistics import Moments, Statistics
from zoo.errors import ZooError
from zoo.notes import note, recording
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
    trust = (trust,) if isinstance(trust, str) else trust
    with recording():
        checkpoint = resolve(source, load_best=load_best).read()
        inert_arguments(checkpoint, {}, trust, need_schedules=False)
        from zoo.agents.load import load_model  # torch takes seconds to import, so refusals come first

        model = load_model(checkpoint, device=device, trust=trust)
        if checkpoint.lacks_statistics:
            note("it was trained with VecNormalize, but its vecnormalize.pkl is missing: expect poor actions")
    return Agent(model, checkpoint.statistics)


def _normalized(observation: Any, moments: Moments, statistics: Statistics) -> np.ndarray:
    values, mean, deviation = np.asarray(observation), moments.mean, np.sqrt(moments.var + statistics.epsilon)
    if mean.ndim and values.ndim and values.shape[-1] % max(mean.shape[-1], 1) == 0:
        # Frames are stacked along the last axis, and were normalised one by one before that.
        frames = values.shape[-1] // max(mean.shape[-1], 1)
        mean, deviation = np.tile(mean, frames), np.tile(deviation, frames)
    if values.shape[max(0, values.ndim - mean.ndim) :] != mean.shape:
        raise ZooError(f"This agent takes observations of shape {moments.mean.shape}, not {values.shape}.")
    return np.clip((values - mean) / deviation, -statistics.clip_obs, statistics.clip_obs).astype(np.float32)

"""The observation inputs of an exported graph: their names, shapes and types as the env gives them."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from zoo.checkpoint.formats.statistics import Moments, Statistics
from zoo.errors import ZooError

_TAKEN = ("action", "action_masks", "episode_start", "state_h", "state_c", "next_state_h", "next_state_c")


@dataclass(frozen=True)
class Input:
    name: str
    key: str | None  # in a Dict observation
    space: spaces.Space  # as the policy sees it
    moments: Moments | None  # of one frame
    channels_last: bool  # an image that the policy takes with its channels first

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.space.shape or ()
        return (*shape[1:], shape[0]) if self.channels_last else shape

    @property
    def dtype(self) -> np.dtype:
        own = np.dtype(self.space.dtype)
        if self.moments or own.kind == "f":
            return np.dtype(np.float32)
        return np.dtype(np.int64) if isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete) else own

    @property
    def frames(self) -> int:
        """How many frames, each normalised by itself, are stacked along the last axis."""
        return self.shape[-1] // self.moments.mean.shape[-1] if self.moments and self.moments.mean.ndim else 1

    def sample(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Made-up observations, from near the usual ones to far enough out to be clipped."""
        shape = (count, *self.shape)
        space = self.space
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return generator.integers(0, space.n if isinstance(space, spaces.Discrete) else space.nvec, shape)
        if not isinstance(space, spaces.Box):
            return generator.integers(0, 2, shape).astype(self.dtype)
        noise = (generator.standard_normal(shape).T * generator.choice([0.3, 1, 1, 5], count)).T
        if self.moments:
            mean, deviation = (np.tile(x, self.frames) for x in (self.moments.mean, np.sqrt(self.moments.var)))
            return (mean + noise * deviation).astype(self.dtype)
        if is_image_space(space):
            return generator.integers(0, 256, shape).astype(self.dtype)
        return np.clip(noise, space.low, space.high).astype(self.dtype)


def has_images(space: spaces.Space) -> bool:
    """Whether SB3 may have moved the channels of an image in `space` to the front."""
    return any(map(_may_be_transposed, _parts(space).values()))


def observation_inputs(
    space: spaces.Space, statistics: Statistics | None, env_space: spaces.Space | None
) -> list[Input]:
    """Without `env_space`, images are taken to have their channels last, as Gymnasium's have."""
    moments, from_env = statistics.by_key if statistics else {}, _parts(env_space) if env_space is not None else {}
    inputs = []
    for key, part in _parts(space).items():
        as_is = key in from_env and from_env[key].shape == part.shape
        name = "observation" if key is None else key if key and key not in _TAKEN else f"observation_{key}"
        found = Input(name, key, part, moments.get(key), _may_be_transposed(part) and not as_is)
        if found.moments and np.tile(found.moments.mean, found.frames).shape != (found.shape or (1,)):
            raise ZooError(
                f"The normalisation statistics are for shape {found.moments.mean.shape}, and the agent's {name} has "
                f"{found.shape}. Check that the vecnormalize.pkl is this agent's."
            )
        inputs.append(found)
    return inputs


def _parts(space: spaces.Space) -> dict[str | None, spaces.Space]:
    return dict(space.spaces.items()) if isinstance(space, spaces.Dict) else {None: space}


def _may_be_transposed(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and is_image_space(space) and is_image_space_channels_first(space)

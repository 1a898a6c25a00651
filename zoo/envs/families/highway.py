"""highway-env's driving tasks."""

import os

import gymnasium as gym

from zoo.envs.families.family import Family
from zoo.errors import RenderError, ZooError


def _refuse_black_observations(env: gym.Env) -> gym.Env:
    """highway-env draws pixel observations with a viewer, which it turns off under SDL's dummy driver."""
    kind = getattr(env.unwrapped, "observation_type", None)
    parts = [kind, *getattr(kind, "observation_types", ())]
    if not all(getattr(getattr(part, "viewer", None), "enabled", True) for part in parts):
        raise ZooError(
            "Under SDL_VIDEODRIVER=dummy, highway-env's pixel observations are black, so the agent would be blind. "
            "Unset that variable: no display is needed."
        )
    return env


def _refuse_dummy_driver() -> None:
    if os.environ.get("SDL_VIDEODRIVER") == "dummy":
        raise RenderError(
            "Under SDL_VIDEODRIVER=dummy, highway-env's frames and pixel observations are black. Unset it."
        )


FAMILY = Family(
    r"\bhighway_env\.", wrap=_refuse_black_observations, before_drawing=_refuse_dummy_driver, settings="config"
)

"""MiniGrid's grid worlds."""

import gymnasium as gym
from gymnasium import spaces

from zoo.envs.families.family import Family
from zoo.recipes.values import Name


def _flatten_wrapper(env: gym.Env) -> tuple[Name, str] | None:
    space = env.observation_space
    is_babyai = "babyai" in type(env.unwrapped).__module__  # whose missions are too long for that wrapper
    if isinstance(space, spaces.Dict) and {"image", "mission"} <= space.keys() and not is_babyai:
        return Name("minigrid.wrappers.FlatObsWrapper"), "SB3 can't read its mission text"
    return None


FAMILY = Family(r"\bminigrid\.", flatten_wrapper=_flatten_wrapper)

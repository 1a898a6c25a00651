"""All families, and how to find those of an env."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym

from zoo.envs.families import fetch, highway, minigrid, mujoco, panda, robotics
from zoo.envs.families.family import Family

FAMILIES = (fetch.FAMILY, highway.FAMILY, minigrid.FAMILY, mujoco.FAMILY, panda.FAMILY, robotics.FAMILY)


def families_of(env: gym.Env) -> list[Family]:
    """An env may be of several, as Fetch is also MuJoCo's."""
    modules = " ".join(base.__module__ for base in type(env.unwrapped).__mro__)
    return [family for family in FAMILIES if re.search(family.modules, modules)]


def shortcuts(env: gym.Env) -> dict[str, Callable[..., Any]]:
    """Quicker stand-ins for methods of the env's simulator."""
    return {name: method for family in families_of(env) for name, method in family.shortcuts(env.unwrapped).items()}


@contextmanager
def video_view(env: gym.Env) -> Iterator[None]:
    """Hold it only around `render`, so that pixel observations stay as they were."""
    with ExitStack() as undo:
        for family in families_of(env):
            family.around_render(env.unwrapped, undo)
        yield

"""Which envs can be stepped in another process with the same results.

Only an env's *core* would move: its simulator, with the wrappers that `gym.make` adds. Other wrappers may share
state, files and random numbers with the rest of the program, so they stay.
"""

import gc
import inspect
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.registration import EnvSpec

from zoo.envs.forked import can_fork
from zoo.envs.head_start import HeadStart
from zoo.envs.layers import env_layers

WORTH_SPLITTING = 200e-6  # seconds for a step of all the simulators

# These keep all their state and randomness in the env object, and hold no thread, socket or device until they render.
# Each has the rough seconds of a step, and whether replaying an episode brings back its state to the last bit.
_SIMULATORS = {
    "gymnasium.envs.classic_control.acrobot": (40e-6, True),
    "gymnasium.envs.classic_control.cartpole": (3e-6, True),
    "gymnasium.envs.classic_control.": (12e-6, True),
    "gymnasium.envs.box2d.lunar_lander": (60e-6, True),
    "gymnasium.envs.box2d.": (200e-6, False),
    "gymnasium.envs.mujoco.": (50e-6, True),
    "gymnasium_robotics.envs.fetch.": (500e-6, True),
    "gymnasium_robotics.": (200e-6, False),
    "panda_gym.": (500e-6, False),
}
_CORE_WRAPPERS = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, HeadStart)
PURE_ACTION_WRAPPERS = (wrappers.ClipAction, wrappers.RescaleAction)
_SHARED = (type, ModuleType, FunctionType, gym.Space, EnvSpec)  # what an env refers to without owning it


def cut(env: gym.Env) -> tuple[list[Any], list[Any]]:
    """The layers outside the core, and those of the core, each outermost first."""
    outer = env_layers(env)[::-1]
    core = [outer.pop()]
    while outer and type(outer[-1]) in _CORE_WRAPPERS and "step" not in vars(outer[-1]):
        core.insert(0, outer.pop())
    return outer, core


def can_split(envs: Sequence[gym.Env], private: bool) -> bool:
    """Whether moving half of the cores pays and is safe. `private` says that no code of a user's can reach them."""
    total = 0.0
    for env in envs:
        module = type(env.unwrapped).__module__
        seconds, replays = next((facts for name, facts in _SIMULATORS.items() if module.startswith(name)), (0, False))
        if not seconds or env.render_mode is not None or not (private or (replays and _is_stock(env))):
            return False
        total += seconds
    return can_fork() and len(envs) > 1 and total >= WORTH_SPLITTING


def _is_stock(env: gym.Env) -> bool:
    """Whether its episodes end, its actions can be foreseen, and its simulator has no methods of a user's."""
    layers, simulator = env_layers(env), env.unwrapped
    methods = filter(inspect.isroutine, [*vars(simulator).values(), type(simulator).step, type(simulator).reset])
    return (
        any(type(layer) is wrappers.TimeLimit for layer in layers)
        and all(type(layer) in PURE_ACTION_WRAPPERS for layer in layers if isinstance(layer, gym.ActionWrapper))
        and all(str(method.__module__).startswith(("gymnasium", "zoo.")) for method in methods)
    )


def parts_are_held(envs: Sequence[gym.Env]) -> bool:
    """Whether anything else holds a part of their simulators, such as MuJoCo's model or the random generator."""
    inside: dict[int, Any] = {}
    found = [each for env in envs for each in (env.unwrapped, vars(env.unwrapped))]
    while found := [each for each in found if id(each) not in inside and not isinstance(each, _SHARED)]:
        inside.update((id(each), each) for each in found)
        found = gc.get_referents(*found)
    parts = tuple(
        part
        for env in envs
        for part in vars(env.unwrapped).values()
        if id(part) in inside and type(part).__module__ not in ("builtins", "numpy")
    )
    gc.unfreeze()  # frozen objects would not be searched
    if set(map(id, gc.get_referrers(*parts))) - {*inside, id(inside), id(parts)}:
        return True
    kept = (value for env in envs for layer in cut(env)[0] for value in vars(layer).values())
    return any(isinstance(value, np.ndarray) and _views_foreign_memory(value) for value in kept)


def _views_foreign_memory(array: np.ndarray) -> bool:
    """As MuJoCo's `qpos` and `body_mass` do."""
    if isinstance(array.base, np.ndarray):
        return _views_foreign_memory(array.base)
    return not isinstance(array.base, bytes | bytearray | None)

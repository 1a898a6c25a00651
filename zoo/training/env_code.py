"""Digests of the user's own code that makes up a run's env. Runs that differ in one are not seeds of each other."""

import hashlib
import inspect
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from zoo.envs.ids import env_creator
from zoo.envs.layers import env_layers, on_each_env
from zoo.recipes.values import Name, leaves
from zoo.state.code import is_users_module, module_name
from zoo.training.run import Run


def env_code(run: Run) -> dict[str, str]:
    """By name. A module counts whole, but of the script only what the env uses, since its seed may be written in it."""
    named = [leaf.target for leaf in leaves(run.spec.recipe.get("env_wrapper")) if isinstance(leaf, Name)]
    waiting: list[Any] = [run.spec.target, *named, *(sys.modules.get(name) for name in run.spec.packages)]
    waiting += [env_creator(run.spec.id)] if run.spec.id in gym.registry else []
    digests = _digests(waiting)
    for each in on_each_env(run.venv, _of_layers)[:1]:
        digests |= each
    return dict(sorted(digests.items()))


def _of_layers(env: gym.Env) -> dict[str, str]:
    layers = env_layers(env)
    functions = [value for layer in layers for value in vars(layer).values() if inspect.isfunction(value)]
    digests = _digests([*map(type, layers), *functions])
    for function in (each for each in functions if is_users_module(module_name(str(each.__module__)))):
        held = {name: each.default for name, each in inspect.signature(function).parameters.items()}
        with suppress(ValueError):  # a variable that has no value yet
            held |= inspect.getclosurevars(function).nonlocals
        if numbers := [value for name, value in held.items() if _is_setting(name, value)]:
            digests[f"{function.__qualname__}()"] = hashlib.sha256(repr(numbers).encode()).hexdigest()
    return digests


def _digests(waiting: list[Any]) -> dict[str, str]:
    digests: dict[str, str] = {}
    seen = set()
    while waiting:
        thing = waiting.pop()
        if id(thing) in seen or not (isinstance(thing, ModuleType | type) or inspect.isfunction(thing)):
            continue
        seen.add(id(thing))
        home = module_name(
            thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "builtins")
        )
        if not is_users_module(home) or (home == "__main__" and isinstance(thing, ModuleType)):
            continue
        with suppress(OSError, TypeError):  # typed into the plain interpreter
            if home != "__main__" and home in sys.modules:
                if home not in digests:
                    waiting += vars(sys.modules[home]).values()
                    digests[home] = hashlib.sha256(Path(inspect.getfile(sys.modules[home])).read_bytes()).hexdigest()
            elif isinstance(thing, type):
                waiting += [*thing.__bases__, *vars(thing).values()]
            elif inspect.isfunction(thing):
                used = inspect.getclosurevars(thing).globals
                waiting += used.values()
                constants = {name: value for name, value in used.items() if name.isupper() and _is_setting(name, value)}
                text = inspect.getsource(thing) + repr(sorted(constants.items()))
                digests[thing.__qualname__] = hashlib.sha256(text.encode()).hexdigest()
    return digests


def _is_setting(name: str, value: object) -> bool:
    return "seed" not in name.lower() and isinstance(value, int | float)

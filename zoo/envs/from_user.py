"""From an env as the user names or passes it to its spec.

An env that is named in text costs no import of torch or SB3, so a mistake is refused at once.
"""

import functools
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym

from zoo.envs.ids import id_of, import_packages, register, resolve_env_id, resolve_in_module
from zoo.envs.spec import EnvSpec
from zoo.recipes.env_settings import ATTRIBUTES, class_name
from zoo.recipes.known_envs import split_module
from zoo.recipes.values import name_of


def named_spec(env: Any, gym_packages: Sequence[str] = ()) -> EnvSpec:
    """The env that the user named or passed: an id, `module:Name`, a class, a factory, an env or a vector env."""
    packages = tuple(dict.fromkeys([gym_packages] if isinstance(gym_packages, str) else gym_packages))
    import_packages(packages)
    if isinstance(env, str):
        module, name = split_module(env)
        if not module:
            return EnvSpec(resolve_env_id(name), packages=packages)
        found = resolve_in_module(module, name)
        if isinstance(found, str):
            return EnvSpec(found, packages=tuple(dict.fromkeys([*packages, module])))
        return EnvSpec(f"{module}:{name}", packages=packages, target=found)
    if _is_importable(env):
        return EnvSpec(id_of(env), packages=packages, target=env)
    from zoo.envs.build.base import describe_object

    spec = describe_object(env)
    return replace(spec, packages=tuple(dict.fromkeys([*packages, *spec.packages])))


def _is_importable(env: object) -> bool:
    """Whether its name is the best record of it. A script's function is better recorded by what it makes."""
    if isinstance(env, type):
        return issubclass(env, gym.Env)
    if not inspect.isfunction(env) or env.__module__ == "__main__":
        return False
    return name_of(env).path == f"{env.__module__}.{env.__name__}"


def with_factory_described(spec: EnvSpec) -> EnvSpec:
    """A script's factory that needs env arguments can be described only now that it has them."""
    if spec.described or not (spec.id.startswith("__main__:") and inspect.isfunction(spec.target)):
        return spec
    own = {key: value for key, value in spec.kwargs.items() if key not in ("max_episode_steps", ATTRIBUTES)}
    made = named_spec(functools.partial(spec.target, **own), spec.packages)
    kwargs = made.kwargs | {key: value for key, value in spec.kwargs.items() if key not in own}
    return replace(made, kwargs=kwargs, recipe=spec.recipe, trust=spec.trust)


def episode_limit(spec: EnvSpec) -> int | None:
    """The most steps that an episode can have."""
    wrappers = spec.recipe.get("env_wrapper") or ()
    limits = [arguments.get("max_episode_steps") for name, arguments in wrappers if class_name(name) == "TimeLimit"]
    if spec.kwargs.get("max_episode_steps") is not None:
        limits.append(spec.kwargs["max_episode_steps"])
    elif ":" not in spec.id:
        register(spec.id)
        limits.append(gym.registry[spec.id].max_episode_steps if spec.id in gym.registry else None)
    elif inspect.isfunction(spec.target) and spec.described is None:  # a factory may add a limit of its own
        from zoo.envs.build.base import describe_factory_env

        limits.append(episode_limit(replace(describe_factory_env(spec), target=None)))
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)

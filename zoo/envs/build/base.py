"""The env that an id, a class or a factory gives, before any wrapper of the recipe's."""

import inspect
import warnings
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.vec_env import VecEnv

from zoo.cores import safe_children
from zoo.envs.families.panda import explain_missing_texture
from zoo.envs.families.table import shortcuts
from zoo.envs.ids import id_of, import_packages, register
from zoo.envs.layers import env_layers
from zoo.envs.record.attributes import set_attributes
from zoo.envs.record.check import record_any
from zoo.envs.spec import EnvSpec
from zoo.errors import ZooError
from zoo.patching import patch_for_life, set_until
from zoo.recipes.env_settings import ATTRIBUTES
from zoo.recipes.known_envs import install_advice
from zoo.recipes.parse import names_in

EPISODE_CAP = 108_000  # steps when scoring an env with no time limit; Atari's own limit, in frames


ANY_ENV = (gym.Env, VecEnv, gym.vector.VectorEnv)


@safe_children()
def make_base_env(spec: EnvSpec, render_mode: str | None = None) -> Any:
    """What the id, class or factory gives. A factory may give a vector env."""
    import_packages(spec.packages, spec.trust)
    kwargs: dict[str, Any] = spec.added_kwargs | ({"render_mode": render_mode} if render_mode else {})
    kwargs |= {key: spec.trust.resolve_names(value) for key, value in kwargs.items() if names_in({key: value})}
    attributes = kwargs.pop(ATTRIBUTES, None)
    later: dict[str, Any] = {}  # as `gym.make` takes these for any env
    if spec.target is None:
        register(spec.id)
        kwargs.setdefault("disable_env_checker", True)
    else:
        takes = inspect.signature(spec.target).parameters
        later = {key: kwargs.pop(key) for key in ("render_mode", "max_episode_steps") if key in kwargs.keys() - takes}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*is out of date")
            env = gym.make(spec.id, **kwargs) if spec.target is None else spec.target(**kwargs)
    except (ImportError, gym.error.Error) as error:
        raise ZooError(f"Can't make {spec.id}: {install_advice(error)}") from None
    except (TypeError, ValueError, AssertionError, LookupError, OSError) as error:
        if not (spec.kwargs or isinstance(error, TypeError)):
            raise
        cause = str(error).partition(" was raised from")[0].rstrip(".")
        raise ZooError(f"Can't make {spec.id} with {spec.kwargs}: {cause}. Check --env-kwargs.") from error
    except Exception as error:
        explain_missing_texture(error, spec.id)
        raise
    if not isinstance(env, ANY_ENV):
        raise not_an_env(env, f"{spec.name} gives")
    if attributes:
        if not isinstance(env, gym.Env):
            raise ZooError(f"{ATTRIBUTES} is for single envs, and {spec.name} gives a vector env. Leave it out.")
        set_attributes(env, attributes, of_wrappers=False)
    if isinstance(env, gym.Env) and not returns_existing_env(spec.target, env):
        if methods := shortcuts(env):
            patch_for_life(env.unwrapped, **methods)
        env = with_mode_and_limit(env, ExitStack(), **later)
    return env


def with_mode_and_limit(
    env: gym.Env, undo: ExitStack, render_mode: str | None = None, max_episode_steps: int | None = None
) -> gym.Env:
    """Give an env that is already made another render mode or time limit, until `undo` closes."""
    if render_mode and env.render_mode != render_mode:
        set_until(undo, env.unwrapped, "render_mode", render_mode)
    if max_episode_steps is None:
        return env
    if not isinstance(max_episode_steps, int) or not (max_episode_steps > 0 or max_episode_steps == -1):
        raise ZooError(f"max_episode_steps is {max_episode_steps!r}, but it must be a whole number, 1 or more.")
    limits = [layer for layer in env_layers(env) if isinstance(layer, TimeLimit)]
    for limit in limits:
        steps = EPISODE_CAP if max_episode_steps == -1 else max_episode_steps
        set_until(undo, limit, "_max_episode_steps", steps)
    return env if limits or max_episode_steps == -1 else TimeLimit(env, max_episode_steps)


def returns_existing_env(factory: object, env: gym.Env | VecEnv | gym.vector.VectorEnv) -> bool:
    """Whether a factory only handed back an env that it had, as `lambda: env` does."""
    if not inspect.isfunction(factory):
        return False
    names = inspect.getclosurevars(factory)
    held = [*names.nonlocals.values(), *names.globals.values(), *(factory.__defaults__ or ())]
    return any(isinstance(value, ANY_ENV) and value.unwrapped is env.unwrapped for value in held)


def not_an_env(value: object, lead: str = "The env is") -> ZooError:
    kind = value if isinstance(value, type) else type(value)
    if hasattr(kind, "reset") and hasattr(kind, "step"):
        return ZooError(
            f"{kind.__name__} is not a Gymnasium env. Derive it from gymnasium.Env and use gymnasium.spaces; "
            "for an env of the old gym package, shimmy's GymV21CompatibilityV0 converts it."
        )
    return ZooError(
        f"{lead} {'the class' if kind is value else 'of type'} {kind.__name__}. Pass an env id, a Gymnasium env or "
        "its class, a function that returns one, or a VecEnv."
    )


def describe_object(env: Any) -> EnvSpec:
    """The spec for an env, a vector env, or a factory that has no name to import it by."""
    if isinstance(env, ANY_ENV):
        described = record_any(env)
        return replace(described, target=env, described=described)
    if not callable(env) or (isinstance(env, type) and not issubclass(env, VecEnv | gym.vector.VectorEnv)):
        raise not_an_env(env)
    named = EnvSpec(id_of(env), target=env)
    try:
        inspect.signature(env).bind()
    except (TypeError, ValueError):  # it needs env_kwargs, so it can't be tried yet
        return named
    described = describe_factory_env(named)
    return replace(described, described=described)


def describe_factory_env(spec: EnvSpec) -> EnvSpec:
    """Describe what a factory makes. For one that only hands back an env, as `lambda: env`, that is the `target`."""
    made = make_base_env(spec)
    if returns_existing_env(spec.target, made):
        return replace(record_any(made), target=made)
    with closing(made):
        return replace(record_any(made), target=spec.target)

"""One Gymnasium env, from whatever names it, under the recipe's wrappers in RL Zoo's order."""

import inspect
import time
import warnings
from contextlib import ExitStack
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv

from zoo.cores import safe_children
from zoo.envs.describe import describe_single, split_layers
from zoo.envs.fetch import speed_up_fetch
from zoo.envs.head_start import HeadStart
from zoo.envs.ids import import_packages, register
from zoo.envs.layers import change, env_layers
from zoo.envs.recorder import is_panda
from zoo.envs.setup import EnvSetup, missing_wrappers
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.env_settings import UNKNOWN, class_name
from zoo.recipes.known_envs import install_advice
from zoo.recipes.parse import names_in
from zoo.recipes.values import Name

EPISODE_CAP = 108_000  # steps when scoring an env with no time limit; Atari's own limit, in frames
ANY_ENV = (gym.Env, VecEnv, gym.vector.VectorEnv)
_SAY_SUCCESS = ("gymnasium_robotics.envs.maze.", "gymnasium_robotics.envs.adroit_hand.")


@safe_children()
def bare_env(setup: EnvSetup, render_mode: str | None = None) -> Any:
    """What the id, class or factory gives. A factory may give a vector env."""
    import_packages(setup.packages, setup.trust)
    kwargs: dict[str, Any] = added_kwargs(setup) | ({"render_mode": render_mode} if render_mode else {})
    kwargs |= {key: setup.trust.resolve_names(value) for key, value in kwargs.items() if names_in({key: value})}
    later: dict[str, Any] = {}  # as `gym.make` takes these for any env
    if setup.target is None:
        register(setup.id)
        kwargs.setdefault("disable_env_checker", True)
    else:
        takes = inspect.signature(setup.target).parameters
        later = {key: kwargs.pop(key) for key in ("render_mode", "max_episode_steps") if key in kwargs.keys() - takes}
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*is out of date")
            env = gym.make(setup.id, **kwargs) if setup.target is None else setup.target(**kwargs)
    except (ImportError, gym.error.Error) as error:
        raise ZooError(f"Can't make {setup.id}: {install_advice(error)}") from None
    except (TypeError, ValueError, AssertionError, LookupError, OSError) as error:
        if not (setup.kwargs or isinstance(error, TypeError)):
            raise
        cause = str(error).partition(" was raised from")[0].rstrip(".")
        raise ZooError(f"Can't make {setup.id} with {setup.kwargs}: {cause}. Check --env-kwargs.") from error
    if not isinstance(env, ANY_ENV):
        raise not_an_env(env, f"{setup.name} gives")
    if isinstance(env, gym.Env) and not held_by(setup.target, env):
        speed_up_fetch(env)
        env = adjusted(env, ExitStack(), **later)
    return env


def added_kwargs(setup: EnvSetup) -> dict[str, Any]:
    """The env arguments that the target doesn't have built in."""
    own = setup.described.kwargs if setup.described else {}
    return {key: value for key, value in setup.kwargs.items() if key not in own or own[key] != value}


def adjusted(
    env: gym.Env, undo: ExitStack, render_mode: str | None = None, max_episode_steps: int | None = None
) -> gym.Env:
    """Give an env that is already made another render mode or time limit, until `undo` closes."""
    if render_mode and env.render_mode != render_mode:
        change(env.unwrapped, "render_mode", render_mode, undo)
    if max_episode_steps is None:
        return env
    if not isinstance(max_episode_steps, int) or not (max_episode_steps > 0 or max_episode_steps == -1):
        raise ZooError(f"max_episode_steps is {max_episode_steps!r}, but it must be a whole number, 1 or more.")
    limits = [layer for layer in env_layers(env) if isinstance(layer, TimeLimit)]
    for limit in limits:
        steps = EPISODE_CAP if max_episode_steps == -1 else max_episode_steps
        change(limit, "_max_episode_steps", steps, undo)
    return env if limits or max_episode_steps == -1 else TimeLimit(env, max_episode_steps)


def held_by(factory: Any, env: Any) -> bool:
    """Whether a factory only handed back an env that it had, as `lambda: env` does."""
    if not inspect.isfunction(factory):
        return False
    names = inspect.getclosurevars(factory)
    held = [*names.nonlocals.values(), *names.globals.values(), *(factory.__defaults__ or ())]
    return any(isinstance(value, ANY_ENV) and value.unwrapped is env.unwrapped for value in held)


def not_an_env(value: Any, lead: str = "The env is") -> ZooError:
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


def wrapped(env: gym.Env, setup: EnvSetup, training: bool, undo: ExitStack) -> gym.Env:
    """`env` ready for a VecEnv. `undo` takes back any change to `env` itself."""
    _refuse_blind(env)
    endless = not any(isinstance(layer, TimeLimit) for layer in env_layers(env))
    env, monitor = recipe_wrapped(env, setup, training, undo)
    limit = setup.recipe.get("training_episode_steps") if training else EPISODE_CAP * endless
    if limit:
        env = TimeLimit(env, limit)  # outermost, since TimeFeatureWrapper would read it
    if env is not monitor:
        env = _ReportEarlyEnds(env, monitor)
    if isinstance(env.observation_space, gym.spaces.Tuple):
        env = gym.wrappers.FlattenObservation(env)  # zoo 0.1 did this without recording it
    if type(env.unwrapped).__module__.startswith(_SAY_SUCCESS):
        env = _ReportSuccess(env)
    return _SeedEachReset(env) if is_panda(env) else env


def _refuse_blind(env: gym.Env) -> None:
    """highway-env draws pixel observations with a viewer, which it turns off under SDL's dummy driver."""
    kind = getattr(env.unwrapped, "observation_type", None)
    parts = [kind, *getattr(kind, "observation_types", ())]
    if not all(getattr(getattr(part, "viewer", None), "enabled", True) for part in parts):
        raise ZooError(
            "Under SDL_VIDEODRIVER=dummy, highway-env's pixel observations are black, so the agent would be blind. "
            "Unset that variable: no display is needed."
        )


def recipe_wrapped(env: gym.Env, setup: EnvSetup, training: bool, undo: ExitStack) -> tuple[gym.Env, Monitor]:
    """`env` with a monitor and the recipe's wrappers above that, bar those that it has."""
    wanted = list(setup.recipe.get("env_wrapper") or ())
    missing, monitor = wanted, None
    if setup.target is not None:
        missing = missing_wrappers(wanted, describe_single(env).recipe.get("env_wrapper")) if wanted else []
        monitor = next((layer for layer in reversed(env_layers(env)) if isinstance(layer, Monitor)), None)
        if missing and missing != wanted[-len(missing) :]:
            note(f"{missing[0][0]} goes around the env's own wrappers, though the recipe has it inside them")
    if training and setup.recipe.get("head_start"):
        env = HeadStart(env, setup.recipe["head_start"])
    if monitor is None:
        keywords = tuple((setup.recipe.get("monitor_kwargs") or {}).get("info_keywords", ())) if training else ()
        added = split_layers(env)[1] if missing != wanted else []
        if added and not any(isinstance(layer, RecordEpisodeStatistics) for layer in added):
            monitor = Monitor(added[0].env, info_keywords=keywords)
            change(added[0], "env", monitor, undo)
        else:
            env = monitor = Monitor(env, info_keywords=keywords)
    for name, arguments in missing:
        env = add_wrapper(env, name, arguments, setup, training)
    return env, monitor


def add_wrapper(env: Any, name: Name, arguments: dict[str, Any], setup: EnvSetup, training: bool) -> Any:
    """One of the recipe's wrappers around an env or a VecEnv."""
    if unknown := [key for key, value in arguments.items() if isinstance(value, str) and value == UNKNOWN]:
        if not training and issubclass(setup.trust.resolve_names(name), gym.RewardWrapper):
            return env  # scores are the env's own rewards
        raise ZooError(
            f"The agent needs the wrapper {name}, whose {', '.join(unknown)} could not be recorded. Pass an env that "
            "has this wrapper already, or a function that makes one."
        )
    if class_name(name) == "RecordEpisodeStatistics" and arguments.get("stats_key", "episode") == "episode":
        return env  # the monitor fills that entry of `info`, and this wrapper fails if it finds it filled
    kind, key = (VecEnv, "vec_env_wrapper") if isinstance(env, VecEnv) else (gym.Env, "env_wrapper")
    try:
        result = setup.trust.construct(name, env, **arguments)
    except (AttributeError, LookupError, TypeError, NotImplementedError, gym.error.Error) as error:
        raise ZooError(f"The {key} {name} doesn't fit {setup.id}: {error!r}. Correct it in the recipe.") from error
    if not isinstance(result, kind):
        raise ZooError(f"The {key} {name} gives a {type(result).__name__}, not a {kind.__name__}. Correct the recipe.")
    return result


class _SeedEachReset(gym.Wrapper):
    """panda-gym draws its goals from a generator of its own, which an unseeded reset seeds from the OS."""

    added_by_zoo = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=int(self.np_random.integers(2**31)) if seed is None else seed, options=options)


class _ReportSuccess(gym.Wrapper):
    """The mazes and the Adroit hand call `success` what SB3 looks for as `is_success`."""

    added_by_zoo = True

    def step(self, action: Any) -> Any:
        *_, info = result = self.env.step(action)
        if "success" in info:
            info.setdefault("is_success", info["success"])
        return result


class _ReportEarlyEnds(gym.Wrapper):
    """The monitor sits under the recipe's wrappers to see true rewards, so it misses episodes that they end."""

    added_by_zoo = True

    def __init__(self, env: gym.Env, monitor: Monitor) -> None:
        super().__init__(env)
        self._monitor = monitor

    def step(self, action: Any) -> Any:
        result = _, _, terminated, truncated, info = self.env.step(action)
        lost_a_life = terminated and info.get("lives", 0) > 0  # Atari: the game goes on
        if (terminated or truncated) and "episode" not in info and not lost_a_life:
            rewards = self._monitor.rewards
            info["episode"] = {"r": round(sum(rewards), 6), "l": len(rewards), "t": time.time() - self._monitor.t_start}
        return result

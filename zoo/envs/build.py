"""The one env builder, for training, evaluation and video. The wrappers go on in RL Zoo's order."""

import functools
import time
import warnings
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize

from zoo.checkpoint.formats.statistics import Statistics
from zoo.envs.head_start import HeadStart
from zoo.envs.ids import import_packages, register
from zoo.envs.recorder import is_panda
from zoo.envs.setup import EnvSetup
from zoo.envs.statistics import normalized
from zoo.envs.vector import make_vec_env
from zoo.errors import ZooError
from zoo.notes import note

EPISODE_CAP = 108_000  # steps when scoring an env with no time limit; Atari's own limit, in frames


def build_env(
    setup: EnvSetup,
    *,
    n_envs: int = 1,
    seed: int | None = None,
    training: bool = False,
    statistics: Statistics | None = None,
    vec_env: str = "dummy",
    render_mode: str | None = None,
    threads: int | None = None,
) -> VecEnv:
    """Build `n_envs` copies of an env. Outside training, `statistics` stay frozen."""
    recipe = setup.recipe
    if any(name.path.endswith(".NormalizeObservation") for name, _ in recipe.get("env_wrapper") or ()):
        note("NormalizeObservation's statistics are never saved, so scores will be off; `normalize: true` keeps them")
    make = functools.partial(_make_env, setup, training, render_mode)
    venv = make_vec_env(vec_env, setup, make, n_envs=n_envs, seed=seed, training=training, threads=threads)
    for name, arguments in recipe.get("vec_env_wrapper") or ():
        venv = setup.trust.construct(name, venv, **arguments)
    if statistics is not None:
        venv = normalized(venv, statistics, training=training)
    elif training and recipe.get("normalize"):
        venv = _fresh_normalize(venv, recipe)
    if (recipe.get("frame_stack") or 0) > 0:
        if not isinstance(venv.observation_space, spaces.Box | spaces.Dict):
            raise ZooError(f"frame_stack needs Box or Dict observations, and {setup.id} has neither. Remove it.")
        venv = VecFrameStack(venv, recipe["frame_stack"])
    return venv


def _make_env(setup: EnvSetup, training: bool, render_mode: str | None) -> gym.Env:
    import_packages(setup.packages)
    register(setup.id)
    kwargs: dict[str, Any] = {"disable_env_checker": True, **setup.kwargs}
    if render_mode:
        kwargs["render_mode"] = render_mode
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*is out of date")
            env = gym.make(setup.id, **kwargs)
    except (ImportError, gym.error.Error) as error:
        raise ZooError(f"Can't make {setup.id}: {error}") from None
    except (TypeError, ValueError, AssertionError, OSError) as error:
        if not (setup.kwargs or isinstance(error, TypeError)):
            raise
        cause = str(error).partition(" was raised from")[0]
        raise ZooError(f"Can't make {setup.id} with {setup.kwargs}: {cause}. Check --env-kwargs.") from None

    if training and setup.recipe.get("head_start"):
        env = HeadStart(env, setup.recipe["head_start"])
    monitor_kwargs = setup.recipe.get("monitor_kwargs") or {}
    env = monitor = Monitor(env, info_keywords=tuple(monitor_kwargs.get("info_keywords", ())))
    for name, arguments in setup.recipe.get("env_wrapper") or ():
        env = setup.trust.construct(name, env, **arguments)
    if not training and (monitor.spec is None or monitor.spec.max_episode_steps is None):
        env = gym.wrappers.TimeLimit(env, EPISODE_CAP)  # outermost, since TimeFeatureWrapper would read it
    if env is not monitor:
        env = _ReportEarlyEnds(env, monitor)
    if isinstance(env.observation_space, spaces.Tuple):
        env = gym.wrappers.FlattenObservation(env)  # SB3 has no policy for tuples
    return _SeedEachReset(env) if is_panda(env) else env


class _SeedEachReset(gym.Wrapper):
    """panda-gym draws its goals from a generator of its own, which an unseeded reset seeds from the OS."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=int(self.np_random.integers(2**31)) if seed is None else seed, options=options)


class _ReportEarlyEnds(gym.Wrapper):
    """The monitor sits under the recipe's wrappers to see true rewards, so it misses episodes that they end."""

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


def _fresh_normalize(venv: VecEnv, recipe: dict[str, Any]) -> VecNormalize:
    settings = dict(recipe["normalize"]) if isinstance(recipe["normalize"], dict) else {}
    if "gamma" in recipe:
        settings.setdefault("gamma", recipe["gamma"])
    try:
        return VecNormalize(venv, **settings)
    except (ValueError, TypeError, KeyError) as error:
        raise ZooError(f"Can't normalise this env: {error}. Correct `normalize`, or set it to false.") from None

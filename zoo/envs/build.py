"""The one env builder, for training, evaluation and video. The wrappers go on in RL Zoo's order."""

import functools
import multiprocessing
import signal
import time
import warnings
from contextlib import suppress
from typing import Any, TypeVar

import gymnasium as gym
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from zoo.checkpoint.formats.statistics import Statistics
from zoo.cores import usable_cores
from zoo.envs.finite_check import VecFiniteCheck
from zoo.envs.head_start import HeadStart
from zoo.envs.ids import import_packages, register
from zoo.envs.recorder import Recorder
from zoo.envs.serial import SerialVecEnv
from zoo.envs.setup import EnvSetup
from zoo.envs.split import SplitVecEnv
from zoo.envs.statistics import normalized
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.parse import CLASS_LISTS

VEC_ENVS = ("dummy", "subproc", "envpool")
EPISODE_CAP = 108_000  # steps when scoring an env with no time limit; Atari's own limit, in frames

Layer = TypeVar("Layer", bound=VecEnv)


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
    venv: VecEnv
    if vec_env == "envpool":
        from zoo.envs.envpool import make_envpool

        if recipe.get("env_wrapper"):
            raise ZooError("EnvPool's envs take no env_wrapper. Use --vec-env dummy or subproc for this recipe.")
        venv = make_envpool(setup.id, n_envs, seed or 0, setup.kwargs, threads)
    else:
        make = functools.partial(_make_env, setup, training, render_mode)
        if vec_env == "subproc":
            make().close()  # a mistake is reported here, not as a worker's traceback
            venv = SubprocVecEnv([make] * n_envs)
        elif training and n_envs > 1 and usable_cores(threads) > 1 and not any(map(recipe.get, CLASS_LISTS)):
            venv = SplitVecEnv([make] * n_envs)  # a user's classes might reach into the envs, or share state
        else:
            venv = SerialVecEnv([make] * n_envs)
        venv.seed(seed)
    if training:
        venv = VecFiniteCheck(venv)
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


def layer(venv: VecEnv, kind: type[Layer]) -> Layer | None:
    """The wrapper of this kind in `venv`, if it has one."""
    while not isinstance(venv, kind):
        if not isinstance(venv, VecEnvWrapper):
            return None
        venv = venv.venv
    return venv


def close_env(venv: VecEnv) -> None:
    """Close an env, even when one of its worker processes has died."""
    if not getattr(venv.unwrapped, "waiting", False):  # in mid-step, `close` would wait for answers that never come
        with suppress(EOFError, OSError):
            venv.close()
    for process in getattr(venv.unwrapped, "processes", ()):
        process.kill()


def _make_env(setup: EnvSetup, training: bool, render_mode: str | None) -> gym.Env:
    process = multiprocessing.current_process()
    if getattr(process, "_target", None) and process._target.__module__ == SubprocVecEnv.__module__:  # type: ignore[attr-defined]
        # Ctrl-C reaches the whole process group, and the run still needs its envs in order to save.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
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
    return Recorder(env)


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

"""Rebuilding an episode in progress from the generator's state at its reset and the actions since."""

import copy
import gc
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from zoo.envs.vector import replaced
from zoo.errors import FailureError

MAX_ACTIONS = 200_000  # an episode that never ends must not fill the memory


_ATTRIBUTE = "zoo_recorder"
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def is_panda(env: gym.Env) -> bool:
    return type(env.unwrapped).__module__.startswith("panda_gym")


@contextmanager
def recorded(venv: VecEnv) -> Iterator[None]:
    """Give each env a recorder for the length of the block, if `venv` holds Gymnasium envs."""
    base = venv.unwrapped
    if not isinstance(base, DummyVecEnv | SubprocVecEnv):
        yield
        return
    for rank in range(base.num_envs):
        base.set_attr(_ATTRIBUTE, Recorder(), [rank])
        ask(base, "attach", base.envs[rank] if isinstance(base, DummyVecEnv) else None, rank=rank)
    try:
        yield
    finally:
        try:
            if getattr(base, "waiting", False):
                raise EOFError("a step was cut short, so the workers' answers are out of turn")
            ask(base, "detach")
        except (EOFError, OSError, FailureError):
            for process in getattr(base, "processes", ()):
                process.kill()  # they still ignore the signal with which Python ends them


def ask(venv: VecEnv, method: str, *args: Any, rank: int | None = None) -> list[Any]:
    """Call a method of each env's recorder, in whichever process that is."""
    return venv.unwrapped.env_method(_ATTRIBUTE, method, *args, indices=None if rank is None else [rank])


class Recorder:
    """It stands in for `reset` and `step` of an env's outermost wrapper, so that a replay brings the others along."""

    def __call__(self, method: str, *args: Any) -> Any:
        return getattr(self, method)(*args)

    def attach(self, env: Any) -> None:
        self._undo = ExitStack()
        if env is None:  # in a worker process, where SubprocVecEnv hands out no reference to the env
            envs = (each for each in gc.get_objects() if issubclass(type(each), gym.Env))
            env = next(each for each in envs if vars(each).get(_ATTRIBUTE) is self)
            for number in _SIGNALS:  # Ctrl-C reaches the whole process group, and the run needs its envs to save
                self._undo.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        self.env, self._reset, self._step = env, env.reset, env.step
        self._start: dict[str, Any] = {}
        self._actions: list[Any] = []
        self._last: tuple[Any, Any] = (None, 0.0)
        self._undo.enter_context(replaced(env, reset=self.reset, step=self.step))

    def detach(self) -> None:
        self._undo.close()
        delattr(self.env, _ATTRIBUTE)

    def reset(self, *, seed: int | None = None, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._start = {"seed": seed, "generator": None if seed is not None else self._generator_state()}
        self._actions = []
        observation, info = self._reset(seed=seed, **options)
        self._last = (observation, 0.0)
        return observation, info

    def step(self, action: Any) -> Any:
        if len(self._actions) <= MAX_ACTIONS:
            self._actions.append(action.copy() if isinstance(action, np.ndarray) else action)
        result = self._step(action)
        self._last = result[:2]
        return result

    def episode_record(self) -> dict[str, Any]:
        """The open episode as data, or under `obstacle` the reason that it can't be rebuilt."""
        if is_panda(self.env):
            return {"obstacle": "panda-gym keeps a random generator and a simulator state of its own"}
        if len(self._actions) > MAX_ACTIONS:
            return {"obstacle": f"an episode is longer than {MAX_ACTIONS:,} steps"}
        return {**self._start, "actions": np.array(self._actions), "outcome": self._outcome()}

    def replay_episode(self, record: dict[str, Any]) -> bool:
        """Play `record` again, and tell whether it ends on the same observation, reward and generator state."""
        if record["generator"] is not None:
            generator = self.env.unwrapped.np_random
            if record["generator"]["bit_generator"] != (self._generator_state() or {}).get("bit_generator"):
                return False
            generator.bit_generator.state = record["generator"]
        self.reset(seed=record["seed"])
        for action in record["actions"]:
            if any(self.step(action)[2:4]):
                return False
        return _same(self._outcome(), record["outcome"])

    def _outcome(self) -> dict[str, Any]:
        observation, reward = self._last
        return {
            "observation": copy.deepcopy(observation),
            "reward": float(reward),
            "generator": self._generator_state(),
        }

    def _generator_state(self) -> dict[str, Any] | None:
        generator = self.env.unwrapped.np_random
        return dict(generator.bit_generator.state) if isinstance(generator, np.random.Generator) else None


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return bool(np.array_equal(a, b))

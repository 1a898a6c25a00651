"""Stepping half of the simulators on a second core, with the results that one process would get.

A forked process steps the cores (see `movable`) of the far half of the envs, ahead of their wrappers, which run here
in their usual order and are handed its results. The copies of those cores that stay here are out of date, so they are
watched: as soon as anything looks into one, or asks for another step than the one foreseen, each replays its open
episode, and the run goes on in one process.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from zoo.envs.forked import Fork
from zoo.envs.movable import PURE_ACTION_WRAPPERS, can_split, cut, parts_are_held
from zoo.envs.serial import SerialVecEnv, step_serially
from zoo.errors import FailureError
from zoo.notes import note

_FAR = "_zoo_far"  # the attribute that leads from a watched layer to its FarCore
_UNCHANGING = frozenset(
    "__class__ __module__ class_name env unwrapped get_wrapper_attr has_wrapper_attr render_mode _zoo_opaque "  # noqa: SIM905
    "spec _cached_spec _saved_kwargs _max_episode_steps metadata _metadata "
    "action_space _action_space observation_space _observation_space".split()
)


@functools.cache
def _watched(kind: type) -> type:
    """The class that a far core's layer of this kind has for the time being."""

    def read(layer: Any, name: str) -> Any:
        if name not in _UNCHANGING:
            own = object.__getattribute__(layer, "__dict__")
            far = own[_FAR]
            if layer is far.layers[0] and name in ("step", "reset"):
                return getattr(far, name)
            if name == "np_random" and far.lend_generator():
                return far.generator
            if name in own or hasattr(kind, name):
                far.split.rejoin(f"{name} of a simulator was used")
        return object.__getattribute__(layer, name)

    def write(layer: Any, name: str, value: Any) -> None:
        if name != "_cached_spec":
            object.__getattribute__(layer, "__dict__")[_FAR].split.rejoin(f"{name} of a simulator was set")
        object.__setattr__(layer, name, value)

    members = {"__getattribute__": read, "__setattr__": write, "__module__": kind.__module__, "_zoo_opaque": True}
    return type(kind.__name__, (kind,), members)


class FarCore:
    """Answers for the core of an env that the other process steps, and keeps what it takes to catch up."""

    def __init__(self, split: "Split", index: int, env: gym.Env) -> None:
        outer, self.layers = cut(env)
        self.split, self._index, self._kinds = split, index, [type(layer) for layer in self.layers]
        self.on_the_way = [layer.action for layer in outer if type(layer) in PURE_ACTION_WRAPPERS]
        self.generator = env.np_random
        self._references = sys.getrefcount(self.generator)
        self._lent: Any = None  # the generator's state when it was last brought up to date, until the next step
        self._start: tuple[Any, dict[str, Any] | None] = (self.generator.bit_generator.state, None)
        self._actions: list[Any] = []  # since the fork or the last reset
        self._observation: Any = None
        self.foreseen: Any = None  # the action of a step that the other process has taken, and the wrappers have not

    def watch(self) -> None:
        for layer in self.layers:
            vars(layer)[_FAR] = self
            layer.__class__ = _watched(layer.__class__)

    def release(self) -> None:
        for layer, kind in zip(self.layers, self._kinds, strict=True):
            object.__setattr__(layer, "__class__", kind)
            del vars(layer)[_FAR]

    def foresee(self, action: Any) -> Any:
        for change in self.on_the_way:
            action = change(action)
        self.foreseen = action.copy() if isinstance(action, np.ndarray) else action
        return action

    def lend_generator(self) -> bool:
        """Bring `generator` up to date, unless the other process is a step ahead."""
        if self.foreseen is None and self._lent is None:
            self._lent = self.generator.bit_generator.state = self.split.ask("generator", self._index)
        return self.foreseen is None

    def _generator_is_held(self) -> bool:
        return sys.getrefcount(self.generator) > self._references

    def step(self, action: Any) -> Any:
        foreseen = self.foreseen
        if foreseen is None or not _identical(action, foreseen):
            self.split.rejoin("a wrapper changes or repeats actions")
        elif self._lent and (self._generator_is_held() or self._lent != self.generator.bit_generator.state):
            self.split.rejoin("a simulator's random generator was used")
        elif result := self.split.result(self._index):
            self._actions.append(foreseen)
            self._observation, self.foreseen, self._lent = result[0].copy(), None, None
            return result
        else:
            self.split.rejoin("a step failed")  # it fails here too, with its traceback
        return self.layers[0].step(action)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if not options and self.lend_generator() and not self._generator_is_held():
            start = self.generator.bit_generator.state, {"seed": seed, "options": options}
            if result := self.split.ask("reset", self._index, *start):
                self._start, self._actions, self._observation, self._lent = start, [], result[0].copy(), None
                return result
        self.split.rejoin("a simulator was reset in an unusual way")
        return self.layers[0].reset(seed=seed, options=options)

    def catch_up(self) -> bool:
        """Replay the open episode on the released core, and tell whether that ends on the same observation."""
        core, held, observation = self.layers[0], self.generator.bit_generator.state, None
        self.generator.bit_generator.state, reset = self._start
        if reset is not None:
            observation = core.reset(**reset)[0]
        for action in self._actions:
            observation = core.step(action)[0]
        self.generator.bit_generator.state = held if self._lent else core.np_random.bit_generator.state
        core.unwrapped._np_random = self.generator  # a seed has made another
        return data_equivalence(observation, self._observation, exact=True)


def _identical(action: Any, foreseen: Any) -> bool:
    if type(action) is np.int64:
        return type(foreseen) is np.int64 and action == foreseen
    action, foreseen = np.asarray(action), np.asarray(foreseen)
    return (action.dtype, action.shape) == (foreseen.dtype, foreseen.shape) and action.tobytes() == foreseen.tobytes()


class _Constants:
    """What a simulator's module and class hold, which a program can change without touching any simulator."""

    def __init__(self, kinds: set[type]) -> None:
        self._owners = [owner for kind in kinds for owner in (kind, sys.modules[kind.__module__])]
        self._saved = [dict(vars(owner)) for owner in self._owners]
        self._views = [
            (vars(owner).values(), old.values()) for owner, old in zip(self._owners, self._saved, strict=True)
        ]

    def changed(self) -> bool:
        return any(any(map(operator.is_not, now, before)) for now, before in self._views)

    @contextmanager
    def as_they_were(self) -> Iterator[None]:
        changes = [
            (owner, name, old, vars(owner)[name])
            for owner, saved in zip(self._owners, self._saved, strict=True)
            for name, old in saved.items()
            if vars(owner).get(name, old) is not old
        ]
        for owner, name, old, _ in changes:
            setattr(owner, name, old)
        try:
            yield
        finally:
            for owner, name, _, new in changes:
                setattr(owner, name, new)


class Split:
    """Its `step_wait` stands in for a DummyVecEnv's. It forks at the first step. `private` is as for `can_split`."""

    def __init__(self, venv: DummyVecEnv, private: bool) -> None:
        self._venv, self._private, self._half = venv, private, (venv.num_envs + 1) // 2
        self._tried = False
        self.fork: Fork | None = None

    def step_wait(self) -> VecEnvStepReturn:
        if not self._tried:
            self._start()
        if self.fork:
            if any(far.foreseen is not None for far in self._far):
                self.rejoin("a step was left out")
            elif self._constants.changed():
                self.rejoin("the simulators' code was changed")
            else:
                self._results = None
                actions = self._venv.actions[self._half :]
                foreseen = list(map(FarCore.foresee, self._far, actions))
                self._send("step", foreseen if self._changes_actions else actions)  # one array crosses sooner
        return step_serially(self._venv)

    def _start(self) -> None:
        self._tried, envs = True, self._venv.envs[self._half :]
        if not self._private and parts_are_held(envs):
            note("the envs stay in one process, since the program holds a part of a simulator")
            return
        self._far = [FarCore(self, index, env) for index, env in enumerate(envs)]
        self._changes_actions = any(far.on_the_way for far in self._far)
        self._constants = _Constants({type(env.unwrapped) for env in envs})
        try:
            self.fork = Fork(self._answer)
        except OSError as error:  # out of memory or of processes
            note(f"the envs stay in one process: {error.strerror}")
            return
        for far in self._far:
            far.watch()

    def _answer(self, request: str, *args: Any) -> Any:
        """In the other process. What fails there is answered with None."""
        cores = [far.layers[0] for far in self._far]
        if request == "step":
            results: list[Any] = [None] * len(cores)
            with suppress(Exception):
                for index, action in enumerate(args[0]):
                    results[index] = cores[index].step(action)
            return results
        core = cores[args[0]]
        if request == "generator":
            return core.np_random.bit_generator.state
        with suppress(Exception):
            core.np_random.bit_generator.state = args[1]
            return core.reset(**args[2])
        return None

    def _send(self, *request: Any) -> None:
        assert self.fork
        with suppress(OSError):  # there will be no answer either
            self.fork.pipe.send(request)

    def _receive(self) -> Any:
        assert self.fork
        try:
            return self.fork.pipe.receive()
        except (EOFError, OSError):
            raise FailureError(
                "The process that steps half of the envs has died. --num-threads 1 does without it."
            ) from None

    def ask(self, *request: Any) -> Any:
        self._send(*request)
        return self._receive()

    def result(self, index: int) -> Any:
        """Of a far core's foreseen step."""
        if self._results is None:
            self._results = self._receive()
        return self._results[index]

    def close(self) -> None:
        """End the other process, and leave the far cores out of date."""
        if self.fork:
            self.fork.close()
            self.fork = None
            for far in self._far:
                far.release()

    def rejoin(self, reason: str | None = None) -> None:
        """End the other process, and bring the far cores up to date."""
        if not self.fork:
            return
        self.close()
        with self._constants.as_they_were():
            exact = [far.catch_up() for far in self._far]
        if reason:
            note(f"the envs go on in one process, since {reason}")
        if not all(exact):
            note("replaying an episode from the second process gave another state; --num-threads 1 avoids that")


class SplitVecEnv(SerialVecEnv):
    """For envs that no code of a user's can reach. Its second process, if it has one, lasts until it is closed."""

    def __init__(self, env_fns: list[Callable[[], gym.Env]]) -> None:
        super().__init__(env_fns)
        self.split = Split(self, private=True) if can_split(self.envs, private=True) else None

    @property
    def worker(self) -> int | None:
        """The second process's id."""
        return self.split.fork.pid if self.split and self.split.fork else None

    def step_wait(self) -> VecEnvStepReturn:
        return self.split.step_wait() if self.split else step_serially(self)

    def close(self) -> None:
        if self.split:
            self.split.close()
        super().close()

"""Stepping half of the envs on a second core, with the results that one process would get."""

import gc
import mmap
import os
import pickle
import select
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from zoo.envs.serial import SerialVecEnv
from zoo.errors import FailureError

PATIENCE = 3e-3  # seconds to watch for a message before sleeping
CROWDED = 1e-3  # a yield that takes this long has let other work onto the core
REST = 0.25  # seconds without watching after that


class SpinPipe:
    """Waking a sleeping core can take as long as the work, so it watches first, unless the machine is busy."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._poll = select.poll()
        self._poll.register(connection.fileno(), select.POLLIN)
        self._resting_until = 0.0

    def send(self, message: Any) -> None:
        self.connection.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        now = time.perf_counter()
        deadline = now + PATIENCE
        while self._resting_until < now < deadline and not self._poll.poll(0):
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > CROWDED:
                self._resting_until = now + REST
        return pickle.loads(self.connection.recv_bytes())


TRIAL_STEPS = 16  # timed in one process
WORTH_SPLITTING = 400e-6  # seconds for a step of all the envs

_DESCRIPTORS = Path("/proc/self/fd")
# These keep all their state and randomness in the env object, and hold no thread, socket or device until they render.
_SELF_CONTAINED = ("gymnasium.envs.", "gymnasium_robotics.", "panda_gym.")


def can_split(env: gym.Env) -> bool:
    on_linux = sys.platform == "linux" and _DESCRIPTORS.is_dir()
    return on_linux and type(env.unwrapped).__module__.startswith(_SELF_CONTAINED)


class SplitVecEnv(SerialVecEnv):
    """Once its envs prove slow enough, it forks, and the copy carries on with the far half of them.

    From then on that half of `envs` is stale, so only the VecEnv methods give true answers.
    """

    def __init__(self, env_fns: list[Callable[[], gym.Env]]) -> None:
        self._near = range(len(env_fns))  # the envs that this process steps
        self.worker: int | None = None  # its process id
        super().__init__(env_fns)
        self._trials_left = TRIAL_STEPS if can_split(self.envs[0]) and self.render_mode is None else 0
        self._quickest = float("inf")

    def step_wait(self) -> VecEnvStepReturn:
        if self.worker:
            return self._results(self._on_both_sides("_step", self.actions.tolist(), self.actions.dtype.str))
        began = time.perf_counter()
        results = super().step_wait()
        if self._trials_left:
            self._trials_left -= 1
            self._quickest = min(self._quickest, time.perf_counter() - began)
            if not self._trials_left and self._quickest > WORTH_SPLITTING:
                self._fork()
        return results

    def _step(self, side: range, actions: list[Any], dtype: str) -> list[dict[str, Any]]:
        """A list crosses the line several times sooner than an array."""
        return self._step_envs(side, np.array(actions, dtype))

    def reset(self) -> VecEnvObs:
        self.reset_infos = self._on_both_sides("_reset", self._seeds, self._options)
        self._reset_seeds()
        self._reset_options()
        return self._obs_from_buf()

    def _reset(self, side: range, seeds: list[int | None], options: list[dict[str, Any]]) -> list[dict[str, Any]]:
        infos = []
        for index in side:
            observation, info = self.envs[index].reset(seed=seeds[index], options=options[index] or None)
            self._save_obs(index, observation)
            infos.append(info)
        return infos

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._ask("get_attr", indices, (attr_name,), {})

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._ask("set_attr", indices, (attr_name, value), {})

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return self._ask("env_method", indices, (method_name, *args), kwargs)

    def _ask(self, method: str, indices: VecEnvIndices, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        wanted = [index % self.num_envs for index in self._get_indices(indices)]
        if all(index in self._near for index in wanted):
            return getattr(super(), method)(*args, indices=wanted, **kwargs)
        answers = dict(self._on_both_sides("_answer", method, wanted, args, kwargs))
        return [answers.get(index) for index in wanted]

    def _answer(
        self, side: range, method: str, wanted: list[int], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[tuple[int, Any]]:
        here = [index for index in wanted if index in side]
        return list(zip(here, getattr(super(), method)(*args, indices=here, **kwargs) or (), strict=False))

    def _on_both_sides(self, method: str, *args: Any) -> list[Any]:
        if not self.worker:
            return getattr(self, method)(self._near, *args)
        try:
            self._pipe.send((method, args))
        except OSError:
            raise self._lost() from None
        try:
            near = getattr(self, method)(self._near, *args)
        finally:
            try:
                far = self._pipe.receive()
            except (EOFError, OSError):
                raise self._lost() from None
        if isinstance(far, Exception):
            raise far
        return near + far

    def _lost(self) -> FailureError:
        return FailureError("The process that steps half of the envs has died. --num-threads 1 does without it.")

    def _fork(self) -> None:
        for key, buffer in self.buf_obs.items():
            self.buf_obs[key] = _shared(buffer)
        self.buf_rews, self.buf_dones = _shared(self.buf_rews), _shared(self.buf_dones)
        half = (self.num_envs + 1) // 2
        ours, theirs = Pipe()
        self._pipe = SpinPipe(ours)
        gc.freeze()  # or collecting would copy the shared memory, and the worker would finalise the run's objects
        with theirs, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of other threads' locks, which the worker never takes
            try:
                self.worker = os.fork()
            except OSError:  # out of memory or of processes
                gc.unfreeze()
                return
            if not self.worker:
                self._serve(SpinPipe(theirs), range(half, self.num_envs))
        self._near = range(half)

    def _serve(self, line: SpinPipe, side: range) -> NoReturn:
        """The worker's life, which ends with the line."""
        try:
            for number in (signal.SIGINT, signal.SIGTERM):  # the run still needs its envs in order to save
                signal.signal(number, signal.SIG_IGN)
            inherited = {int(entry.name) for entry in _DESCRIPTORS.iterdir()}
            for descriptor in inherited - {0, 1, 2, line.connection.fileno()}:
                with suppress(OSError):
                    os.close(descriptor)  # the run's lock is among these
            while True:
                method, args = line.receive()
                try:
                    line.send(getattr(self, method)(side, *args))
                except Exception as error:
                    line.send(error)
        finally:
            os._exit(0)

    def close(self) -> None:
        if self.worker:
            with suppress(OSError):  # a host program may have collected it
                os.kill(self.worker, signal.SIGKILL)
                os.waitpid(self.worker, 0)
            self._pipe.connection.close()
            self.worker = None
            gc.unfreeze()
        super().close()


def _shared(array: np.ndarray) -> np.ndarray:
    """A copy in memory that a fork shares."""
    copy: np.ndarray = np.ndarray(array.shape, array.dtype, mmap.mmap(-1, max(array.nbytes, 1)))
    copy[...] = array
    return copy

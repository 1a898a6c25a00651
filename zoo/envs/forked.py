"""A forked copy of this process that answers requests, with as little delay as Python allows."""

import gc
import io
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

import numpy as np

PATIENCE = 3e-3  # seconds to watch for a message before sleeping
CROWDED = 1e-3  # a yield that takes this long has let other work onto the core
REST = 0.25  # seconds without watching after that

_DESCRIPTORS = Path("/proc/self/fd")


def _reduce_array(array: np.ndarray) -> Any:
    if array.dtype.kind not in "biuf":
        return array.__reduce__()
    return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))


def _reduce_scalar(scalar: np.generic) -> Any:
    return type(scalar), (scalar.item(),)


class _Pickler(pickle.Pickler):
    """numpy's own way to pickle takes several times as long."""

    dispatch_table = {np.ndarray: _reduce_array} | dict.fromkeys(
        (np.bool_, np.int64, np.float32, np.float64), _reduce_scalar
    )


class SpinPipe:
    """Waking a sleeping core can take as long as the work, so it watches first, unless the machine is busy."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._poll = select.poll()
        self._poll.register(connection.fileno(), select.POLLIN)
        self._resting_until = 0.0

    def send(self, message: Any) -> None:
        data = io.BytesIO()
        _Pickler(data, pickle.HIGHEST_PROTOCOL).dump(message)
        self.connection.send_bytes(data.getvalue())

    def receive(self) -> Any:
        now = time.perf_counter()
        deadline = now + PATIENCE
        while self._resting_until < now < deadline and not self._poll.poll(0):
            os.sched_yield()
            before, now = now, time.perf_counter()
            if now - before > CROWDED:
                self._resting_until = now + REST
        return pickle.loads(self.connection.recv_bytes())


def can_fork() -> bool:
    return sys.platform == "linux" and _DESCRIPTORS.is_dir()


class Fork:
    """The copy calls `answer` with each request that comes down `pipe`, and sends the result back."""

    def __init__(self, answer: Callable[..., Any]) -> None:
        ours, theirs = Pipe()
        self.pipe = SpinPipe(ours)
        gc.freeze()  # or collecting would copy the shared memory, and the copy would finalise the run's objects
        with theirs, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of other threads' locks, which the copy never takes
            try:
                self.pid = os.fork()
            except OSError:
                gc.unfreeze()
                raise
            if not self.pid:
                _serve(SpinPipe(theirs), answer)

    def close(self) -> None:
        with suppress(OSError):  # a host program may have collected it
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.pipe.connection.close()
        gc.unfreeze()


def _serve(pipe: SpinPipe, answer: Callable[..., Any]) -> NoReturn:
    """The copy's life, which ends with the pipe."""
    try:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the run still needs it in order to save
            signal.signal(number, signal.SIG_IGN)
        inherited = {int(entry.name) for entry in _DESCRIPTORS.iterdir()}
        for descriptor in inherited - {0, 1, 2, pipe.connection.fileno()}:
            with suppress(OSError):
                os.close(descriptor)  # the run's lock is among these
        while True:
            pipe.send(answer(*pipe.receive()))
    finally:
        os._exit(0)

"""The processor cores that a run may use, and the child processes that it starts on them."""

import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from zoo.errors import FailureError

_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")


def allowed_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores(threads: int | None = None) -> int:
    """How many this process is allowed on, or fewer if `--num-threads` says so."""
    cores = len(allowed_cores())
    return min(threads, cores) if threads and threads > 0 else cores


def can_fork() -> bool:
    import multiprocessing

    return sys.platform == "linux" and not multiprocessing.current_process().daemon


@contextmanager
def without_collecting() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def forking() -> Iterator[None]:
    """Processes that multiprocessing forks in the block never collect their parent's garbage.

    Ctrl-C is held back until the block ends, when the caller knows its children and can end them. Python drops an
    exception that is raised in one of the hooks which run at a fork, and KeyboardInterrupt is one.
    """
    from multiprocessing.util import register_after_fork

    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGINT, lambda number, _: received.append(number)) if is_main else None
    try:
        with (
            warnings.catch_warnings(action="ignore", category=DeprecationWarning),  # of forking beside threads
            without_collecting(),
        ):
            block = ExitStack()  # the hook lasts as long as this object
            register_after_fork(block, _collect_only_own_garbage)
            yield
    finally:
        if is_main:
            signal.signal(signal.SIGINT, previous or signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGINT)


def _collect_only_own_garbage(_: object) -> None:
    """Freeing the parent's would run its destructors: EnvPool's joins threads that a fork lacks, and crashes."""
    gc.freeze()
    gc.enable()


@contextmanager
def mapping_on_cores(function: Callable[[Any], Any], items: Iterable[Any], count: int) -> Iterator[Iterator[Any]]:
    """Yield the results, in order, from `count` forked processes which end with the block, or else from this one."""
    if count < 2 or not can_fork():
        yield map(function, items)
        return
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
    from multiprocessing import get_context

    pool = ProcessPoolExecutor(count, get_context("fork"), signal.signal, (signal.SIGINT, signal.SIG_IGN))
    try:
        with forking():
            results = pool.map(function, items, chunksize=4)
        yield results
    except BrokenProcessPool:
        raise FailureError("A worker process died, perhaps for lack of memory. Try fewer files at a time.") from None
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def safe_children() -> Iterator[None]:
    """Processes started in the block take no module, library or program from the current folder, a stranger's maybe.

    An empty or relative entry of a search path means that folder. Importing OpenCV leaves one in LD_LIBRARY_PATH.
    """
    before = {name: os.environ.get(name) for name in ("PYTHONSAFEPATH", *_SEARCH_PATHS)}
    os.environ["PYTHONSAFEPATH"] = "1"
    for name in _SEARCH_PATHS:
        if (value := before[name]) is not None or name == "LD_LIBRARY_PATH":
            folders = [folder for folder in (value or "").split(os.pathsep) if Path(folder).is_absolute()]
            os.environ[name] = os.pathsep.join(folders) or os.devnull
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

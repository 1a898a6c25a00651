"""Workers on this machine. Each job gets a process of its own, so a crash takes no other job with it."""

import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from zoo.cores import usable_cores
from zoo.notes import say
from zoo.sweeps.jobs import LOG, Job, Report
from zoo.sweeps.work import work

# Imported once by the server that forks the workers. torch's optimizers take seconds to import the last.
_PRELOADED = [__name__, "torch._dynamo"]


class LocalPool:
    def __init__(self, folder: Path, workers: int | None, threads: int) -> None:
        self.folder = folder
        self._size = workers or max(usable_cores() // threads, 1)
        self._running: dict[Any, tuple[Job, BaseProcess]] = {}
        can_fork = "forkserver" in multiprocessing.get_all_start_methods()
        self._context: Any = multiprocessing.get_context("forkserver" if can_fork else "spawn")
        if can_fork:
            self._context.set_forkserver_preload(_PRELOADED)

    def has_room(self) -> bool:
        return len(self._running) < self._size

    def start(self, job: Job) -> None:
        ours, theirs = self._context.Pipe(duplex=False)
        with theirs:
            process = self._context.Process(target=_worker, args=(job, self.folder / job.name, theirs))
            process.start()
            self._running[ours] = job, process

    def wait(self) -> tuple[Job, Report]:
        # The pipe alone would not show a death, since an env's subprocess may still hold its other end.
        ready = wait([*self._running, *(process.sentinel for _, process in self._running.values())])
        pipe = next(pipe for pipe, (_, process) in self._running.items() if pipe in ready or process.sentinel in ready)
        job, process = self._running[pipe]
        report = None
        with pipe, suppress(EOFError):
            report = pipe.recv() if pipe.poll() else None
        process.join()
        del self._running[pipe]
        return job, report or Report(f"its worker died with exit status {process.exitcode}", lost=True)

    def close(self) -> None:
        processes = [process for _, process in self._running.values()]
        try:
            if processes:
                say("Stopping: each run saves at the end of its rollout. Ctrl-C again stops at once.")
            for process in processes:
                process.terminate()
            for process in processes:
                process.join()
        finally:
            for process in processes:
                process.kill()


def _worker(job: Job, folder: Path, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the pool decides what follows
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / LOG).open("a") as log:  # simulators print from C
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    with suppress(KeyboardInterrupt, BrokenPipeError):
        pipe.send(work(job, folder))


def _stop_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGTERM)

"""Carrying out many jobs: skip the finished, keep the workers busy, and retry the job of one that is lost."""

import multiprocessing
import os
import signal
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Protocol

from zoo.cores import usable_cores
from zoo.errors import ZooError
from zoo.files import refuse_links, when_released
from zoo.notes import note, say
from zoo.sweeps.jobs import LOG, Job, Report, stored_score
from zoo.sweeps.work import work
from zoo.training.signals import leave_by

ATTEMPTS = 4  # at a job whose workers keep dying
# Imported once by the server that forks the workers. torch's optimizers take seconds to import the last.
_PRELOADED = [__name__, "torch._dynamo"]


class Pool(Protocol):
    """Workers that bring `folder / job.name` up to date, wherever they do the training."""

    folder: Path

    def has_room(self) -> bool: ...

    def start(self, job: Job) -> None: ...

    def wait(self) -> tuple[Job, Report]:
        """Block until one of the started jobs ends."""

    def close(self) -> None:
        """Have the jobs still under way save a resume point and stop."""


@dataclass(frozen=True)
class Outcome:
    score: dict[str, Any] | None = None
    error: str | None = None

    @property
    def reward(self) -> float | None:
        return self.score["mean_reward"] if self.score else None


@contextmanager
def open_pool(folder: Path, workers: int | None, ray: str | None, threads: int) -> Iterator[Pool]:
    """A pool of local processes, or of a Ray cluster's. Without a number of `workers`, it fills the cores."""
    if workers is not None and workers < 1:
        if workers != -1:
            raise ZooError("--jobs must be 1 or more. Leave it out to use every core.")
        workers = None
    if ray is None:
        pool: Pool = LocalPool(folder, workers, threads)
    else:
        from zoo.sweeps.ray_pool import RayPool

        pool = RayPool(folder, workers, threads, ray)
    try:
        with closing(pool), _sigterm_raises():
            yield pool
    except (KeyboardInterrupt, SystemExit):
        say(f"Stopped. What is done so far is saved in {folder}. To go on, run the same command again.")
        raise


def run_jobs(pool: Pool, jobs: Sequence[Job]) -> list[Outcome]:
    """Bring every job to its end, and return their outcomes in the same order."""
    refuse_links(pool.folder, [pool.folder / job.name / name for job in jobs for name in ("", LOG)])
    outcomes = {job.name: Outcome(score) for job in jobs if (score := stored_score(pool.folder / job.name, job.stop))}
    waiting = deque(job for job in jobs if job.name not in outcomes)
    attempts: Counter[str] = Counter()
    while len(outcomes) < len(jobs):
        while waiting and pool.has_room():
            attempts[waiting[0].name] += 1
            pool.start(waiting.popleft())
        job, report = pool.wait()
        for text in report.notes:
            note(text)
        if report.lost and attempts[job.name] < ATTEMPTS:
            say(f"{job.name}: {report.error}; trying again")
            waiting.appendleft(job)
            continue
        score = None if report.error else stored_score(pool.folder / job.name, job.stop)
        outcomes[job.name] = Outcome(score, report.error)
        how = f"reward {score['mean_reward']:,.2f} at step {score['num_timesteps']:,}" if score else "failed"
        say(f"[{len(outcomes)}/{len(jobs)}] {job.name}: {how}{f'. {report.error}' if report.error else ''}")
    return [outcomes[job.name] for job in jobs]


@contextmanager
def _sigterm_raises() -> Iterator[None]:
    """A scheduler's SIGTERM stops the workers as cleanly as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _frame: leave_by(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


class LocalPool:
    """Workers on this machine. Each job gets a process of its own, so a crash takes no other job with it."""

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
        ours, theirs = self._context.Pipe()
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
        with suppress(EOFError, OSError):
            report = pipe.recv() if pipe.poll() else None
        process.join()
        pipe.close()
        del self._running[pipe]
        return job, report or Report(f"its worker died with exit status {process.exitcode}", lost=True)

    def close(self) -> None:
        processes = [process for _, process in self._running.values()]
        try:
            for pipe in self._running:
                pipe.close()
            if processes:
                say("Stopping: each run saves at the end of its rollout. Ctrl-C again stops at once.")
            for process in processes:
                process.join()
        finally:
            for process in processes:
                process.kill()


def _worker(job: Job, folder: Path, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the pool decides what follows
    threading.Thread(target=_stop_when_closed, args=(pipe,), daemon=True).start()
    folder.mkdir(parents=True, exist_ok=True)
    with when_released(folder / LOG, lambda: (folder / LOG).open("a")) as log:  # simulators print from C
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    with suppress(KeyboardInterrupt):
        report = work(job, folder)
        with suppress(OSError):  # the pool has closed its end
            pipe.send(report)


def _stop_when_closed(pipe: Connection) -> None:
    """The pool closes its end to stop the run, and so does its death. A signal from outside would kill on Windows."""
    with suppress(EOFError, OSError):
        pipe.recv()
    signal.raise_signal(signal.SIGTERM)

"""Carrying out many jobs: skip the finished, keep the workers busy, and retry the job of one that is lost."""

import signal
import threading
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from zoo.errors import ZooError
from zoo.notes import note, say
from zoo.sweeps.jobs import Job, Report, stored_score
from zoo.sweeps.local_pool import LocalPool
from zoo.training.signals import leave_by

ATTEMPTS = 4  # at a job whose workers keep dying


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

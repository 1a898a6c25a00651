"""What a worker does with a job, on this machine or another: train or resume its run, then store its score."""

import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo.api import execute
from zoo.errors import ZooError
from zoo.notes import recording
from zoo.runs.folder import clear
from zoo.runs.layout import EVALUATIONS, resume_points
from zoo.sweeps.jobs import LOG, Job, Report, store_score
from zoo.training.callback import OnPoint
from zoo.training.options import Options, Request


def work(job: Job, folder: Path, on_point: OnPoint | None = None) -> Report:
    """Carry `job` out in `folder`. A failure is reported, not raised, and what is printed goes to the run's log."""
    folder.mkdir(parents=True, exist_ok=True)
    failure = None
    log = (folder / LOG).open("a", buffering=1, encoding="utf-8")
    with log, redirect_stdout(log), redirect_stderr(log), recording() as notes:
        try:
            _train(job, folder, on_point)
            store_score(folder, job.stop, _score(folder, job.stop))
        except Exception as error:
            traceback.print_exc()
            message = str(error) if isinstance(error, ZooError) else f"{type(error).__name__}: {error}"
            failure = message.partition("\n")[0]
    return Report(failure, notes=tuple(notes))


def _train(job: Job, folder: Path, on_point: OnPoint | None) -> None:
    points = resume_points(folder)
    if points and int(points[0].stem) >= job.stop:
        return
    request = Request(gym_packages=job.gym_packages, trust=job.trust, pause_at=job.stop)
    if points:
        request = replace(request, source=folder)
    else:
        clear(folder, keep=[LOG])  # of an attempt that died before its first resume point
        what: dict[str, Any] = {"seed": job.seed, "recipe": job.recipe, "env_kwargs": job.env_kwargs}
        request = replace(request, algo=job.algorithm, env=job.env, **what)
    execute(request, Options(**job.options, folder=folder, progress=False), on_point)


def _score(folder: Path, stop: int) -> dict[str, Any]:
    """The evaluation that closed the training up to `stop`. Periodic ones come before that step."""
    with np.load(folder / EVALUATIONS) as evaluations:
        row = np.flatnonzero(evaluations["timesteps"] >= stop)[0]
        reward = float(evaluations["results"][row].mean())
        if not np.isfinite(reward):
            raise ZooError(f"Its evaluation gave a reward of {reward}. Check the env's rewards.")
        return {
            "num_timesteps": int(evaluations["timesteps"][row]),
            "mean_reward": reward,
            "success_rate": float(evaluations["successes"][row].mean()) if "successes" in evaluations else None,
        }

"""What a worker does with a job, on this machine or another: train or resume its run, then store its score."""

import traceback
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo.api import execute
from zoo.errors import ZooError
from zoo.files import when_released
from zoo.notes import recording
from zoo.run_folder.folder import clear
from zoo.run_folder.layout import EVALUATIONS, finals, resume_points
from zoo.run_folder.logs import read_evaluations
from zoo.sweeps.jobs import LOG, Job, Report, store_score
from zoo.training.callback import OnPoint
from zoo.training.options import Options, Request


def work(job: Job, folder: Path, on_point: OnPoint | None = None) -> Report:
    """Carry `job` out in `folder`. A failure is reported, not raised, and what is printed goes to the run's log."""
    folder.mkdir(parents=True, exist_ok=True)
    failure = None
    log = when_released(folder / LOG, lambda: (folder / LOG).open("a", buffering=1, encoding="utf-8"))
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
    if int(points[0].stem) >= job.stop if points else finals(folder):  # `zoo runs --clean` leaves no point
        return
    # What is named again can't be replaced by whatever a point in the folder records.
    request = Request(job.algorithm, job.env, env_kwargs=job.env_kwargs, gym_packages=job.gym_packages, trust=job.trust)
    if points:
        request = replace(request, source=folder, pause_at=job.stop)
    else:
        clear(folder, keep=[LOG])  # of an attempt that died before its first resume point
        request = replace(request, seed=job.seed, recipe=job.recipe, pause_at=job.stop)
    execute(request, Options(**job.options, folder=folder, progress=False), on_point)


def _score(folder: Path, stop: int) -> dict[str, Any]:
    """The evaluation that closed the training up to `stop`. Periodic ones come before that step."""
    metrics = read_evaluations(folder / EVALUATIONS, "reward", "success")
    rows = np.flatnonzero(metrics["reward"].steps >= stop if "reward" in metrics else [])
    if not len(rows):
        raise ZooError(f"It has no evaluation at step {stop:,}. Delete {folder} to train it again.")
    means = {name: float(series.values[rows[0]]) for name, series in metrics.items()}
    if not np.isfinite(means["reward"]):
        raise ZooError(f"Its evaluation gave a reward of {means['reward']}. Check the env's rewards.")
    steps = int(metrics["reward"].steps[rows[0]])
    return {"num_timesteps": steps, "mean_reward": means["reward"], "success_rate": means.get("success")}

"""What a worker does with a job, on this machine or another: train or resume its run, then store its score."""

import shutil
import tempfile
import traceback
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from zoo.errors import ZooError
from zoo.notes import recording
from zoo.recipes.yaml_files import dump_yaml
from zoo.runs.folder import LOCK, env_name, locked, write_companions
from zoo.runs.layout import resume_points
from zoo.sweeps.jobs import LOG, Job, Report, store_score
from zoo.training.conductor import OnPoint
from zoo.training.continuation import prepare_continuation
from zoo.training.fresh import prepare_fresh
from zoo.training.loop import carry_out
from zoo.training.options import Options
from zoo.training.run import Run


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
    options = Options(**job.options, progress=False)
    with ExitStack() as stack:
        if points:
            run = prepare_continuation(stack, options, folder, gym_packages=job.gym_packages, trust=job.trust)
            if run.folder is None:
                raise ZooError(f"{job.name} can't go on in its own folder. Delete the folder to train it again.")
        else:
            run = _start(stack, options, job, folder)
        run.stop = job.stop
        carry_out(run, on_point)


def _start(stack: ExitStack, options: Options, job: Job, folder: Path) -> Run:
    stack.enter_context(locked(folder))
    for leftover in folder.iterdir():  # of an attempt that died before its first resume point
        if leftover.is_dir():
            shutil.rmtree(leftover)
        elif leftover.name not in (LOCK, LOG):
            leftover.unlink()
    with tempfile.TemporaryDirectory() as scratch:
        # As a file, the recipe stands alone; as overrides it would be laid over the shipped one.
        recipe = Path(scratch) / "recipe.yml"
        recipe.write_text(dump_yaml({job.env: job.recipe}), encoding="utf-8")
        what: dict[str, Any] = {"env_kwargs": job.env_kwargs, "gym_packages": job.gym_packages, "trust": job.trust}
        run = prepare_fresh(stack, options, job.algorithm, job.env, seed=job.seed, conf_file=recipe, **what)
    run.folder = folder
    write_companions(folder / env_name(job.env), run.manifest, run.options.lasting())
    return run


def _score(folder: Path, stop: int) -> dict[str, Any]:
    """The evaluation that closed the training up to `stop`. Periodic ones come before that step."""
    with np.load(folder / "evaluations.npz") as evaluations:
        row = np.flatnonzero(evaluations["timesteps"] >= stop)[0]
        reward = float(evaluations["results"][row].mean())
        if not np.isfinite(reward):
            raise ZooError(f"Its evaluation gave a reward of {reward}. Check the env's rewards.")
        return {
            "num_timesteps": int(evaluations["timesteps"][row]),
            "mean_reward": reward,
            "success_rate": float(evaluations["successes"][row].mean()) if "successes" in evaluations else None,
        }

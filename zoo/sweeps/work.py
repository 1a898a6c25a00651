"""What a worker does with a job, on this machine or another: train or resume its run, then store its score."""

import tempfile
import time
import traceback
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import ResultsWriter
from stable_baselines3.common.vec_env import VecEnv

from zoo.agents.global_state import fork_generators, seed_generators, torch_threads
from zoo.api import execute
from zoo.envs.build.vectorize import close_env
from zoo.envs.record.check import record_env
from zoo.errors import ZooError
from zoo.files import when_released
from zoo.notes import note, recording
from zoo.patching import set_until
from zoo.run_folder.folder import clear, is_locked, read_status
from zoo.run_folder.history import describe_run
from zoo.run_folder.layout import EVALUATIONS, finals, resume_points
from zoo.run_folder.logs import read_evaluations
from zoo.sweeps.jobs import LOG, Job, Report, describe_error, has_trained, store_score
from zoo.sweeps.shipping import unpacked
from zoo.training.callback import OnPoint
from zoo.training.description import weights_digest
from zoo.training.options import Options, Request
from zoo.training.prepare.build import user_callbacks
from zoo.training.rounds import learn_round

_SAVING_SECONDS = 120  # how long a worker of a killed sweep may take to save its run and leave


def work(job: Job, folder: Path, on_point: OnPoint | None = None) -> Report:
    """Carry `job` out in `folder`. A failure is reported, not raised, and what is printed goes to the run's log."""
    folder.mkdir(parents=True, exist_ok=True)
    failure, deadline = None, time.monotonic() + _SAVING_SECONDS
    while is_locked(folder) and time.monotonic() < deadline:
        time.sleep(0.1)
    log = when_released(folder / LOG, lambda: (folder / LOG).open("a", buffering=1, encoding="utf-8"))
    with log, redirect_stdout(log), redirect_stderr(log), recording() as notes:
        try:
            with torch_threads(job.options.get("num_threads")):
                _train(job, folder, on_point)
            store_score(folder, job.stop, _score(folder, job.stop))
        except Exception as error:
            traceback.print_exc()
            failure = describe_error(error)
    return Report(failure, notes=tuple(notes))


def _train(job: Job, folder: Path, on_point: OnPoint | None) -> None:
    points = resume_points(folder)
    is_done = int(points[0].stem) >= job.stop if points else finals(folder)  # `zoo runs --clean` leaves no point
    if (is_done or (finals(folder) and _has_ended(folder))) and not job.only_check:
        return
    if not (goes_on := points and has_trained(folder)):
        clear(folder, keep=[LOG])  # of an attempt that got nowhere
    options = Options(**job.options, folder=folder, progress=False)
    if job.function:
        with ExitStack() as stack:
            seed_generators(job.seed)  # for the script's unseeded generators
            (objects, spare), started = stack.enter_context(unpacked(job.function[0])), time.time_ns()
            (model, callbacks), eval_env = _build(stack, job, objects), objects["eval_env"]
            is_loaded = job.only_check and model.start_time < started  # training it here need not be repeatable
            if is_loaded and describe_run(folder).parent not in (None, weights_digest(model)):
                raise ZooError("it starts from another trained agent than they did")
            if eval_env is None and ((spec := record_env(model.get_env())).gaps or ":" in spec.id):
                eval_env = _second_env(stack, job, spare)
            request = Request(callback=callbacks, eval_env=eval_env, pause_at=job.stop, is_check=job.only_check)
            learn_round(model, job.recipe["n_timesteps"], request, replace(options, device="auto"), {}, False, on_point)
        return
    # What is named again can't be replaced by whatever a point in the folder records.
    request = Request(job.algorithm, job.env, env_kwargs=job.env_kwargs, gym_packages=job.gym_packages, trust=job.trust)
    request = replace(request, source=folder) if goes_on else replace(request, seed=job.seed, recipe=job.recipe)
    execute(replace(request, pause_at=job.stop), options, on_point)


def _build(stack: ExitStack, job: Job, objects: dict[str, Any]) -> tuple[Any, Any]:
    """The model and its callbacks. SB3 seeds a model before it draws the weights, and there it gets the run's seed."""
    stock = BaseAlgorithm.set_random_seed

    def set_random_seed(model: BaseAlgorithm, seed: int | None = None) -> None:
        if seed != job.seed:
            note("make_model doesn't pass its seed on to the model, so each model gets its run's seed all the same")
        model.seed = job.seed
        stock(model, job.seed)

    assert job.function is not None
    seed_generators(job.seed)
    with ExitStack() as undo:
        set_until(undo, BaseAlgorithm, "set_random_seed", set_random_seed)
        model = objects["make_model"](*job.function[1], **job.function[2], **objects["values"])
    callbacks = objects["callback"]
    if isinstance(model, tuple) and len(model) == 2 and not isinstance(model[1], gym.Env | VecEnv):
        model, callbacks = model[0], [*user_callbacks(callbacks), *user_callbacks(model[1])]
    if not isinstance(model, BaseAlgorithm) or model.env is None:
        raise ZooError(f"make_model must return an SB3 model that has an env, not {model!r:.80}.")
    if model.seed != job.seed:
        raise ZooError("make_model must build a new model each time, or all seeds would start from the same weights.")
    stack.callback(close_env, model.env)
    return model, callbacks


def _second_env(stack: ExitStack, job: Job, objects: dict[str, Any]) -> VecEnv:
    """To score on, where no id gives the env. Its Monitors must not write into the files of the training env's."""
    stock, scratch = ResultsWriter.__init__, stack.enter_context(tempfile.TemporaryDirectory(prefix="zoo-"))
    with fork_generators(job.seed), ExitStack() as undo:
        set_until(undo, ResultsWriter, "__init__", lambda self, _, **others: stock(self, scratch, **others))
        return _build(stack, job, objects)[0].get_env()


def _has_ended(folder: Path) -> bool:
    """A callback may end a run before its last step."""
    return read_status(folder).get("state") == "finished"


def _score(folder: Path, stop: int) -> dict[str, Any]:
    """The evaluation that closed the training up to `stop`. Periodic ones come before that step."""
    metrics = read_evaluations(folder / EVALUATIONS, "reward", "success")
    rows = np.flatnonzero(metrics["reward"].steps >= stop if "reward" in metrics else [])
    if not len(rows) and "reward" in metrics and _has_ended(folder):
        rows = np.arange(len(metrics["reward"].steps))[-1:]
    if not len(rows):
        raise ZooError(f"It has no evaluation at step {stop:,}. Delete {folder} to train it again.")
    means = {name: float(series.values[rows[0]]) for name, series in metrics.items()}
    if not np.isfinite(means["reward"]):
        raise ZooError(f"Its evaluation gave a reward of {means['reward']}. Check the env's rewards.")
    steps = int(metrics["reward"].steps[rows[0]])
    return {"num_timesteps": steps, "mean_reward": means["reward"], "success_rate": means.get("success")}

"""Carrying a run out: its folder, its engine, SB3's `learn`, and what to say when that ends early."""

import errno
import shlex
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_contrib import ARS
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from zoo.errors import FailureError
from zoo.fast.engine import use_engine
from zoo.notes import note, recording, say
from zoo.runs.folder import claim_folder, env_name, locked, write_companions
from zoo.training import state
from zoo.training.callbacks import user_callbacks
from zoo.training.conductor import Conductor, OnPoint, StopError
from zoo.training.run import Run


def carry_out(run: Run, on_point: OnPoint | None = None) -> dict[str, Any]:
    """Train `run` to its stop, and return what `--json` prints."""
    model, options = run.model, run.options
    callbacks = user_callbacks(run)
    with ExitStack() as stack:
        engine = stack.enter_context(use_engine(model, options.engine or "auto", options.threads))
        folder = run.folder
        if folder is None:
            folder = claim_folder(Path(options.log_folder) / run.algorithm.name, env_name(run.setup.id))
            stack.enter_context(locked(folder))
        conductor = Conductor(run, folder, callbacks, stack, on_point)
        span = f"from step {model.num_timesteps:,} to" if model.num_timesteps else "to step"
        how = f"seed {run.manifest.seed}, {engine} engine"
        say(f"Training {run.algorithm.name} on {run.setup.id} {span} {run.stop:,} ({how}) in {folder}")
        try:
            _learn(run, conductor)
            conductor.finish()
        except BaseException as error:
            _explain(error, run, conductor)
            raise
    return {
        "run": str(folder),
        "checkpoint": str(conductor.final),
        "algorithm": run.algorithm.name,
        "env": run.setup.id,
        "num_timesteps": model.num_timesteps,
        "seed": run.manifest.seed,
        "engine": engine,
        "seconds": round(conductor.journal.seconds, 1),
        "evaluation": conductor.examiner.latest,
    }


def _learn(run: Run, conductor: Conductor) -> None:
    model = run.model
    extra = {}
    if run.algorithm.masked and not is_masking_supported(run.venv):
        note(f"{run.setup.id} has no action_masks(), so every action is allowed")
        extra["use_masking"] = False
    with recording() as notes:
        run.manifest = replace(run.manifest, notes=tuple(dict.fromkeys([*run.manifest.notes, *notes])))
    if run.folder is None:
        write_companions(conductor.folder / env_name(run.setup.id), run.manifest, run.options.lasting())

    # Reset the envs where they need it, so that the run has a resume point before its first step.
    remaining = run.horizon - model.num_timesteps
    model._setup_learn(remaining, None, reset_num_timesteps=False)
    if run.chance:
        state.restore_chance(model, run.chance)
    conductor.chance = state.capture_chance(model)
    if run.folder is None:
        conductor.write_point()

    callback = CallbackList([conductor, *conductor.callbacks]) if conductor.callbacks else conductor
    try:
        if isinstance(model, ARS):
            _learn_ars(model, run, conductor, callback)
        else:
            model.learn(remaining, callback, log_interval=None, reset_num_timesteps=False, **extra)  # type: ignore[arg-type]
            conductor.draw_noise()  # as SB3 would have before the last point, had the run been longer
    except StopError:
        callback.on_training_end()
    finally:
        if conductor.bar:
            conductor.bar.close()


def _learn_ars(model: ARS, run: Run, conductor: Conductor, callback: BaseCallback) -> None:
    """ARS's own loop miscounts its schedules when continued, and draws its noise before a callback can save."""
    callback.init_callback(model)
    callback.on_training_start({"self": model, "total_timesteps": run.horizon}, {})
    while True:
        conductor.between_rollouts()
        model._update_current_progress_remaining(model.num_timesteps, run.horizon)
        model._do_one_update(callback, None)


def _explain(error: BaseException, run: Run, conductor: Conductor) -> None:
    """Say how to go on after `error`, and raise a clearer error where there is one."""
    with suppress(OSError):
        conductor.journal.monitor.flush()
    command = shlex.join(["zoo", "resume", str(conductor.folder), *run.resume_flags])
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise FailureError(
            f"Can't write in {conductor.folder}: {error.strerror}. The last resume point is intact. "
            f"Free some space, then run: {command}"
        ) from error
    if isinstance(error, Exception) and (report := conductor.guard.diagnose(error)):
        raise FailureError(
            f"{report}\nNo checkpoint was replaced. To go on from the last good one: {command}"
        ) from error
    say(f"Stopped at step {run.model.num_timesteps:,}. To go on: {command}")

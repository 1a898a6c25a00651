"""The one way to train: a live model and a folder. However a run was prepared, it is carried out here."""

import errno
import shlex
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_contrib import ARS
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from zoo.errors import FailureError, ZooError
from zoo.fast.engine import use_engine
from zoo.notes import note, recording, say
from zoo.recipes.names import is_allowed
from zoo.recipes.parse import names_in
from zoo.runs.folder import RunFolder, claim_folder, env_name, locked, write_companions
from zoo.training.callback import OnPoint, RunCallback, StopError
from zoo.training.resume import state
from zoo.training.run import Run


def learn_run(run: Run, on_point: OnPoint | None = None) -> dict[str, Any]:
    """Train `run` to its stop, publish it on request, and return what `--json` prints."""
    model, options = run.model, run.options
    with ExitStack() as stack:
        if options.push_to:
            from zoo.publishing.uploader import Uploader

            uploader = stack.enter_context(closing(Uploader(options.push_to, options.private)))
            uploader.check(run.manifest)
            on_point = uploader.offer
        engine = stack.enter_context(use_engine(model, options.engine or "auto", options.threads))
        if run.algorithm.masked and not is_masking_supported(run.venv):
            note(f"{run.setup.id} has no action_masks(), so every action is allowed")
        with recording() as notes:
            run = replace(
                run, manifest=replace(run.manifest, notes=tuple(dict.fromkeys([*run.manifest.notes, *notes])))
            )
        folder = _open_folder(run, stack)
        callback = RunCallback(run, folder, stack, on_point)
        span = f"from step {model.num_timesteps:,} to" if model.num_timesteps else "to step"
        how = f"seed {run.manifest.seed}, {engine} engine"
        say(f"Training {run.algorithm.name} on {run.setup.id} {span} {run.stop:,} ({how}) in {folder.path}")
        try:
            _learn(run, callback)
            callback.finish()
        except BaseException as error:
            _explain(error, run, callback)
            raise
    return {
        "run": str(folder.path),
        "checkpoint": str(folder.final),
        "algorithm": run.algorithm.name,
        "env": run.setup.id,
        "num_timesteps": model.num_timesteps,
        "seed": run.manifest.seed,
        "engine": engine,
        "seconds": round(callback.logs.seconds, 1),
        "evaluation": callback.evaluator.latest,
        **({"push": _publish(run, folder.path, options.push_to)} if options.push_to else {}),
    }


def _open_folder(run: Run, stack: ExitStack) -> RunFolder:
    name, options = env_name(run.setup.id), run.options
    path = options.folder or claim_folder(Path(options.log_folder) / run.algorithm.name, name)
    folder = RunFolder(Path(path), name)
    if not run.in_place:
        stack.enter_context(locked(folder.path))
        write_companions(folder.settings, run.manifest, options.lasting())
    return folder


def _learn(run: Run, ours: RunCallback) -> None:
    model = run.model
    extra = {"use_masking": is_masking_supported(run.venv)} if run.algorithm.masked else {}
    # Reset the envs where they need it, so that the run has a resume point before its first step.
    remaining = run.horizon - model.num_timesteps
    model._setup_learn(remaining, None, reset_num_timesteps=False)
    if run.rng_state:
        state.restore_rng_state(model, run.rng_state)
    ours.rng_state = state.capture_rng_state(model)
    if not run.in_place:
        ours.write_point()

    callback = CallbackList([ours, *run.callbacks]) if run.callbacks else ours
    try:
        if isinstance(model, ARS):
            _learn_ars(model, run, ours, callback)
        else:
            model.learn(remaining, callback, log_interval=None, reset_num_timesteps=False, **extra)  # type: ignore[arg-type]
            ours.draw_noise()  # as SB3 would have before the last point, had the run been longer
    except StopError:
        callback.on_training_end()
    finally:
        if ours.bar:
            ours.bar.close()


def _learn_ars(model: ARS, run: Run, ours: RunCallback, callback: BaseCallback) -> None:
    """ARS's own loop miscounts its schedules when continued, and draws its noise before a callback can save."""
    callback.init_callback(model)
    callback.on_training_start({"self": model, "total_timesteps": run.horizon}, {})
    while True:
        ours.between_rollouts()
        model._update_current_progress_remaining(model.num_timesteps, run.horizon)
        model._do_one_update(callback, None)


def _explain(error: BaseException, run: Run, callback: RunCallback) -> None:
    """Say how to go on after `error`, and raise a clearer error where there is one."""
    with suppress(OSError):
        callback.logs.monitor.flush()
    folder, options = callback.folder.path, run.options
    flags = ["--device", options.device] * (options.device != "auto")
    flags += ["--push-to", options.push_to, *["--private"] * options.private] if options.push_to else []
    command = shlex.join(["zoo", "resume", str(folder), *_trust_flags(run), *flags])
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise FailureError(
            f"Can't write in {folder}: {error.strerror}. The last resume point is intact. "
            f"Free some space, then run: {command}"
        ) from error
    if isinstance(error, Exception) and (report := callback.guard.diagnose(error)):
        raise FailureError(
            f"{report}\nNo checkpoint was replaced. To go on from the last good one: {command}"
        ) from error
    say(f"Stopped at step {run.model.num_timesteps:,}. To go on: {command}")


def _trust_flags(run: Run) -> list[str]:
    """The user's own code has to be named again to any later command, since the run folder may travel."""
    names = [name for name in names_in(run.manifest.recipe) if not is_allowed(name)]
    return [word for name in (*run.setup.packages, *names) for word in ("--trust", name)]


def _publish(run: Run, folder: Path, repo_id: str) -> dict[str, Any] | None:
    from zoo.publishing.push import push

    private = run.options.private
    try:
        return push(folder, repo_id, private=private, gym_packages=run.setup.packages, trust=run.setup.trust.names)
    except ZooError as error:
        command = shlex.join(["zoo", "push", str(folder), repo_id, *_trust_flags(run), *["--private"] * private])
        message = f"The run is finished and saved in {folder}, but not pushed. {error} To push it, run: {command}"
        if not isinstance(error, FailureError):
            raise ZooError(message) from error
        say(f"note: {message}")
        return None

"""The one way to train: a live model and a folder. However a run was prepared, it is carried out here."""

import errno
import inspect
import shlex
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_contrib import ARS
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger

from zoo.agents.checks import store_normalized_as_floats
from zoo.envs.vec.serial import lean_stepping
from zoo.errors import FailureError, ZooError
from zoo.fast.engine import use_engine
from zoo.notes import note, recording, say
from zoo.patching import patched
from zoo.run_folder.folder import RunFolder, read_status, write_status
from zoo.training.callback import OnPoint, RunCallback, StopError, WithUserCallbacks
from zoo.training.opening import open_folder
from zoo.training.resume import state
from zoo.training.run import Run
from zoo.training.signals import lasting_output, leave_by


def learn_run(run: Run, on_point: OnPoint | None = None) -> dict[str, Any]:
    """Train `run` to its stop, publish it on request, and return what `--json` prints."""
    with lasting_output():
        result = _restore_result(run) if run.script and run.script.is_done else _train(run, on_point)
        if run.options.push_to:
            result["push"] = _publish(run, Path(result["run"]), run.options.push_to)
    return result


def _train(run: Run, on_point: OnPoint | None) -> dict[str, Any]:
    model, options = run.model, run.options
    with ExitStack() as stack:
        uploader = None
        if options.push_to:
            from zoo.publishing.uploader import Uploader

            uploader = stack.enter_context(closing(Uploader(options.push_to, options.private)))
            uploader.check(run.manifest)
        store_normalized_as_floats(model)
        stack.enter_context(lean_stepping(run.venv))
        engine = stack.enter_context(use_engine(model, options.engine or "auto", options.threads))
        if run.algorithm.masked and not is_masking_supported(run.venv):
            note(f"{run.spec.id} has no action_masks(), so every action is allowed")
        run = _with_notes(run)
        folder = open_folder(run, stack)
        callback = RunCallback(run, folder, stack, uploader.offer if uploader else on_point)
        span = f"from step {run.first_step:,} to" if run.first_step else "to step"
        how = [f"seed {run.manifest.seed}"] * (run.manifest.seed is not None) + [f"{engine} engine"]
        say(f"Training {run.algorithm.name} on {run.spec.name} {span} {run.stop:,} ({', '.join(how)}) in {folder.path}")
        try:
            _learn(run, callback)
            callback.finish()
        except BaseException as error:
            _explain(error, run, callback)
            raise
        if callback.signals and run.from_script:  # it came during the last rollout, and the script must still end
            leave_by(callback.signals[0])
        if model.num_timesteps <= (warm_up := getattr(model, "learning_starts", -1)):
            note(f"the agent has made no update, since learning_starts is {warm_up:,}. Train longer, or lower that.")
        if uploader:
            uploader.close(finished=True)
    return {
        "run": str(folder.path),
        "checkpoint": str(folder.final),
        "algorithm": run.algorithm.name,
        "env": run.spec.id,
        "num_timesteps": model.num_timesteps,
        "seed": run.manifest.seed,
        "engine": engine,
        "seconds": round(callback.logs.seconds, 1),
        "evaluation": callback.evaluator.latest,
    }


def _restore_result(run: Run) -> dict[str, Any]:
    """A script's run has all its steps already, so its model only gets the state that it ended with."""
    assert run.restore and run.rng_state
    model = run.model
    silent = {} if model._custom_logger else {"_logger": Logger(None, []), "_custom_logger": True}
    with patched(model, **silent):  # or SB3 would start another TensorBoard run
        model._setup_learn(0, None, reset_num_timesteps=False)
        run.restore()
    vars(model).setdefault("_logger", Logger(None, []))
    state.restore_rng_state(model, run.rng_state)
    say(f"{run.options.folder} is at step {model.num_timesteps:,} already, and the model is restored from it.")
    if model.num_timesteps < run.horizon:
        say("A callback or a goal ended that run. To train on, ask for more steps than it was given.")
    return {"run": str(run.options.folder)}


def _with_notes(run: Run) -> Run:
    with recording() as notes:
        return replace(run, manifest=replace(run.manifest, notes=tuple(dict.fromkeys([*run.manifest.notes, *notes]))))


def _learn(run: Run, ours: RunCallback) -> None:
    """Start as the run first did, then put its resume point back, over whatever starting has changed."""
    model = run.model
    arguments = {"log_interval": ours.logs.interval, "reset_num_timesteps": False}
    if run.algorithm.masked:
        arguments["use_masking"] = is_masking_supported(run.venv)
    callback = WithUserCallbacks(ours, run.callbacks) if run.callbacks else ours
    variables, undo = {"self": model, "total_timesteps": run.horizon, "callback": callback, **arguments}, ExitStack()

    def set_up(_steps: int, given: Any = None, *_: Any, **__: Any) -> tuple[int, BaseCallback]:
        """In place of SB3's, so that it comes after all that a subclass's `learn` does first."""
        undo.close()
        resets = bool(run.script and run.script.resets_counters)
        model._setup_learn(run.horizon - (0 if resets else model.num_timesteps), None, reset_num_timesteps=resets)
        if isinstance(callback, WithUserCallbacks):
            callback.start_users(variables)
        if run.restore:
            run.restore()
        model._total_timesteps = run.horizon
        return run.horizon, model._init_callback(given)

    parameters = inspect.signature(model.learn).parameters  # a subclass's may take fewer
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    arguments = {name: value for name, value in arguments.items() if takes_all or name in parameters}
    try:
        if isinstance(model, ARS):
            _learn_ars(model, run, ours, set_up(0, callback)[1])
        else:
            with undo:
                undo.enter_context(patched(model, _setup_learn=set_up))
                model.learn(run.horizon - run.first_step, callback=callback, **arguments)  # type: ignore[arg-type]
    except StopError:
        callback.on_training_end()
    finally:
        if ours.bar:
            ours.bar.close()


def _learn_ars(model: ARS, run: Run, ours: RunCallback, callback: BaseCallback) -> None:
    """ARS's own loop miscounts its schedules when continued, and draws its noise before a callback can save."""
    callback.on_training_start({"self": model, "total_timesteps": run.horizon}, {})
    while True:
        ours.between_rollouts()
        model._update_current_progress_remaining(model.num_timesteps, run.horizon)
        model._do_one_update(callback, None)


def _explain(error: BaseException, run: Run, callback: RunCallback) -> None:
    """Say how to go on after `error`, and raise a clearer error where there is one."""
    with suppress(OSError):
        callback.logs.flush()
    folder, way_on = callback.folder.path, _way_on(run, callback.folder)
    clearer = None
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        clearer = (
            f"Can't write in {folder}: {error.strerror}. The last resume point is intact. "
            f"Free some space, and then go on: {way_on}"
        )
    elif isinstance(error, Exception) and (report := callback.guard.diagnose(error)):
        clearer = f"{report}\nNo checkpoint was replaced. To go on from the last good one: {way_on}"
    if isinstance(error, Exception):
        callback.write_status("failed", (clearer or f"{type(error).__name__}: {error}").partition("\n")[0][:300])
    else:
        callback.write_status("stopped")
    if clearer:
        raise FailureError(clearer) from error
    say(f"Stopped at step {run.model.num_timesteps:,}. To go on: {way_on}")


def _way_on(run: Run, folder: RunFolder) -> str:
    options = run.options
    if run.from_script:
        return "run this again" + ("." if options.folder else f" with folder={str(folder.path)!r}.")
    flags = ["--device", options.device] * (options.device != "auto")
    flags += ["--push-to", options.push_to, *["--private"] * options.private] if options.push_to else []
    return shlex.join(["zoo", "resume", str(folder.path), *flags])


def _publish(run: Run, folder: Path, repo_id: str) -> dict[str, Any] | None:
    from zoo.publishing.push import push

    status, private = read_status(folder), run.options.private
    if run.script and run.script.is_done and status.get("pushed_to") == repo_id:
        return None
    env: Any = run.eval_spec and run.eval_spec.target
    if env is None:
        env = run.venv if run.from_script and (run.spec.gaps or ":" in run.spec.id) else run.spec.target
    try:
        pushed = push(folder, repo_id, private=private, env=env, trust=run.spec.trust.names)
    except ZooError as error:
        command = shlex.join(["zoo", "push", str(folder), repo_id, *["--private"] * private])
        remedy = "run this again." if run.from_script and run.options.folder else f"run: {command}"
        message = f"The run is finished and saved in {folder}, but not pushed. {error} To push it, {remedy}"
        raise (FailureError if isinstance(error, FailureError) else ZooError)(message) from error
    write_status(folder, status | {"pushed_to": repo_id})
    return pushed

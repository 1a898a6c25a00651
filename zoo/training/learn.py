"""The one way to train: a live model and a folder. However a run was prepared, it is carried out here."""

import errno
import inspect
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from sb3_contrib import ARS
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from zoo.agents.checks import store_normalized_as_floats
from zoo.agents.describe import NO_MASKS
from zoo.envs.vec.serial import lean_stepping
from zoo.envs.vec.workers import ended_worker
from zoo.errors import FailureError
from zoo.fast.engine import use_engine
from zoo.notes import note, say
from zoo.patching import patched
from zoo.run_folder.folder import RunFolder
from zoo.state.restore import OtherSettingsError, explain, restore
from zoo.training.callback import OnPoint, RunCallback, StopError
from zoo.training.delivery import Delivery
from zoo.training.description import mismatch
from zoo.training.logger import finished_logger
from zoo.training.opening import open_folder
from zoo.training.run import Run
from zoo.training.signals import lasting_output, leave_by


def learn_run(
    run: Run,
    on_point: OnPoint | None = None,
    on_start: Callable[[RunCallback], None] | None = None,
    delivery: Delivery | None = None,
) -> dict[str, Any]:
    """Train `run` to its stop, and return what `--json` prints. Whoever passes a `delivery` ends its round."""
    is_whole_run, delivery = delivery is None, delivery or Delivery()
    with lasting_output():
        try:
            delivery.begin_round(run)
            result = _train(run, delivery.offer if run.options.push_to else on_point, on_start, delivery)
        except BaseException:
            delivery.abandon()
            raise
        pushed = delivery.end_round(run, Path(result["run"])) if is_whole_run else None
    return result | ({"push": pushed} if run.options.push_to else {})


def _train(
    run: Run, on_point: OnPoint | None, on_start: Callable[[RunCallback], None] | None, delivery: Delivery
) -> dict[str, Any]:
    model, options = run.model, run.options
    with ExitStack() as stack:
        store_normalized_as_floats(model)
        stack.enter_context(lean_stepping(run.venv))
        engine = stack.enter_context(use_engine(model, options.engine or "auto", options.threads))
        if _lacks_masks(run):
            note(f"{run.spec.id} {NO_MASKS}")
        folder = open_folder(run, stack)
        callback = RunCallback(run, folder, stack, on_point, delivery.tracker(run, folder.path))
        if on_start:
            on_start(callback)
        first, last = run.first_step + run.step_offset, run.stop + run.step_offset
        span = f"from step {first:,} to" if first else "to step"
        how = [f"seed {run.manifest.seed}"] * (run.manifest.seed is not None) + [f"{engine} engine"]
        say(f"Training {run.algorithm.name} on {run.spec.name} {span} {last:,} ({', '.join(how)}) in {folder.path}")
        try:
            _learn(run, callback)
            callback.finish()
        except BaseException as error:
            _explain(error, run, callback)
            raise
        if callback.signals and run.script:  # it came during the last rollout, and the script must still end
            leave_by(callback.signals[0])
        if isinstance(model, OffPolicyAlgorithm) and model.num_timesteps <= (warm_up := model.learning_starts):
            note(f"the agent has made no update, since learning_starts is {warm_up:,}. Train longer, or lower that.")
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


def restore_finished(run: Run, is_check: bool) -> Path:
    """A script's round has all its steps already, so its objects only get the state that it ended with."""
    assert run.resumption and run.round and run.options.folder
    model, folder = run.model, Path(run.options.folder)
    if not model._custom_logger:
        model._logger = finished_logger(run, folder)
    if not run.resumption.point["objects"]:  # which would bring back all that this sets up
        with patched(model, _custom_logger=True):
            model._setup_learn(0, None, reset_num_timesteps=False)
    try:
        outcome = restore(run.live, run.resumption)
    except OtherSettingsError as error:
        raise mismatch(folder, list(error.args), run.round.index) from None
    if not is_check:
        explain(outcome)
    elif edited := dict.fromkeys(outcome.report.edited):
        raise mismatch(folder, [f"{name} has another value now" for name in edited], run.round.index)
    elif redrawn := ", ".join(list(dict.fromkeys(outcome.report.redrawn))[:3]):
        note(f"{redrawn} had other numbers in {folder}. Unless those are random, choose a new folder")
    model.start_time = time.time_ns()
    which = f"Round {run.round.index + 1} of {folder} has reached" if run.round.index else f"{folder} is at"
    say(f"{which} step {run.steps:,} already, and the model is restored from it.")
    if model.num_timesteps < run.horizon:
        say("A callback or a goal ended it. To train on, ask for more steps than it was given.")
    return folder


def _lacks_masks(run: Run) -> bool:
    """A script says `use_masking=False` itself, or gets SB3's error."""
    return run.algorithm.masked and not run.script and not is_masking_supported(run.venv)


def _arguments(run: Run, ours: RunCallback) -> dict[str, Any]:
    """For `model.learn`: a script's own, and as few more as will do."""
    given = run.script.arguments if run.script else {}
    changes: dict[str, Any] = {"use_masking": False} if _lacks_masks(run) else {}
    if not run.script or run.script.is_interrupted:
        changes["reset_num_timesteps"] = False
    if not run.script or ours.logs.interval_to_pass != ours.logs.sb3s_interval():
        changes["log_interval"] = ours.logs.interval_to_pass
    parameters = inspect.signature(run.model.learn).parameters  # a subclass's may take fewer
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    callback = run.script.callback if run.script else list(run.live.callbacks) or None
    return {"callback": callback, **given, **{k: v for k, v in changes.items() if takes_all or k in parameters}}


def _learn(run: Run, ours: RunCallback) -> None:
    """Call the model's own `learn`, with our callback in front of the user's and a pause before each rollout."""
    model, normalize = run.model, run.model.get_vec_normalize_env()
    rollout_method = "_do_one_update" if isinstance(model, ARS) else "collect_rollouts"
    stock_set_up, stock_rollout = model._setup_learn, getattr(model, rollout_method)

    def set_up(*args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        with ExitStack() as stack:
            stack.enter_context(patched(model, _custom_logger=True))  # the run has set the logger up
            if normalize and run.resumption and not ours.has_started:  # a reset must not count in the statistics
                stack.enter_context(patched(normalize, training=False))
            total, users = stock_set_up(*args, **kwargs)
        return ours.set_up(total, users), ours

    def rollout(*args: Any, **kwargs: Any) -> Any:
        ours.between_rollouts()
        return stock_rollout(*args, **kwargs)

    # ARS's schedules go by this number, and not by the total that `_setup_learn` returns.
    steps = run.horizon - (0 if isinstance(model, ARS) and not run.script else run.start_steps)
    try:
        with patched(model, _setup_learn=set_up, **{rollout_method: rollout}):
            model.learn(steps, **_arguments(run, ours))
    except StopError:
        ours.on_training_end()
    finally:
        if ours.bar:
            ours.bar.close()


def _explain(error: BaseException, run: Run, callback: RunCallback) -> None:
    """Say how to go on after `error`, and raise a clearer error where there is one."""
    with suppress(OSError):
        callback.logs.flush()
    folder, remedy = callback.folder.path, _how_to_go_on(run, callback.folder)
    clearer = None
    if isinstance(error, OtherSettingsError):
        callback.write_status("stopped", steps=run.first_step)
        raise mismatch(folder, list(error.args), run.round.index if run.round else 0) from None
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        clearer = (
            f"Can't write in {folder}: {error.strerror}. The last resume point is intact. "
            f"Free some space, and then go on: {remedy}"
        )
    elif isinstance(error, EOFError | ConnectionError) and (end := ended_worker(run.venv)):
        clearer = f"A process that steps the envs {end}. The last resume point is intact. To go on: {remedy}"
    elif isinstance(error, Exception) and (report := callback.guard.diagnose(error)):
        clearer = f"{report}\nNo checkpoint was replaced. To go on from the last good one: {remedy}"
    if isinstance(error, Exception):
        callback.write_status("failed", (clearer or f"{type(error).__name__}: {error}").partition("\n")[0][:300])
    else:
        callback.write_status("stopped")
    if clearer:
        raise FailureError(clearer) from error
    say(f"Stopped at step {run.steps:,}. To go on: {remedy}")


def _how_to_go_on(run: Run, folder: RunFolder) -> str:
    options = run.options
    if run.script:
        return "run this again" + ("." if options.folder else f" with folder={str(folder.path)!r}.")
    flags = ["--device", options.device] * (options.device != "auto")
    flags += ["--push-to", options.push_to, *["--private"] * options.private] if options.push_to else []
    return shlex.join(["zoo", "resume", str(folder.path), *flags])

"""Carrying a run out: SB3 learns, and one callback does everything around it."""

import errno
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sb3_contrib import ARS
from sb3_contrib.common.maskable.utils import is_masking_supported
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from zoo.agents.save import save_model
from zoo.envs.statistics import statistics_of, write_vecnormalize
from zoo.errors import FailureError
from zoo.fast.engine import use_engine
from zoo.files import atomic
from zoo.notes import note, recording, say
from zoo.training import state
from zoo.training.callbacks import callback_counters, user_callbacks
from zoo.training.examiner import Examiner
from zoo.training.folder import claim_folder, env_name, locked, write_companions
from zoo.training.guard import Guard
from zoo.training.journal import Journal
from zoo.training.points import KEPT, write_point
from zoo.training.progress import ProgressBar
from zoo.training.run import Run
from zoo.training.signals import deferred_signals, leave_by

POINT_SECONDS = 120.0  # between resume points, unless that would cost too much
POINT_SHARE = 0.02  # of the run's time, at most

OnPoint = Callable[[Path], None]


class _StopError(Exception):
    """Ends `learn` between an update and the next rollout, where SB3 offers no way out."""


class _Every:
    """Tells when the step counter has passed a multiple of `period`. It needs no state but the counter."""

    def __init__(self, period: int | None, steps: int) -> None:
        self.period = period if period and period > 0 else None
        self.next = float("inf") if self.period is None else 0
        self.passed(steps)

    def passed(self, steps: int) -> bool:
        if self.period is None or steps < self.next:
            return False
        self.next = (steps // self.period + 1) * self.period
        return True


class _Conductor(BaseCallback):
    """Evaluates and saves on the step, and logs, guards and writes resume points between rollouts."""

    def __init__(
        self, run: Run, folder: Path, callbacks: list[BaseCallback], stack: ExitStack, on_point: OnPoint | None
    ) -> None:
        super().__init__()
        self.run, self.folder, self.model, self.on_point = run, folder, run.model, on_point
        self.callbacks = callbacks
        self.signals = stack.enter_context(deferred_signals())
        self.journal = stack.enter_context(closing(Journal(run, folder, run.books.get("journal"))))
        self.examiner = stack.enter_context(closing(Examiner(run, folder, self.save, run.books.get("evaluations"))))
        self.guard = Guard(run.model)
        self.bar: ProgressBar | None = None

        steps, options = run.model.num_timesteps, run.options
        self.evaluations = _Every(options.eval_freq, steps)
        self.checkpoints = _Every(options.save_freq, steps)
        self.videos = _Every(options.video_freq, steps)
        self.rows = _Every(min(max((run.horizon - run.start_steps) // 200, 100), 10_000), steps)
        self.row_due = self.point_due = False
        self.point_time = time.monotonic() + POINT_SECONDS
        self.chance: dict[str, Any] | None = None  # to restore once `learn` is under way

    def _on_training_start(self) -> None:
        self.journal.start_clock()
        self.bar = ProgressBar(self.model, self.run.start_steps, self.run.stop, self.run.options.progress)

    def _on_step(self) -> bool:
        steps = self.model.num_timesteps
        if self.bar:
            self.bar.tick()
        if steps < self.run.stop and self.evaluations.passed(steps):  # the last one follows the last update
            with self.journal.aside():
                self.evaluate()
        if self.checkpoints.passed(steps):
            with self.journal.aside():
                self.save(self.folder / f"rl_model_{steps}_steps.zip")
            self.point_due = True
        if self.videos.passed(steps):
            with self.journal.aside():
                self.examiner.film()
        return True

    def _on_rollout_start(self) -> None:
        if not isinstance(self.model, ARS):
            self.between_rollouts()
        self.journal.begin_acting()

    def _on_rollout_end(self) -> None:
        self.journal.end_acting()

    def between_rollouts(self) -> None:
        if self.chance is not None:
            state.restore_chance(self.model, self.chance)
            self.chance = None
        if self.model.num_timesteps >= self.run.stop:
            raise _StopError
        self.guard.check_update()
        if self.rows.passed(self.model.num_timesteps) or self.row_due:
            self.write_row()
        if self.point_due or self.signals or time.monotonic() >= self.point_time:
            self.write_point()
        if self.signals:
            leave_by(self.signals[0])
        self.draw_noise()  # SB3 drew this rollout's just before the point, so a resume would miss it

    def draw_noise(self) -> None:
        if self.model.use_sde:
            policy: Any = self.model.policy
            policy.reset_noise(self.model.n_envs)

    def evaluate(self) -> None:
        if self.row_due:  # two evaluations within one rollout
            self.write_row()
        self.guard.check_weights()
        self.examiner.evaluate()
        self.row_due = True

    def write_row(self) -> None:
        self.journal.write_row()
        self.row_due = False

    def save(self, path: Path) -> None:
        self.guard.check_weights()
        save_model(self.model, path, self.run.manifest)

    def write_point(self, keep: int = KEPT) -> None:
        began = time.monotonic()
        self.guard.check_weights()
        books = {
            "journal": self.journal.mark(),
            "evaluations": self.examiner.mark(),
            "callbacks": callback_counters(self.callbacks),
        }
        path = write_point(self.run, self.folder, books, keep)
        self.write_statistics()
        self.point_due = False
        self.point_time = began + max(POINT_SECONDS, (time.monotonic() - began) / POINT_SHARE)
        if self.on_point:
            self.on_point(path)

    def write_statistics(self) -> None:
        if normalize := self.model.get_vec_normalize_env():
            path = self.folder / env_name(self.run.setup.id) / "vecnormalize.pkl"
            write_vecnormalize(statistics_of(normalize), normalize.observation_space, normalize.action_space, path)

    def finish(self) -> Path:
        self.guard.check_update()
        if self.evaluations.period and self.model.num_timesteps not in self.examiner.history:
            self.examiner.evaluate()
        self.write_row()
        self.write_statistics()
        if self.run.options.save_replay_buffer and hasattr(self.model, "save_replay_buffer"):
            with atomic(self.folder / "replay_buffer.pkl") as partial, partial.open("wb") as file:
                self.model.save_replay_buffer(file)
        final = self.folder / f"{env_name(self.run.setup.id)}.zip"
        self.save(final)
        self.write_point(keep=1 if self.model.num_timesteps >= self.run.horizon else KEPT)
        return final


def carry_out(run: Run, on_point: OnPoint | None = None) -> dict[str, Any]:
    """Train `run` to its stop, and return what `--json` prints."""
    model, options = run.model, run.options
    if options.eval_freq is None:
        options = replace(options, eval_freq=max((run.horizon - run.start_steps) // 10, 1000))
    callbacks = user_callbacks(run)
    with ExitStack() as stack:
        engine = stack.enter_context(use_engine(model, options.engine or "auto", options.threads))
        run.options = options
        folder = run.folder
        if folder is None:
            folder = claim_folder(Path(options.log_folder) / run.algorithm.name, env_name(run.setup.id))
            stack.enter_context(locked(folder))
        conductor = _Conductor(run, folder, callbacks, stack, on_point)
        span = f"from step {model.num_timesteps:,} to" if model.num_timesteps else "to step"
        how = f"seed {run.manifest.seed}, {engine} engine"
        say(f"Training {run.algorithm.name} on {run.setup.id} {span} {run.stop:,} ({how}) in {folder}")
        try:
            _learn(run, conductor)
            final = conductor.finish()
        except BaseException as error:
            _explain(error, run, conductor)
            raise
    return {
        "run": str(folder),
        "checkpoint": str(final),
        "algorithm": run.algorithm.name,
        "env": run.setup.id,
        "num_timesteps": model.num_timesteps,
        "seed": run.manifest.seed,
        "engine": engine,
        "seconds": round(conductor.journal.seconds, 1),
        "evaluation": conductor.examiner.latest,
    }


def _learn(run: Run, conductor: _Conductor) -> None:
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
    except _StopError:
        callback.on_training_end()
    finally:
        if conductor.bar:
            conductor.bar.close()


def _learn_ars(model: ARS, run: Run, conductor: _Conductor, callback: BaseCallback) -> None:
    """ARS's own loop miscounts its schedules when continued, and draws its noise before a callback can save."""
    callback.init_callback(model)
    callback.on_training_start({"self": model, "total_timesteps": run.horizon}, {})
    while True:
        conductor.between_rollouts()
        model._update_current_progress_remaining(model.num_timesteps, run.horizon)
        model._do_one_update(callback, None)


def _explain(error: BaseException, run: Run, conductor: _Conductor) -> None:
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

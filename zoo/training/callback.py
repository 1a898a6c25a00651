"""The one callback that does everything around learning: evaluating, logging, guarding and saving."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from sb3_contrib import ARS
from stable_baselines3.common.callbacks import BaseCallback, CallbackList

from zoo.agents.save import save_model
from zoo.envs.vec.normalize import statistics_of, write_vecnormalize
from zoo.files import atomic
from zoo.run_folder.folder import RunFolder, read_status, write_status
from zoo.training.evaluator import PeriodicEvaluator
from zoo.training.forecast import Forecast
from zoo.training.guard import Guard
from zoo.training.logger import RunLogger
from zoo.training.progress import ProgressBar
from zoo.training.resume import state
from zoo.training.resume.points import KEPT, Moment, write_point
from zoo.training.run import Run
from zoo.training.signals import deferred_signals, leave_by

POINT_SECONDS = 120.0  # between resume points, unless that would cost too much
POINT_SHARE = 0.02  # of the run's time, at most
STATUS_SECONDS = 5.0

OnPoint = Callable[[Path], None]


class StopError(Exception):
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


class RunCallback(BaseCallback):
    """Evaluates and saves on the step, and logs, guards and writes resume points between rollouts."""

    def __init__(self, run: Run, folder: RunFolder, stack: ExitStack, on_point: OnPoint | None) -> None:
        super().__init__()
        self.run, self.folder, self.model, self.on_point = run, folder, run.model, on_point
        self.signals = stack.enter_context(deferred_signals(passed_on=run.from_script))
        self.logs = RunLogger(run, folder.path, stack)
        self.evaluator = stack.enter_context(closing(PeriodicEvaluator(run, folder, self.save)))
        self.guard = Guard(run.model)
        self.bar: ProgressBar | None = None
        self.forecast = Forecast(run) if run.options.progress and not run.from_script else None

        steps = self.first_step = run.first_step
        options = run.options
        length = run.horizon - run.start_steps
        eval_freq = max(length // 10, 1000) if options.eval_freq is None else options.eval_freq
        self.evaluations = _Every(eval_freq if run.eval_spec else None, steps)
        self.checkpoints = _Every(options.save_freq, steps)
        self.videos = _Every(options.video_freq if run.eval_spec else None, steps)
        self.rows = _Every(None if self.logs.interval else min(max(length // 200, 100), 10_000), steps)
        self.point_due = not run.in_place or run.evaluates != run.log_offsets.get("evaluates", True)
        self.point_time = time.monotonic() + POINT_SECONDS
        self.rng_state = run.rng_state  # to restore once `learn` is under way
        self.in_rollout = self.has_reached_goal = False
        self.moment: Moment = "end"  # at which `learn` was left
        self.name = options.name or (read_status(folder.path).get("name") if run.in_place else None)
        self.write_status("running", steps=steps)

    def quiet_until(self) -> float:
        """The step before which `on_step` has nothing to do, so that the fast engine need not stop for it."""
        if self.logs.evaluation or self.bar is None:
            return 0
        return min(self.evaluations.next, self.checkpoints.next, self.videos.next, self.bar.next_step)

    def _on_training_start(self) -> None:
        self.logs.start_clock()
        self.bar = ProgressBar(self.model, self.run.start_steps, self.run.stop, self.run.options.progress)

    def _on_step(self) -> bool:
        steps = self.model.num_timesteps
        if self.bar and steps >= self.bar.next_step:
            self.bar.tick()
            if time.monotonic() >= self.status_time:
                self.write_status("running")
        if self.logs.evaluation:
            self.logs.write_evaluation(max(self.evaluator.history))
        if steps < self.run.stop and self.evaluations.passed(steps):  # the last one follows the last update
            with self.logs.aside():
                self.evaluate()
        if self.checkpoints.passed(steps):
            with self.logs.aside():
                self.save(self.folder.checkpoint(steps))
            self.point_due = True
        if self.videos.passed(steps):
            with self.logs.aside():
                self.evaluator.film()
            self.logs.track("video", str(self.folder.video(steps).resolve()))
        return not self.has_reached_goal

    def _on_rollout_start(self) -> None:
        if not isinstance(self.model, ARS):
            self.between_rollouts()
        self.in_rollout = True
        self.logs.begin_acting()

    def _on_rollout_end(self) -> None:
        self.in_rollout = False
        self.logs.end_acting()

    def between_rollouts(self) -> None:
        if self.rng_state is not None:
            state.restore_rng_state(self.model, self.rng_state)
            state.restore_sde_noise(self.model, self.rng_state)
            self.rng_state = None
        if self.model.num_timesteps >= self.run.stop or self.has_reached_goal:
            self.moment = "rollout start"
            raise StopError
        self.guard.check_update()
        if self.forecast and self.forecast.is_made(self.logs.training_seconds):
            self.forecast = None
        if self.rows.passed(self.model.num_timesteps) or self.logs.evaluation:
            self.logs.write_row()
        is_leaving = bool(self.signals)  # one that comes after this look waits for the next, and gets its point
        if self.point_due or is_leaving or time.monotonic() >= self.point_time:
            self.write_point()
            if self.model.num_timesteps > self.first_step:
                self.folder.final.unlink(missing_ok=True)  # left by an earlier end, and now behind the run
        if is_leaving:
            leave_by(self.signals[0])

    def evaluate(self) -> None:
        self.guard.check_weights()
        self.logs.evaluation = self.evaluator.evaluate()
        self.has_reached_goal = self.evaluator.has_reached_goal()

    def write_status(self, state: str, message: str | None = None, steps: int | None = None) -> None:
        counts = {
            "num_timesteps": int(self.model.num_timesteps if steps is None else steps),
            "total_timesteps": self.run.horizon,
        }
        write_status(self.folder.path, {"state": state, "name": self.name, **counts, "message": message})
        self.status_time = time.monotonic() + STATUS_SECONDS
        if state != "running":
            self.logs.track("end", state)

    def save(self, path: Path) -> None:
        self.guard.check_weights()
        save_model(self.model, path, self.run.manifest, trust=self.run.spec.trust)

    def write_point(self, keep: int = KEPT, moment: Moment = "rollout start") -> None:
        began = time.monotonic()
        self.guard.check_weights()
        offsets = {
            "journal": self.logs.offset(),
            "evaluations": self.evaluator.records(),
            "evaluates": self.run.evaluates,
        }
        path = write_point(self.run, self.folder, offsets, keep, moment)
        self.write_statistics()
        self.point_due = False
        self.point_time = began + max(POINT_SECONDS, (time.monotonic() - began) / POINT_SHARE)
        if self.on_point:
            self.on_point(path)

    def write_statistics(self) -> None:
        if normalize := self.model.get_vec_normalize_env():
            path = self.folder.statistics
            write_vecnormalize(statistics_of(normalize), normalize.observation_space, normalize.action_space, path)

    def finish(self) -> None:
        self.guard.check_update()
        if self.evaluations.period and self.model.num_timesteps not in self.evaluator.history:
            self.evaluate()
        self.logs.write_row()
        self.write_statistics()
        if self.run.options.save_replay_buffer and hasattr(self.model, "save_replay_buffer"):
            with atomic(self.folder.buffer) as partial, partial.open("wb") as file:
                self.model.save_replay_buffer(file)
        self.save(self.folder.final)
        is_paused = self.model.num_timesteps < self.run.horizon and not (self.in_rollout or self.has_reached_goal)
        self.write_point(KEPT if is_paused else 1, "mid-rollout" if self.in_rollout else self.moment)
        self.logs.track("agent", str(self.folder.final.resolve()))
        self.write_status("stopped" if is_paused else "finished")


class WithUserCallbacks(CallbackList):
    """The run's callback, then the user's. Those start before a resume point is put back, and not again after it."""

    def __init__(self, ours: RunCallback, users: list[BaseCallback]) -> None:
        super().__init__([ours, *users])
        self.ours, self.users = ours, users

    def start_users(self, variables: dict[str, Any]) -> None:
        for callback in self.users:
            callback.init_callback(self.ours.model)
        for callback in self.users:
            callback.on_training_start(variables, {})

    def _init_callback(self) -> None:
        self.ours.init_callback(self.model)

    def _on_training_start(self) -> None:
        self.ours.on_training_start(self.locals, self.globals)
        self.update_child_locals({key: value for key, value in self.locals.items() if key != "total_timesteps"})

    def _on_step(self) -> bool:
        going = self.num_timesteps < self.ours.quiet_until() or self.ours.on_step()
        for callback in self.users:
            going = callback.on_step() and going
        return going

    def update_child_locals(self, locals_: dict[str, Any]) -> None:
        for callback in self.users:
            callback.update_locals(locals_)

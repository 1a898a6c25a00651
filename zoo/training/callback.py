"""The one callback that does everything around learning: evaluating, logging, guarding and saving."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from sb3_contrib import ARS
from stable_baselines3.common.callbacks import BaseCallback

from zoo.agents.save import save_model
from zoo.envs.statistics import statistics_of, write_vecnormalize
from zoo.files import atomic
from zoo.runs.folder import RunFolder
from zoo.training.evaluator import PeriodicEvaluator
from zoo.training.guard import Guard
from zoo.training.logger import RunLogger
from zoo.training.progress import ProgressBar
from zoo.training.resume import state
from zoo.training.resume.points import KEPT, write_point
from zoo.training.run import Run
from zoo.training.signals import deferred_signals, leave_by

POINT_SECONDS = 120.0  # between resume points, unless that would cost too much
POINT_SHARE = 0.02  # of the run's time, at most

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
        self.signals = stack.enter_context(deferred_signals())
        self.logs = RunLogger(run, folder.path, stack)
        self.evaluator = stack.enter_context(closing(PeriodicEvaluator(run, folder, self.save)))
        self.guard = Guard(run.model)
        self.bar: ProgressBar | None = None

        steps, options = run.model.num_timesteps, run.options
        length = run.horizon - run.start_steps
        self.evaluations = _Every(max(length // 10, 1000) if options.eval_freq is None else options.eval_freq, steps)
        self.checkpoints = _Every(options.save_freq, steps)
        self.videos = _Every(options.video_freq, steps)
        self.rows = _Every(min(max(length // 200, 100), 10_000), steps)
        self.evaluation: dict[str, float] = {}  # it joins the row of its step, if the rollout ends there
        self.point_due = False
        self.point_time = time.monotonic() + POINT_SECONDS
        self.rng_state: dict[str, Any] | None = None  # to restore once `learn` is under way

    def _on_training_start(self) -> None:
        self.logs.start_clock()
        self.bar = ProgressBar(self.model, self.run.start_steps, self.run.stop, self.run.options.progress)

    def _on_step(self) -> bool:
        steps = self.model.num_timesteps
        if self.bar:
            self.bar.tick()
        if self.evaluation:
            self.logs.write_evaluation(max(self.evaluator.history), self.evaluation)
            self.evaluation = {}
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
        return True

    def _on_rollout_start(self) -> None:
        if not isinstance(self.model, ARS):
            self.between_rollouts()
        self.logs.begin_acting()

    def _on_rollout_end(self) -> None:
        self.logs.end_acting()

    def between_rollouts(self) -> None:
        if self.rng_state is not None:
            state.restore_rng_state(self.model, self.rng_state)
            self.rng_state = None
        if self.model.num_timesteps >= self.run.stop:
            raise StopError
        self.guard.check_update()
        if self.rows.passed(self.model.num_timesteps) or self.evaluation:
            self.write_row()
        if self.point_due or self.signals or time.monotonic() >= self.point_time:
            self.write_point()
            self.folder.final.unlink(missing_ok=True)  # left by a pause, and now behind the run
        if self.signals:
            leave_by(self.signals[0])
        self.draw_noise()  # SB3 drew this rollout's just before the point, so a resume would miss it

    def draw_noise(self) -> None:
        if self.model.use_sde:
            policy: Any = self.model.policy
            policy.reset_noise(self.model.n_envs)

    def evaluate(self) -> None:
        self.guard.check_weights()
        self.evaluation = self.evaluator.evaluate()

    def write_row(self) -> None:
        self.logs.write_row(self.evaluation)
        self.evaluation = {}

    def save(self, path: Path) -> None:
        self.guard.check_weights()
        save_model(self.model, path, self.run.manifest)

    def write_point(self, keep: int = KEPT) -> None:
        began = time.monotonic()
        self.guard.check_weights()
        offsets = {"journal": self.logs.offset(), "evaluations": self.evaluator.records()}
        path = write_point(self.run, self.folder, offsets, keep)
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
        self.write_row()
        self.write_statistics()
        if self.run.options.save_replay_buffer and hasattr(self.model, "save_replay_buffer"):
            with atomic(self.folder.buffer) as partial, partial.open("wb") as file:
                self.model.save_replay_buffer(file)
        self.save(self.folder.final)
        self.write_point(keep=1 if self.model.num_timesteps >= self.run.horizon else KEPT)

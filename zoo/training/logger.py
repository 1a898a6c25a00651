"""What a run writes down as it goes: its episodes, its diagnostics and where its time went."""

import inspect
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from sb3_contrib import ARS
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import CSVOutputFormat, HumanOutputFormat, KVWriter, Logger

from zoo.envs.spaces import is_goal_space
from zoo.envs.vec.finite_check import finite_checked
from zoo.notes import note
from zoo.patching import patched
from zoo.run_folder.folder import make_numbered_folder
from zoo.run_folder.layout import PROGRESS, env_file_name
from zoo.run_folder.writers import MonitorFiles, ProgressCsv, has_other_monitors
from zoo.state.snapshot import as_data, from_data
from zoo.training.run import Run
from zoo.training.tensorboard import TensorBoardEvents
from zoo.training.tracking import open_tracker


class RunLogger:
    """Opens the run's logs, rewound to its resume point if it has been here before."""

    def __init__(self, run: Run, folder: Path, stack: ExitStack) -> None:
        offsets = run.log_offsets.get("journal", {})
        self.run, self.model = run, run.model
        self._began = time.perf_counter() - offsets.get("seconds", 0.0)
        self._acting = self._acting_since = self._aside = 0.0
        self._check = stack.enter_context(finite_checked(run.model, self._on_episode))
        self._previous = self._totals()

        keywords = (run.spec.recipe.get("monitor_kwargs") or {}).get("info_keywords", ())
        extra = list(dict.fromkeys([*keywords, *["is_success"] * is_goal_space(self.model.observation_space)]))
        header = {"env_id": run.spec.id, "start_steps": run.start_steps}
        self.monitor = self.progress = None
        if not has_other_monitors(folder):
            self.monitor = MonitorFiles(folder, self.model.n_envs, header, extra, offsets.get("monitor") or ())
        if not writes_progress(self.model, folder):
            self.progress = ProgressCsv(folder, offsets.get("progress") or 0)
        if run.in_place and not (self.monitor and self.progress):
            note(f"the script's own Monitor or logger writes in {folder}, and SB3 starts those files anew each time")
        self.tracker = open_tracker(run, folder)
        self.events = self._open_events(folder, offsets.get("events"))

        # A model that logs by itself keeps SB3's pace.
        own = self.model._custom_logger or self.model.verbose or (run.from_script and self.model.tensorboard_log)
        self.interval = run.options.log_interval or (_default(self.model, "log_interval", 1) if own else None)
        if isinstance(self.model, ARS) or (self.interval or 0) < 0:
            self.interval = None
        self.evaluation: dict[str, float] = {}  # it joins the row of its step, if the rollout ends there
        self._unwritten = offsets.get("unwritten", {})
        self._attach(folder, stack)
        self._dump_logs = self.model.dump_logs
        stack.enter_context(patched(self.model, dump_logs=self.write_row))

    def _open_events(self, folder: Path, offset: dict[str, Any] | None) -> TensorBoardEvents | None:
        run, model = self.run, self.model
        if offset and (events := TensorBoardEvents.rewound(folder, run.id, offset)):
            return events
        if run.options.tensorboard_log:
            parent, name = Path(run.options.tensorboard_log) / env_file_name(run.spec.name), run.algorithm.class_name
        elif run.from_script and model.tensorboard_log and not model._custom_logger:
            parent, name = Path(model.tensorboard_log), _default(model, "tb_log_name", run.algorithm.class_name)
        else:
            return None
        place = parent / (run.options.tb_log_name or name)
        return TensorBoardEvents(make_numbered_folder(place.parent, place.name), folder, run.id)

    def _attach(self, folder: Path, stack: ExitStack) -> None:
        """Add our outputs to the model's logger, for as long as the run lasts."""
        model = self.model
        if not model._custom_logger:
            place = self.events.folder if self.events and self.run.from_script else folder
            model.set_logger(Logger(str(place), [HumanOutputFormat(sys.stdout)] if model.verbose else []))
            stack.callback(setattr, model, "_custom_logger", False)
        outputs: list[KVWriter | None] = [_Output(self.progress) if self.progress else None, self.events, self.tracker]
        for output in filter(None, outputs):
            model.logger.output_formats.append(output)
            stack.callback(output.close)
            stack.callback(model.logger.output_formats.remove, output)

    @property
    def seconds(self) -> float:
        """The time that the run has taken, resumes included."""
        return time.perf_counter() - self._began

    @property
    def training_seconds(self) -> float:
        """A clock that stands still during evaluations, videos and checkpoints."""
        return self.seconds - self._aside

    def start_clock(self) -> None:
        """Make SB3's own `time/` values count from the run's start too."""
        self.model.start_time = time.time_ns() - int(self.seconds * 1e9)
        self.model._num_timesteps_at_start = self.run.start_steps
        self._previous = self._totals()
        for key, (value, count, excluded) in self._unwritten.items():
            self.model.logger.record(key, from_data(value), tuple(excluded))
            self.model.logger.name_to_count[key] = count

    def begin_acting(self) -> None:
        self._acting_since = time.perf_counter() - self._aside

    def end_acting(self) -> None:
        if self._acting_since:
            self._acting += time.perf_counter() - self._aside - self._acting_since
        self._acting_since = 0.0

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Keep an evaluation or a save in mid-rollout out of the acting time."""
        began = time.perf_counter()
        yield
        self._aside += time.perf_counter() - began

    def write_evaluation(self, steps: int) -> None:
        """A row of its own, for an evaluation in mid-rollout."""
        values, self.evaluation = self.evaluation | {"time/total_timesteps": steps}, {}
        for output in self.model.logger.output_formats:
            output.write(values, dict.fromkeys(values, ("",)), steps)

    def write_row(self, iteration: int = 0) -> None:
        """It stands in for the model's `dump_logs`."""
        logger, evaluation, self.evaluation = self.model.logger, self.evaluation, {}
        for key, value in evaluation.items():
            logger.record(key, value)
        if rewards := [float(episode["r"]) for episode in self.model.ep_info_buffer or ()]:
            logger.record("rollout/ep_rew_min", min(rewards))
            logger.record("rollout/ep_rew_max", max(rewards))
        if successes := self.model.ep_success_buffer:  # a resume reads these as floats, and float32 averages otherwise
            for index in range(len(successes)):
                successes[index] = float(np.mean(successes[index]))
        totals = self._totals()
        steps, *spans = (now - before for now, before in zip(totals, self._previous, strict=True))
        self._previous = totals
        for name, span in zip(("env", "inference", "total"), spans, strict=True):
            if steps and span > 0:
                logger.record(f"time/fps_{name}", round(steps / span, 1))
        if iteration:  # SB3 counts them from the last resume
            rollout = self.model.n_envs * self.model.n_steps  # type: ignore[attr-defined]
            logger.record("time/iterations", (totals[0] - self.run.start_steps) // rollout, exclude="tensorboard")
        self._dump_logs()
        self.flush()

    def track(self, kind: str, value: str) -> None:
        """Send the tracker, if there is one, a video's or the agent's path, or the state in which the run ends."""
        if self.tracker:
            self.tracker.send(kind, value, self.model.num_timesteps)

    def flush(self) -> None:
        if self.monitor:
            self.monitor.flush()

    def offset(self) -> dict[str, Any]:
        logger = self.model.logger
        numbers = {key: value for key, value in logger.name_to_value.items() if isinstance(value, Real)}
        return {
            "unwritten": {
                key: [as_data(value), logger.name_to_count.get(key, 0), logger.name_to_excluded.get(key, [""])]
                for key, value in numbers.items()
            },
            "seconds": self.seconds,
            "monitor": self.monitor and self.monitor.offset(),
            "progress": self.progress and self.progress.offset(),
            "events": self.events and self.events.offset(),
        }

    def _on_episode(self, rank: int, info: dict[str, Any]) -> None:
        if self.monitor:
            self.monitor.add(rank, info, self.seconds)

    def _totals(self) -> tuple[float, ...]:
        return self.model.num_timesteps, self._check.seconds, self._acting, self.seconds


def writes_progress(model: BaseAlgorithm, folder: Path) -> bool:
    """Whether the user's own logger writes the folder's progress.csv."""
    outputs = model.logger.output_formats if model._custom_logger else []
    files = [Path(output.file.name).resolve() for output in outputs if isinstance(output, CSVOutputFormat)]
    return (folder / PROGRESS).resolve() in files


def _default(model: BaseAlgorithm, argument: str, otherwise: Any) -> Any:
    parameter = inspect.signature(model.learn).parameters.get(argument)
    return parameter.default if parameter else otherwise


class _Output(KVWriter):
    """SB3's logger writes only to its own kind."""

    def __init__(self, progress: ProgressCsv | None = None) -> None:
        self._progress = progress

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model writes no rows into this run."""
        return _Output, ()

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        if self._progress:
            self._progress.write(key_values, key_excluded)

    def close(self) -> None:
        pass

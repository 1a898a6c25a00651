"""What a run writes down as it goes: its episodes, its diagnostics and where its time went."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter, Logger

from zoo.envs.spaces import is_goal_space
from zoo.runs.folder import claim_folder, env_name
from zoo.training.logs import Events, MonitorFiles, ProgressCsv
from zoo.training.run import Run


class Journal:
    """Opens the run's logs, rewound to `mark` if the run has been here before."""

    def __init__(self, run: Run, folder: Path, mark: dict[str, Any] | None = None) -> None:
        mark = mark or {}
        self.run, self.model = run, run.model
        self._began = time.perf_counter() - mark.get("seconds", 0.0)
        self._acting = self._acting_since = self._aside = 0.0
        self._previous = self._totals()

        keywords = (run.setup.recipe.get("monitor_kwargs") or {}).get("info_keywords", ())
        extra = list(dict.fromkeys([*keywords, *["is_success"] * is_goal_space(self.model.observation_space)]))
        header = {"env_id": run.setup.id, "start_steps": run.start_steps}
        self.monitor = MonitorFiles(folder, self.model.n_envs, header, extra, mark.get("monitor", ()))
        self.progress = ProgressCsv(folder, mark.get("progress", 0))
        self.events = Events.rewound(folder, run.id, mark["events"]) if mark.get("events") else None
        if self.events is None and run.options.tensorboard_log:
            parent = Path(run.options.tensorboard_log) / env_name(run.setup.id)
            self.events = Events(claim_folder(parent, run.algorithm.class_name), folder, run.id)

        outputs: list[KVWriter] = [self.progress, *filter(None, [self.events])]
        self.model.set_logger(Logger(str(folder), outputs))
        run.watch.on_episode = lambda rank, info: self.monitor.add(rank, info, self.seconds)

    @property
    def seconds(self) -> float:
        """The time that the run has taken, over all its sittings."""
        return time.perf_counter() - self._began

    def start_clock(self) -> None:
        """Make SB3's own `time/` values count from the run's start too."""
        self.model.start_time = time.time_ns() - int(self.seconds * 1e9)
        self.model._num_timesteps_at_start = self.run.start_steps
        self._previous = self._totals()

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

    def write_evaluation(self, steps: int, values: dict[str, float]) -> None:
        """A row of its own, for an evaluation in mid-rollout."""
        values = values | {"time/total_timesteps": steps}
        for output in self.model.logger.output_formats:
            output.write(values, dict.fromkeys(values, ("",)), steps)

    def write_row(self, evaluation: dict[str, float]) -> None:
        logger = self.model.logger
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
        self.model.dump_logs()
        self.monitor.flush()

    def mark(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "monitor": self.monitor.mark(),
            "progress": self.progress.mark(),
            "events": self.events and self.events.mark(),
        }

    def close(self) -> None:
        self.run.watch.on_episode = None
        self.model.logger.close()

    def _totals(self) -> tuple[float, ...]:
        return self.model.num_timesteps, self.run.watch.seconds, self._acting, self.seconds

"""What a run writes down as it goes: its episodes, its diagnostics and where its time went."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter, Logger, TensorBoardOutputFormat

from zoo.envs.finite_check import checked
from zoo.envs.spaces import is_goal_space
from zoo.files import sync
from zoo.notes import note
from zoo.runs.folder import claim_folder, env_name
from zoo.runs.writers import MonitorFiles, ProgressCsv, truncate
from zoo.training.run import Run


class RunLogger:
    """Opens the run's logs, rewound to its resume point if it has been here before."""

    def __init__(self, run: Run, folder: Path, stack: ExitStack) -> None:
        offsets = run.log_offsets.get("journal", {})
        self.run, self.model = run, run.model
        self._began = time.perf_counter() - offsets.get("seconds", 0.0)
        self._acting = self._acting_since = self._aside = 0.0
        self._check = stack.enter_context(checked(run.venv, self._on_episode))
        self._previous = self._totals()

        keywords = (run.setup.recipe.get("monitor_kwargs") or {}).get("info_keywords", ())
        extra = list(dict.fromkeys([*keywords, *["is_success"] * is_goal_space(self.model.observation_space)]))
        header = {"env_id": run.setup.id, "start_steps": run.start_steps}
        self.monitor = MonitorFiles(folder, self.model.n_envs, header, extra, offsets.get("monitor", ()))
        self.progress = ProgressCsv(folder, offsets.get("progress", 0))
        self.events = TensorBoardEvents.rewound(folder, run.id, offsets["events"]) if offsets.get("events") else None
        if self.events is None and run.options.tensorboard_log:
            parent = Path(run.options.tensorboard_log) / env_name(run.setup.id)
            self.events = TensorBoardEvents(claim_folder(parent, run.algorithm.class_name), folder, run.id)

        outputs: list[KVWriter] = [_Output(self.progress), *filter(None, [self.events])]
        self.model.set_logger(Logger(str(folder), outputs))
        stack.callback(self.model.logger.close)

    @property
    def seconds(self) -> float:
        """The time that the run has taken, resumes included."""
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

    def offset(self) -> dict[str, Any]:
        return {
            "seconds": self.seconds,
            "monitor": self.monitor.offset(),
            "progress": self.progress.offset(),
            "events": self.events and self.events.offset(),
        }

    def _on_episode(self, rank: int, info: dict[str, Any]) -> None:
        self.monitor.add(rank, info, self.seconds)

    def _totals(self) -> tuple[float, ...]:
        return self.model.num_timesteps, self._check.seconds, self._acting, self.seconds


class _Output(KVWriter):
    """SB3's logger writes only to its own kind."""

    def __init__(self, progress: ProgressCsv) -> None:
        self.write = progress.write  # type: ignore[method-assign]

    def close(self) -> None:
        pass


class TensorBoardEvents(TensorBoardOutputFormat):
    """TensorBoard's files. They bear the run's id, and no file without it is ever touched."""

    def __init__(self, folder: Path, run_folder: Path, run_id: str, sizes: dict[str, int] | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.folder, self.run_folder, self.run_id = folder, run_folder, run_id
        for path in _event_files(folder, run_id):
            if sizes and path.name in sizes:
                truncate(path, sizes[path.name])
            else:
                path.unlink()
        self.writer = SummaryWriter(str(folder), filename_suffix=f".{run_id}")
        self._is_closed = False

    @classmethod
    def rewound(cls, run_folder: Path, run_id: str, offsets: dict[str, Any]) -> "TensorBoardEvents | None":
        folder = run_folder / offsets["folder"]
        if offsets["run"] == run_folder.resolve().name and folder.is_dir() and _event_files(folder, run_id):
            return cls(folder, run_folder, run_id, offsets["sizes"])
        note("the run was copied or parted from its TensorBoard folder; --tensorboard-log starts another")
        return None

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        excluded = {key: ("",) if key.startswith("time/") else formats for key, formats in key_excluded.items()}
        super().write(key_values, excluded, step)

    def offset(self) -> dict[str, Any]:
        self.writer.flush()
        files = _event_files(self.folder, self.run_id)
        for path in files:
            sync(path)
        folder = os.path.relpath(self.folder.resolve(), self.run_folder.resolve())
        sizes = {path.name: path.stat().st_size for path in files}
        return {"run": self.run_folder.resolve().name, "folder": folder, "sizes": sizes}


def _event_files(folder: Path, run_id: str) -> list[Path]:
    return [path for path in folder.glob("events.out.tfevents.*") if path.suffix == f".{run_id}"]

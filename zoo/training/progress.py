"""The progress bar: live in a terminal, a plain line now and then anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from datetime import timedelta

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from stable_baselines3.common.base_class import BaseAlgorithm

from zoo.notes import say

_LIVE_SECONDS = 0.25
_PLAIN_SECONDS = 10.0
_SPEED_SECONDS = 60.0  # the speed is the mean over this long


class ProgressBar:
    def __init__(
        self,
        model: BaseAlgorithm,
        start: int,
        stop: int,
        shown: bool,
        episodes: Callable[[], Iterable[dict[str, float]]],
    ) -> None:
        self.model, self.start, self.stop = model, start, stop
        self._episodes = episodes
        self._bar: Progress | None = None
        console = Console(file=sys.stderr, soft_wrap=True)  # a command in a note stays one line, for copying
        if shown and console.is_terminal and not model.verbose:  # SB3's tables would tear it
            columns = BarColumn(None), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=console, auto_refresh=False, expand=True)
            self._task = self._bar.add_task("", total=stop - start)
            self._bar.start()
        self._interval = (_LIVE_SECONDS if self._bar else _PLAIN_SECONDS) if shown else np.inf
        self._samples = deque([(time.monotonic(), model.num_timesteps)], int(_SPEED_SECONDS / self._interval) + 2)
        self._due = time.monotonic() + self._interval
        self._ticked = self._samples[0]
        self.next_step = 0.0  # of the next `tick`

    def tick(self) -> None:
        now, steps = time.monotonic(), self.model.num_timesteps
        (then, steps_then), self._ticked = self._ticked, (now, steps)
        self.next_step = steps + (steps - steps_then) * min(2.0, _LIVE_SECONDS / max(now - then, 1e-9))
        if steps_then <= (warm_up := getattr(self.model, "learning_starts", -1)):  # updates will slow it down
            self.next_step = min(self.next_step, max(warm_up, steps) + 1)
        if now >= self._due:
            self._show()

    def close(self) -> None:
        if self._interval < np.inf:
            self._show()
        if self._bar:
            self._bar.stop()

    def _show(self) -> None:
        now, steps = time.monotonic(), self.model.num_timesteps
        self._due = now + self._interval
        self._samples.append((now, steps))
        then, steps_then = self._samples[0]
        speed = (steps - steps_then) / max(now - then, 1e-9)
        parts = [f"{steps:,}/{self.stop:,}", f"{speed:,.0f} steps/s"]
        if speed:
            parts.append(f"{timedelta(seconds=round(max(self.stop - steps, 0) / speed))} left")
        if rewards := [episode["r"] for episode in self._episodes()]:
            parts.append(f"reward {np.mean(rewards):,.1f}")
        if self.model.ep_success_buffer:
            parts.append(f"success {np.mean(self.model.ep_success_buffer):.0%}")
        if self._bar:
            self._bar.update(self._task, completed=steps - self.start, description="  ".join(parts), refresh=True)
        else:
            say("  ".join(parts))

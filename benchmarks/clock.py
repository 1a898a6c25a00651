"""The contender's side of a race: it runs when it is given a turn, and reports how long that took."""

import functools
import json
import os
import re
import resource
import sys
import time
from pathlib import Path

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback


def megabytes() -> float:
    """This process's peak resident memory, plus what its children hold and don't share with it."""
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**10 if sys.platform == "darwin" else 1)
    for listing in Path("/proc/self/task").glob("*/children"):
        for child in listing.read_text().split():
            usage = Path(f"/proc/{child}/smaps_rollup").read_text()
            kilobytes += sum(map(int, re.findall(r"Private_(?:Clean|Dirty): +(\d+)", usage)))
    return kilobytes / 2**10


class Turns:
    """A line on stdin gives the step to run to. The report goes to the file descriptor in BENCHMARK_FD."""

    def __init__(self) -> None:
        self._reports = os.fdopen(int(os.environ["BENCHMARK_FD"]), "w")
        self._wait(0)

    def _wait(self, steps: int) -> None:
        line = sys.stdin.readline()
        if not line:
            os._exit(0)
        self._first, self._goal, self._began = steps, int(line), time.perf_counter()

    def reached(self, steps: int) -> None:
        if steps >= self._goal:
            rate = (steps - self._first) / (time.perf_counter() - self._began)
            print(json.dumps({"rate": rate, "megabytes": megabytes()}), file=self._reports, flush=True)
            self._wait(steps)


@functools.cache
def turns() -> Turns:
    """This process's, which wait for the first turn when they are first asked for."""
    return Turns()


class Clock(BaseCallback):
    """Takes turns between an update and the next rollout, so that each turn has its full share of both."""

    def _on_rollout_start(self) -> None:
        turns().reached(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return True


class UntilSolved(BaseCallback):
    """Stops at 95% success in the last 20 training episodes, or a mean return of 200 in the last 100."""

    def _on_step(self) -> bool:
        if not self.locals["dones"].any():
            return True
        successes, episodes = list(self.model.ep_success_buffer or ()), self.model.ep_info_buffer or ()
        if successes:
            solved = sum(successes[-20:]) >= 19
        else:
            solved = len(episodes) >= 100 and np.mean([episode["r"] for episode in episodes]) >= 200
        if solved:
            os.write(int(os.environ["BENCHMARK_FD"]), f'{{"steps": {self.num_timesteps}}}\n'.encode())
        return not solved

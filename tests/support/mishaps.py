"""A callback that makes something go wrong in the middle of a run, without changing what the run learns."""

import os
import signal
import time
from pathlib import Path

from stable_baselines3.common.callbacks import BaseCallback


class Mishap(BaseCallback):
    """From step `at` on, acts on the files in `folder`, each of which is named `<what>-<seed>`.

    `raise` fails every attempt. `kill` and `stall` are for one attempt, and are renamed to `<name>.seen`.
    A run stalls, slowly stepping on, until it is told to stop. `stall-<node>` is for a run on that ZOO_TEST_NODE.
    """

    def __init__(self, folder, at):
        super().__init__()
        self.folder, self.at, self.stalls = Path(folder), [at], []

    def _on_step(self):
        if self.num_timesteps >= self.at[0]:
            if (self.folder / f"raise-{self.model.seed}").exists():
                raise RuntimeError("the simulator broke")
            if self._take(f"kill-{self.model.seed}"):
                os.kill(os.getpid(), signal.SIGKILL)
            if self._take(f"stall-{self.model.seed}") or self._take(f"stall-{os.environ.get('ZOO_TEST_NODE')}"):
                self.stalls.append(self.num_timesteps)
            if self.stalls:
                time.sleep(0.02)
        return True

    def _take(self, name):
        if not (self.folder / name).exists():
            return False
        (self.folder / name).rename(self.folder / f"{name}.seen")
        return True


def mishap(folder, at):
    """The `--hyperparams` pair that adds the callback."""
    return f"callback:{{'tests.support.mishaps.Mishap': {{'folder': '{folder}', 'at': {at}}}}}"


def wait_for(path, process, seconds=600):
    deadline = time.monotonic() + seconds
    while not path.exists():
        assert process.poll() is None, f"the command ended before {path.name} appeared"
        assert time.monotonic() < deadline, f"{path.name} never appeared"
        time.sleep(0.05)

import atexit
import contextlib
import io
import json
import os
import shutil
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from zoo.cli.main import main

ROOT = Path(__file__).parent.parent

os.environ["OMP_NUM_THREADS"] = "1"  # test workers run side by side
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="zoo-state-")  # where own runs are recorded
atexit.register(shutil.rmtree, os.environ["XDG_STATE_HOME"], ignore_errors=True)
os.environ["PYTHONPATH"] = str(ROOT)  # a child process imports `zoo` and `tests` from any folder

pytest_plugins = ["pytester", "tests.support.hub_fixture", "tests.support.skips"]


@pytest.fixture(scope="session", autouse=True)
def same_surroundings(tmp_path_factory):
    """Every test sees the same signals, terminal and current folder, however the suite was started.

    A hangup stays ignored under `nohup`, so a test sends one only to a process from `start_zoo`.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's `&` ignores it
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("current"))
        for name in (
            "FORCE_COLOR",
            "NO_COLOR",
            "PYTHON_COLORS",
            "TTY_COMPATIBLE",
            "TTY_INTERACTIVE",
            "SDL_VIDEODRIVER",
        ):
            patch.delenv(name, raising=False)
        for name, value in {"COLUMNS": "100", "LINES": "24", "TERM": "xterm"}.items():
            patch.setenv(name, value)
        yield


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def run_cli(*args):
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            status = main([str(arg) for arg in args])
        except SystemExit as stop:
            status = stop.code
    return Outcome(status, stdout.getvalue(), stderr.getvalue())


@pytest.fixture(scope="session")
def zoo_cli():
    """Run a `zoo` command in this process."""
    return run_cli


@pytest.fixture(scope="session")
def shared():
    """The folder of real public checkpoints, where there is one beside the checkout."""
    folder = ROOT.parent / "shared"
    if not (folder / "checkpoints").is_dir():
        pytest.skip("the real public checkpoints in ../shared are absent")
    return folder


def _tiny_run(tmp_path_factory, algo, env, steps, hyperparams):
    logs = tmp_path_factory.mktemp("logs")
    common = ["-f", logs, "--seed", 1, "--engine", "sb3", "--eval-episodes", 2, "--json"]
    outcome = run_cli("train", "--algo", algo, "--env", env, "-n", steps, *common, "--hyperparams", *hyperparams)
    return Path(outcome.json["run"])


@pytest.fixture(scope="session")
def ppo_run(tmp_path_factory):
    """A tiny finished run of PPO on CartPole with normalisation. Don't change it."""
    return _tiny_run(
        tmp_path_factory, "ppo", "CartPole", 1024, ["normalize:true", "n_envs:2", "n_steps:128", "n_epochs:2"]
    )


@pytest.fixture(scope="session")
def her_run(tmp_path_factory):
    """A tiny finished run of SAC+HER on FetchReach. Don't change it."""
    return _tiny_run(
        tmp_path_factory, "sac", "FetchReach", 150, ["learning_starts:120", "batch_size:32", "buffer_size:5000"]
    )

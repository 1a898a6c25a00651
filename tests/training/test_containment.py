"""A stranger's run folder runs no code, changes nothing outside itself, and can't ask for the whole machine."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import user_code
from tests.support.checkpoints import changed, members_of, write_zip
from tests.support.runs import MISHAPS, USER_CODE, final_zip, only_run
from zoo.api import train
from zoo.training import options

ZOO = Path(sys.executable).with_name("zoo")


@pytest.fixture
def stopped(zoo_cli, tmp_path):
    """A run with TensorBoard logs that Ctrl-C ended halfway."""
    user_code.SCRIPT[64] = user_code.ctrl_c
    zoo_cli(
        *("train", "--algo", "ppo", "--env", "Line", "-n", 128, "--gym-packages", USER_CODE, "--eval-episodes", 1),
        *("-f", tmp_path / "logs", "--tensorboard-log", tmp_path / "board"),
        *("--hyperparams", f"callback:{MISHAPS}", "n_envs:1", "n_steps:32", "batch_size:32", "n_epochs:1"),
    )
    user_code.SCRIPT.clear()
    return only_run(tmp_path / "logs")


def edit_point(run, change, member="resume/state.json"):
    point = max((run / "resume").iterdir())
    members = members_of(point)
    document = json.loads(members[member])
    change(document)
    write_zip(point, members | {member: json.dumps(document)})


def resume(zoo_cli, run, *flags):
    return zoo_cli("resume", run, "--trust", USER_CODE, "--trust", MISHAPS, *flags)


@pytest.mark.parametrize("command", ["eval . --episodes 1 --video out.mp4", "resume . -n 256 --vec-env subproc"])
def test_no_module_in_the_current_folder_is_imported(ppo_run, tmp_path, command):
    download = shutil.copytree(ppo_run, tmp_path / "download")
    for module in ("ctypes", "multiprocessing", "socket", "struct", "numpy", "torch", "zoo", "sitecustomize"):
        (download / f"{module}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'a').write({module!r})")
    done = subprocess.run([ZOO, *command.split()], cwd=download, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("run_id", ["0", "0123456789abcdef"])
@pytest.mark.parametrize("absolute", [False, True])
def test_a_folder_that_a_point_names_is_left_alone(zoo_cli, stopped, tmp_path, run_id, absolute):
    events = tmp_path / "mine" / f"events.out.tfevents.1.host.2.{run_id}"
    events.parent.mkdir()
    events.write_text("mine")

    def redirect(state):
        state["run"]["id"] = run_id
        folder = str(events.parent) if absolute else "../../../mine"
        state["logs"]["offsets"]["events"] |= {"folder": folder, "sizes": {}}

    edit_point(stopped, redirect)
    assert resume(zoo_cli, stopped).status == 0
    assert [(path, path.read_text()) for path in events.parent.iterdir()] == [(events, "mine")]


@pytest.mark.parametrize("key", ["batch_size", "n_steps", "n_epochs"])
def test_a_huge_recorded_size_is_refused_until_it_is_replaced(zoo_cli, ppo_run, tmp_path, key):
    source = changed(tmp_path / "huge.zip", final_zip(ppo_run), **{key: 10**9})
    command = ["resume", source, "-n", 64, "-f", tmp_path / "logs", "--eval-freq", -1]
    refusal = zoo_cli(*command)
    assert refusal.status == 2
    assert f"--hyperparams {key}:VALUE" in refusal.stderr
    assert zoo_cli(*command, "--hyperparams", f"{key}:8").status == 0


def test_a_point_cannot_ask_for_endless_evaluations(zoo_cli, stopped, monkeypatch):
    monkeypatch.setitem(options._MOST, "eval_episodes", 3)
    edit_point(stopped, lambda state: state["run"]["options"].update(eval_episodes=10**9))
    assert resume(zoo_cli, stopped).status == 0
    assert np.load(stopped / "evaluations.npz")["results"].shape[1] == 3


def test_a_point_cannot_ask_for_a_process_for_each_of_many_envs(zoo_cli, tmp_path):
    settings = {"n_envs": 40, "n_steps": 2, "batch_size": 80, "n_epochs": 1}
    run = train("ppo", "CartPole", n_timesteps=80, log_folder=tmp_path, eval_freq=-1, hyperparams=settings)
    edit_point(run, lambda state: state["run"]["options"].update(vec_env="subproc"))
    refusal = zoo_cli("resume", run, "-n", 80)
    assert refusal.status == 2
    assert "would start 40 processes" in refusal.stderr
    assert zoo_cli("resume", run, "-n", 80, "--vec-env", "dummy").status == 0

"""`--track` with each tracker's real client, on a store in the test's own folder."""

import json
import socket
import sqlite3
from contextlib import closing
from importlib.util import find_spec

import pytest
import torch

import zoo
from tests.support import user_code
from tests.support.runs import MISHAPS, final_zip, only_run
from tests.support.scripts import ppo
from zoo.run_folder import trackers
from zoo.training import delivery

TINY = ["n_envs:1", "n_steps:100", "batch_size:100", "n_epochs:1", f"callback:{MISHAPS}"]


def needs(client):
    return pytest.mark.skipif(not find_spec(client), reason=f"needs the {client} extra")


@pytest.fixture
def train(zoo_cli, tmp_path, monkeypatch):
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{name}": tmp_path for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")},
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "TRACKIO_DIR": tmp_path / "trackio",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)

    def train(*more):
        flags = ["-n", 400, "--seed", 1, "--eval-episodes", 1, "--save-freq", 200, *more]
        return zoo_cli("train", "--algo", "ppo", "--env", "CartPole", *flags, "--hyperparams", *TINY)

    yield train
    user_code.SCRIPT.clear()


@pytest.fixture
def crash_and_resume(train, zoo_cli, tmp_path, capfd):
    def crash_and_resume(*flags):
        user_code.SCRIPT[350] = user_code.crash
        with pytest.raises(RuntimeError):
            train("--video-freq", 400, *flags)
        assert zoo_cli("resume", only_run(tmp_path / "logs")).status == 0
        assert "can't be reached" not in capfd.readouterr().err

    return crash_and_resume


def rows(database, query):
    with closing(sqlite3.connect(database)) as connection:
        return connection.execute(query).fetchall()


@needs("mlflow")
def test_mlflow_gets_one_run_with_each_step_once(crash_and_resume, tmp_path):
    crash_and_resume("--track", "mlflow", "--name", "mine")
    database = tmp_path / "mlflow.db"
    assert rows(database, "select name, status from runs") == [("mine", "FINISHED")]
    assert rows(database, "select value from params where key = 'n_steps'") == [("100",)]
    assert rows(database, "select step from metrics where key = 'train/loss'") == [(100,), (200,), (300,), (400,)]
    assert {path.name for path in (tmp_path / "mlruns").rglob("*.*")} == {"CartPole-v1.zip", "400_steps.gif"}


@needs("trackio")
def test_trackio_gets_one_run_with_each_step_once(crash_and_resume, tmp_path):
    crash_and_resume("--track", "trackio", "--track-project", "poles")
    logged = rows(tmp_path / "trackio/poles.db", "select run_id, step, metrics from metrics order by step")
    assert len({run for run, _, _ in logged}) == 1
    assert [step for _, step, metrics in logged if "train/loss" in json.loads(metrics)] == [100, 200, 300, 400]
    agent = final_zip(only_run(tmp_path / "logs")).read_bytes()
    stored = [path for path in (tmp_path / "trackio").rglob("*") if path.is_file()]
    assert any(path.suffix == ".gif" for path in stored)
    assert any(path.read_bytes() == agent for path in stored)


@needs("wandb")
def test_a_bare_track_is_wandb_and_a_resume_keeps_its_id(crash_and_resume, tmp_path):
    crash_and_resume("--track", "--wandb-project-name", "poles", "-tags", "first-try")
    first, second = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert first.name == second.name
    assert all(word in first.read_bytes() for word in (b"poles", b"first-try", b"n_epochs", b"train/loss"))
    assert all(word in second.read_bytes() for word in (b"CartPole-v1.zip", b".gif", b"eval/mean_reward"))


@needs("mlflow")
def test_an_outage_does_not_stop_training(train, tmp_path, monkeypatch, capfd):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        assert train("--track", "mlflow", "--json").json["num_timesteps"] == 400
    assert "mlflow can't be reached" in capfd.readouterr().err


@needs("mlflow")
@pytest.mark.slow
def test_rounds_are_one_run_and_odd_names_are_mended(train, tmp_path, monkeypatch):
    def record(locals_, _):
        locals_["self"].logger.record("/bonus//a/", 1.0)
        locals_["self"].logger.record("bonus//a", torch.tensor(2.0))
        return True

    monkeypatch.setattr(delivery, "FEW_ROUNDS", 1)
    model = ppo("CartPole-v1")
    for _ in range(4):
        zoo.learn(model, 32, record, folder="run", track="mlflow", engine="sb3")
    delivery._settle_all(is_exiting=True)
    assert rows(tmp_path / "mlflow.db", "select status from runs") == [("FINISHED",)]
    assert rows(tmp_path / "mlflow.db", "select step from metrics where key = 'bonus/a'") == [
        (32,),
        (64,),
        (96,),
        (128,),
    ]
    assert rows(tmp_path / "mlflow.db", "select distinct value from metrics where key = 'bonus/a_'") == [(2.0,)]


def test_a_refused_value_is_dropped_alone_with_the_reason(tmp_path, monkeypatch, capsys):
    taken = []

    class Picky:
        def __init__(self, run):
            self.end = lambda state, step: taken.append(state)

        def metrics(self, values, step):
            if "bad" in values:
                raise ValueError("no such name at https://me:hunter2@localhost")
            taken.extend(key for key in values if key != trackers.STEP)

    events = [["metrics", {"bad": 1.0, "good": 2.0}, step] for step in (1, 2)] + [["end", "finished", 2]]
    monkeypatch.setitem(trackers._CLIENTS, "mlflow", Picky)
    monkeypatch.setattr("sys.stdin", map(json.dumps, events))
    (tmp_path / "record").write_text(json.dumps({"tracker": "mlflow", "sent": {}, "resumed_after": {}}))
    trackers.forward(tmp_path / "record")
    assert taken == ["good", "good", "finished"]
    assert capsys.readouterr().err.count("refuses bad (ValueError: no such name at https://me:<secret>@") == 1


def test_a_missing_client_is_refused_before_training(train, tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.training.options.find_spec", lambda name: None)
    outcome = train("--track", "trackio")
    assert outcome.status == 2
    assert "pip install '.[trackio]'" in outcome.stderr
    assert not (tmp_path / "logs").exists()

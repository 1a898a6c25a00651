import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import zoo
from tests.support.checkpoints import PPO
from tests.support.repos import rl_zoo_run, stock_zip, write_files
from zoo.run_folder.folder import locked

ROOT = Path(__file__).parents[2]


def write_run(folder, state="finished", *, steps=1000, rewards=(1,), name=None, seed=1, algo="ppo", config=""):
    status = {"format": 1, "state": state, "name": name, "num_timesteps": steps, "total_timesteps": 1000}
    files = {
        "status.json": json.dumps(status | {"message": "the loss is NaN" if state == "failed" else None}),
        "Maze-v0/args.yml": f"algo: {algo}\nenv: Maze-v0\nseed: {seed}\n",
        "Maze-v0/config.yml": f"n_timesteps: {steps}\ngamma: 0.9\n{config}",
        "Maze-v0.zip": PPO.read_bytes(),
        f"resume/{steps:012d}.zip": "point",
        "replay_buffer.pkl": "buffer",
    }
    write_files(folder, files)
    if rewards:
        results = [[reward, np.nan] for reward in rewards]
        np.savez(folder / "evaluations.npz", timesteps=100 * np.arange(1, len(rewards) + 1), results=results)
    return folder


def column(rows, key):
    return {Path(row["run"]).name: row[key] for row in rows}


def test_a_run_is_live_only_while_it_holds_its_lock(tmp_path):
    for name, state in {"live": "running", "killed": "running", "done": "finished", "nan": "failed"}.items():
        write_run(tmp_path / name, state)
    with locked(tmp_path / "live"):
        states = column(zoo.runs(tmp_path), "state")
    assert states == {"live": "running", "killed": "stopped", "done": "finished", "nan": "failed"}


def test_the_table_and_the_json(zoo_cli, tmp_path):
    write_run(tmp_path / "a", "failed", steps=400, rewards=[1, 9, 4], name="\x1b[2Jfirst", seed=7)
    write_run(tmp_path / "b", rewards=(), config="policy_kwargs: dict(net_arch=[8], activation_fn=nn.ReLU)")
    write_run(tmp_path / "c", config="policy_kwargs: dict(activation_fn=nn.ReLU, net_arch=[4])")
    write_run(tmp_path / "d", algo="sac", config="tau: 0.1")
    first, second, _, alone = zoo_cli("runs", tmp_path, "--json").json
    assert first["best_evaluation"] == {"num_timesteps": 200, "mean_reward": 9, "success_rate": None}
    assert first["last_evaluation"]["mean_reward"] == 4
    assert first["progress"] == 0.4
    assert first["seed"] == 7
    assert first["disk_bytes"] == sum(path.stat().st_size for path in (tmp_path / "a").rglob("*") if path.is_file())
    assert second["settings"] == {"policy_kwargs.activation_fn": "nn.ReLU", "policy_kwargs.net_arch": [8]}
    assert second["best_evaluation"] is None
    assert alone["settings"] == {}
    text = zoo_cli("runs", tmp_path).stdout
    words = ["a", "\\x1b[2Jfirst", "ppo", "Maze-v0", "failed", "400", "40%", "9.00", "4.00", "7"]
    assert text.splitlines()[1].split()[:10] == words
    assert "3 finished, 1 failed" in text
    assert "failed: the loss is NaN" in text


@pytest.mark.parametrize(
    ("flags", "order"),
    [
        ([], "2 9 10"),
        (["--sort", "best"], "10 2 9"),
        (["--sort", "best", "--reverse"], "2 10 9"),
        (["--sort", "last"], "2 10 9"),
        (["--sort", "tau"], "9 10 2"),
    ],
)
def test_sorting(zoo_cli, tmp_path, flags, order):
    for name, rewards, tau in (("2", [0], 10), ("10", [5, -1], 2), ("9", [], 1)):
        write_run(tmp_path / name, rewards=rewards, config=f"tau: {tau}")
    assert list(column(zoo_cli("runs", tmp_path, "--json", *flags).json, "run")) == order.split()


def test_folders_without_a_status(tmp_path):
    write_files(tmp_path / "ppo/CartPole-v1_1", rl_zoo_run())
    write_files(tmp_path / "ppo/CartPole-v1_2", {**rl_zoo_run(), "CartPole-v1.zip": stock_zip(300)})
    shutil.copytree(ROOT / "tests/fixtures/format1", tmp_path / "first-release")
    write_files(tmp_path / "other", {"status.json": '{"state": []}', "README.md": ""})
    rows = [(row["algorithm"], row["state"], row["num_timesteps"]) for row in zoo.runs(tmp_path)]
    assert rows == [("sac", "stopped", 130), ("ppo", "finished", 1000), ("ppo", "stopped", 300)]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows which files are open")
def test_a_run_of_rl_zoo_is_running_while_it_writes_its_monitor(tmp_path):
    write_files(tmp_path / "run", {**rl_zoo_run(), "CartPole-v1.zip": stock_zip(300)})
    with (tmp_path / "run/0.monitor.csv").open("a"):
        assert column(zoo.runs(tmp_path), "state") == {"run": "running"}
    with (tmp_path / "run/0.monitor.csv").open():
        assert column(zoo.runs(tmp_path), "state") == {"run": "stopped"}


def test_rl_zoos_runs(shared):
    rows = zoo.runs(shared / "checkpoints/rl-zoo")
    assert len(rows) > 10
    assert all(row["num_timesteps"] and row["env"] and row["seed"] is not None for row in rows)


def test_our_own_run_is_listed_without_torch(ppo_run):
    code = "import json, sys, zoo; print(json.dumps([zoo.runs(sys.argv[1]), 'torch' in sys.modules]))"
    (row,), imported = json.loads(subprocess.check_output([sys.executable, "-c", code, ppo_run]))
    assert row["state"] == "finished"
    assert row["num_timesteps"] == 1024
    assert row["progress"] == 1
    assert imported is False
    assert row["last_evaluation"]["mean_reward"] == np.load(ppo_run / "evaluations.npz")["results"][-1].mean()


def test_cleaning_asks_first_and_takes_only_from_finished_runs(zoo_cli, tmp_path, monkeypatch):
    logs = tmp_path / "logs"
    done, outside = write_run(logs / "done"), write_run(tmp_path / "outside")
    write_run(logs / "stopped", "stopped")
    write_run(logs / "extended")
    (write_run(logs / "damaged") / "Maze-v0.zip").write_bytes(PPO.read_bytes()[:999])
    (logs / "link").symlink_to(outside)
    shutil.rmtree(write_run(logs / "linking") / "resume")
    (logs / "linking/resume").symlink_to(outside / "resume")

    def files():
        return {path for path in tmp_path.rglob("[!.]*") if path.is_file()}

    before, spare = files(), {done / "resume/000000001000.zip", done / "replay_buffer.pkl"}
    spare.add(logs / "linking/replay_buffer.pkl")
    with locked(logs / "extended"):
        assert {Path(file["path"]) for file in zoo_cli("runs", logs, "--clean", "--json").json["files"]} == spare
        for answer, gone in (("", set()), ("n\n", set()), ("y\n", spare)):
            monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
            outcome = zoo_cli("runs", logs, "--clean")
            assert "replay_buffer.pkl" in outcome.stdout
            assert before - files() == gone
    assert "damaged is left as it is" in outcome.stderr
    assert zoo_cli("runs", logs, "--clean", "--yes").stdout.endswith("Freed 11 B.\n")
    assert zoo.runs(outside, clean=True)[0]["state"] == "finished"
    assert not list(outside.glob("resume/*"))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [(["absent"], "no folder absent"), ([".", "--sort", "bets"], "Did you mean best"), ([".", "-y"], "Add --clean")],
)
def test_mistakes(zoo_cli, tmp_path, monkeypatch, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    outcome = zoo_cli("runs", *arguments)
    assert outcome.status == 2
    assert complaint in outcome.stderr

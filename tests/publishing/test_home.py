"""The repo of `push_to` as a run's home. Each folder stands for a machine."""

import io
import json
import math
import threading
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor

import zoo
import zoo.train
from tests.support.repos import until
from tests.support.scripts import OFF_POLICY, Crash, line, ppo, weights
from zoo.publishing import push
from zoo.training import delivery

REPO = "me/job"
KEY = "sesame-4711-open"


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(push, "record_player", lambda *_: None)
    monkeypatch.setattr("zoo.publishing.contents.plot", lambda *_: None)
    monkeypatch.chdir(tmp_path)


def script(folder, crash=math.inf, rounds=(256,), callbacks=list, build=ppo, **options):
    """The weights after each round. `crash` counts the steps of all rounds."""
    model, seen, own = build(), [], callbacks()
    options = {"push_to": REPO, "engine": "sb3", "save_freq": 64, "progress_bar": False} | options
    try:
        for steps in rounds:
            zoo.learn(model, steps, [*own, Crash(crash)], folder=folder, **options)
            seen.append(weights(model))
            crash -= steps
    except RuntimeError as error:
        assert str(error) == "preempted"
    delivery._settle_all(is_exiting=True)
    return seen


def progress(hub):
    return json.loads(hub.repos[REPO].files["resume/progress.json"])


def episodes(folder):
    return [
        row.split(",")[:2]
        for path in sorted(Path(folder).glob("*.csv"))[:2]
        for row in path.read_text().splitlines()[2:]
    ]


def test_a_fresh_machine_goes_on_with_the_logs_and_the_best_model(hub, capsys):
    scored = {"eval_env": line, "eval_freq": 64, "eval_episodes": 1}
    whole = script("whole", push_to=None, **scored)
    script("first", crash=200, **scored)
    assert script("second", **scored) == whole
    stderr = capsys.readouterr().err
    assert "from step 192" in stderr
    assert "not exact" not in stderr
    assert episodes("second") == episodes("whole")
    assert list(np.load("second/evaluations.npz")["timesteps"]) == [64, 128, 192, 256]
    assert weights(zoo.load("second", load_best=True).model) == weights(zoo.load("whole", load_best=True).model)

    commits = len(hub.repos[REPO].commits)
    assert script(None, **scored) == whole
    assert "Training" not in capsys.readouterr().err
    assert len(hub.repos[REPO].commits) == commits
    assert zoo.inspect("logs")["num_timesteps"] == 256

    assert script("first", **scored) == whole
    assert "Training" not in capsys.readouterr().err


def test_a_log_whose_lines_stayed_behind_is_named(hub, capsys):
    script("first", crash=200, build=lambda: ppo(Monitor(line(), "mine")))
    script("second", build=lambda: ppo(Monitor(line(), "mine")))
    assert "the earlier lines of mine.monitor.csv stayed on the machine" in capsys.readouterr().err


def test_many_rounds_take_few_commits_and_come_back(hub, monkeypatch, capsys):
    monkeypatch.setattr(delivery, "FEW_ROUNDS", 1)
    rounds = [64] * 8
    whole = script("whole", rounds=rounds, push_to=None)
    script("first", crash=64 * 5 + 10, rounds=rounds)
    assert progress(hub)["round"] == 4
    assert progress(hub)["has_next_round"]
    assert script("second", rounds=rounds) == whole
    assert "not exact" not in capsys.readouterr().err
    assert progress(hub)["steps"] == 64 * 8
    assert progress(hub)["is_published"]
    assert len(hub.repos[REPO].commits) <= 9
    bundles = [content for name, content in hub.repos[REPO].files.items() if "rounds/" in name]
    sent = sorted(name for content in bundles for name in zipfile.ZipFile(io.BytesIO(content)).namelist())
    assert sent == [f"{index:06d}.zip" for index in range(7)]


@pytest.mark.slow
def test_an_env_that_cannot_be_copied_is_put_back_after_it_is_scored(hub, capsys):
    def build():
        (env := line()).lock = threading.Lock()
        return ppo(env)

    how = {"rounds": [32, 32], "build": build, "reset_num_timesteps": False}
    assert script("pushed", **how) == script("plain", push_to=None, **how)
    assert progress(hub)["is_published"]


def test_a_run_that_began_in_an_outage_leaves_the_repos_progress(hub, capsys):
    script("first", crash=200)
    hub.fail("", 503)
    model = ppo()

    def heal(*_):
        hub.heal()
        return True

    zoo.learn(model, 64, heal, folder="second", push_to=REPO, engine="sb3")
    assert "stays as it is" in capsys.readouterr().err
    assert progress(hub)["steps"] == 192


def test_another_models_unfinished_run_is_refused_unless_forced(hub, zoo_cli):
    script("first", crash=200)
    with pytest.raises(zoo.ZooError, match=r"(?s)unfinished run of another model.*gamma: .* in the repo, 0.5 now"):
        script("second", build=lambda: ppo(gamma=0.5))
    assert not Path("second").exists()
    assert "unfinished run" in zoo_cli("train", "--algo", "ppo", "--env", "CartPole", "--push-to", REPO).stderr
    with pytest.raises(zoo.ZooError, match="would take back"):
        zoo.push(ppo(), REPO)
    script("second", crash=10, build=lambda: ppo(gamma=0.5), force=True)
    assert progress(hub)["steps"] == 0


def test_a_finished_run_is_not_replaced_by_a_shorter_one(hub):
    script("first", rounds=[128])
    with pytest.raises(zoo.ZooError, match="128 steps, which this one of 64 would take back"):
        script("second", rounds=[64], build=lambda: ppo(gamma=0.5))
    script("second", rounds=[128], build=lambda: ppo(gamma=0.5))
    assert zoo.load(REPO).model.gamma == 0.5


def test_the_run_stays_when_its_agent_is_pushed_again(hub):
    script("first", rounds=[32], build=lambda: ppo("CartPole-v1"))
    model = zoo.load("first").model
    zoo.push(model, REPO, env="CartPole-v1", episodes=1)
    assert progress(hub)["steps"] == 32
    model.policy.action_net.bias.data += 1
    zoo.push(model, REPO, env="CartPole-v1", episodes=1)
    assert "resume/point.zip" not in hub.repos[REPO].files


def test_only_the_users_own_repo_is_taken(hub, monkeypatch):
    script("first", crash=100)
    monkeypatch.setenv("HF_TOKEN", "hf_loopback_other")
    with pytest.raises(zoo.ZooError, match="no permission"):
        script("second")
    assert not Path("second").exists()


def test_only_a_runs_own_files_are_unpacked(hub, tmp_path):
    script("first", crash=100)
    content = io.BytesIO(hub.repos[REPO].files["resume/logs.zip"])
    with zipfile.ZipFile(content, "a") as archive:
        for name in ("../0.monitor.csv", "zoo-logs/../../progress.csv", "train.py"):
            archive.writestr(name, "")
    hub.add(REPO, {"resume/logs.zip": content.getvalue()})
    script("second", crash=100)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "second"]
    assert not Path("second/train.py").exists()


class Collects(BaseCallback):
    def _on_step(self):
        key = "-".join(["sesame", "4711", "open"])
        shapes = [key.encode(), Path(key), {key: 1}, {key}, bytearray(key.encode()), np.array([key]), np.str_(key)]
        self.seen = [key, *shapes, np.array([key.encode()]), io.StringIO(key), ValueError(key)]
        return True


class Levels(BaseCallback):
    level = "easy"

    def _on_step(self):
        self.level = "hard" if self.num_timesteps == 10 else self.level
        return True


class Lists(BaseCallback):
    def __init__(self):
        super().__init__()
        self.steps = []

    def _on_step(self):
        self.steps.append(self.num_timesteps)
        return True


def unzipped(content):
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return content
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return b"".join(unzipped(archive.read(name)) for name in archive.namelist())


def test_found_text_stays_on_the_machine_and_the_resume_says_so(hub, capsys):
    script("first", crash=100, callbacks=lambda: [Collects()])
    uploaded = b"".join(unzipped(content) for files in hub.repos[REPO].commits.values() for content in files.values())
    for encoding in ("utf-8", "utf-32-le"):
        assert KEY.encode(encoding) not in uploaded
    script("second", crash=100, callbacks=lambda: [Collects()])
    assert "not exact, because Collects's seen is text, which stayed on the machine" in capsys.readouterr().err


def test_text_in_hers_infos_stays_on_the_machine(hub, capsys):
    class Tells(gym.Wrapper):
        def step(self, action):
            *result, info = super().step(action)
            return *result, info | {"who": KEY.upper(), "all": np.array([KEY.upper()] * 100)}

    def build():
        her = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
        return DQN("MultiInputPolicy", Tells(BitFlippingEnv(4)), **her, **OFF_POLICY)

    for folder in ("first", "second"):
        script(folder, crash=70, build=build)
    for encoding in ("utf-8", "utf-32-le"):
        assert KEY.upper().encode(encoding) not in unzipped(hub.repos[REPO].files["resume/point.zip"])
    assert "not exact if compute_reward reads text" in capsys.readouterr().err


def test_text_that_the_script_spells_out_comes_back(hub, capsys):
    script("first", crash=100, callbacks=lambda: [Levels()])
    levels = Levels()
    script("second", crash=100, callbacks=lambda: [levels])
    assert levels.level == "hard"
    assert "not exact" not in capsys.readouterr().err


@pytest.mark.slow
def test_zoo_resume_keeps_the_curve_and_the_run(hub, zoo_cli):
    build = {"build": lambda: ppo("CartPole-v1")}
    script("whole", push_to=None, **build)
    script("first", crash=200, **build)
    run = progress(hub)["run"]
    resumed = zoo_cli("resume", REPO, "--push-to", REPO, "--eval-freq", -1, "--json")
    assert episodes(resumed.json["run"])[:5] == episodes("whole")[:5]
    assert progress(hub)["run"] == run
    assert progress(hub)["steps"] == 256


def test_zoo_resume_applies_objects_only_from_the_users_repo(hub, monkeypatch):
    how = {"eval_freq": -1, "engine": "sb3"}
    recipe = {"n_envs": 1, "n_steps": 32, "batch_size": 32, "n_epochs": 1}
    own = [Lists(), Crash(40)]
    with pytest.raises(RuntimeError):
        zoo.train.train(
            "ppo", "CartPole-v1", n_timesteps=64, hyperparams=recipe, callback=own, save_freq=32, push_to=REPO, **how
        )
    zoo.resume(REPO, callback=[mine := Lists()], **how)
    assert len(mine.steps) == 64
    monkeypatch.setenv("HF_TOKEN", "hf_loopback_other")
    zoo.resume(REPO, callback=[theirs := Lists()], **how)
    assert len(theirs.steps) == 32


@pytest.mark.slow
def test_a_script_that_goes_idle_is_published(hub, monkeypatch):
    monkeypatch.setattr(delivery, "FEW_ROUNDS", 1)
    model = ppo("CartPole-v1")
    for _ in range(3):
        zoo.learn(model, 32, folder="run", push_to=REPO, engine="sb3", reset_num_timesteps=False)
    until(lambda: progress(hub)["is_published"] and progress(hub)["steps"] == 96)
    assert zoo.inspect(REPO)["num_timesteps"] == 96

"""State at the edges of what a resume point can hold, and what is said of the rest."""

import collections
import contextlib
import copy
import datetime
import decimal
import json
import logging
import math
import os
import shutil
import socket
import subprocess
import threading
import unittest.mock
import weakref
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor, load_results

import zoo
from tests.support.checkpoints import members_of, write_zip
from tests.support.runs import differing
from tests.support.scripts import TINY_PPO, Crash, assert_resumes_exactly, interrupted, line, ppo
from tests.support.user_code import Restful
from zoo.api import train


class Keeper(BaseCallback):
    """Gains a value in the middle of training."""

    def __init__(self, make):
        super().__init__()
        self.make, self.kept = make, None

    def _on_step(self):
        self.kept = self.make(self) if self.n_calls == 2 else self.kept
        return True


def brought_back(make, folder):
    zoo.learn(ppo(), 64, first := Keeper(make), folder=folder, engine="sb3")
    zoo.learn(ppo(), 64, again := Keeper(make), folder=folder, engine="sb3")
    return first.kept, again.kept


def test_no_value_comes_back_as_another_type(tmp_path, capsys):
    def make(_):
        return [
            *(np.float32(0.1), np.uint8(3), np.bool_(True), -0.0, math.inf, 2**80, 1j, b"\xff", "é", np.str_("a")),
            *({1, 2}, frozenset("ab"), range(3), slice(1, None), bytearray(b"a"), Path("a/b"), decimal.Decimal("1.10")),
            *(collections.deque([1], 3), collections.OrderedDict(b=1, a=2), collections.Counter("aab"), {(1, 2): None}),
            *(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(1), np.datetime64("2020-01-02")),
            *(np.array(["a", "bc"]), np.array([None, (1,)], object), np.ones(2, [("x", "i2"), ("y", "f4", 2)])),
            *(np.float16(1), np.zeros((0, 2)), np.array(3), np.dtype("i2"), torch.Size([2]), torch.float16, np.tanh),
            *(torch.ones(2, dtype=torch.bfloat16), torch.ones(1, requires_grad=True), torch.nn.ReLU, int, torch.tanh),
            *(pd.Timestamp("2020-01-02", tz="UTC"), pd.NaT, pd.Series([1, None], dtype="Int64", name="n")),
            pd.DataFrame({"a": pd.Categorical(["x", "y"]), 2: [0.5, 1], "c": ["u", None]}).set_index(
                ["c", 2], drop=False
            ),
            gym.spaces.Dict({"a": gym.spaces.Discrete(2)}),
        ]

    first, again = brought_back(make, tmp_path)
    assert [(type(each), repr(each)) for each in again] == [(type(each), repr(each)) for each in first]
    assert "note" not in capsys.readouterr().err


def test_memory_order_and_shared_objects_come_back(tmp_path):
    def make(_):
        shared = [
            np.ones((2, 3, 4)).transpose(1, 2, 0).copy("K"),
            torch.ones(1, 2, 3, 4).to(memory_format=torch.channels_last),
        ]
        shared.append(shared)
        return shared

    first, again = brought_back(make, tmp_path)
    assert again[0].strides == first[0].strides
    assert again[1].stride() == first[1].stride()
    assert again[2] is again


@pytest.mark.parametrize("how", ["deepcopy", "load"])
def test_a_copy_of_the_model_comes_back_able_to_act_and_to_learn(tmp_path, capsys, how):
    def make(callback):
        callback.model.save(tmp_path / "copy")
        return (
            copy.deepcopy(callback.model) if how == "deepcopy" else PPO.load(tmp_path / "copy", make_vec_env(line, 2))
        )

    first, again = brought_back(make, tmp_path / "run")
    assert np.array_equal(again.policy.parameters_to_vector(), first.policy.parameters_to_vector())
    assert again.learn(64).num_timesteps == 64
    assert "note" not in capsys.readouterr().err


class Rows(Restful):
    """Reads its episodes from a generator and a file."""

    def __init__(self, path):
        super().__init__()
        self.file, self.levels = Path(path).open(), (level / 7 for level in range(1000))  # noqa: SIM115

    def reset(self, **kwargs):
        self.bonus = next(self.levels) + int(self.file.readline())
        return super().reset(**kwargs)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * self.bonus, *rest


class Hooks(BaseCallback):
    def _on_training_start(self):
        self.calls, self.masses = 0, [env.unwrapped.model.body_mass[1:] for env in self.training_env.envs]
        self.log = Path(os.devnull).open("w")  # noqa: SIM115

    def _on_step(self):
        print(self.calls, file=self.log)
        if self.n_calls == 20:
            self.handle = self.model.policy.action_net.register_forward_hook(lambda _m, _i, out: out / 2)
        if self.n_calls == 100:
            self.handle.remove()
        for mass in self.masses:
            mass *= 1.001
        return True


def test_a_generator_and_a_file_go_on_from_their_places(tmp_path, capsys):
    (tmp_path / "rows").write_text("".join(f"{row % 5}\n" for row in range(1000)))
    assert_resumes_exactly(lambda: ppo(Rows(tmp_path / "rows")), tmp_path, capsys, 256)


def test_hooks_and_a_simulators_arrays_come_back(tmp_path, capsys):
    build = lambda: ppo(make_vec_env("Hopper-v5", 2))  # noqa: E731
    assert_resumes_exactly(build, tmp_path, capsys, 256, lambda: [Hooks()], engine="sb3")


def test_a_socket_is_named_before_the_first_step(tmp_path, capsys):
    with socket.socket() as unconnected:
        env = Restful()
        env.link = unconnected
        with pytest.raises(RuntimeError):
            zoo.learn(ppo(env), 64, Crash(0), folder=tmp_path)
    assert "a resume point can't hold Restful's link (socket)" in capsys.readouterr().err


def test_a_new_object_of_another_library_is_named_and_never_built(tmp_path, capsys):
    _, again = brought_back(lambda _: subprocess.CompletedProcess("", 0), tmp_path)
    said = capsys.readouterr().err
    assert again is None
    assert "can't hold Keeper's kept (CompletedProcess)" in said
    assert "not exact, because Keeper's kept can't be saved" in said


@pytest.mark.parametrize("name", [["subprocess", "Popen"], ["stable_baselines3.common.logger", "os.system"]])
def test_a_point_cannot_name_a_class_outside_the_allow_list(tmp_path, capsys, name):
    zoo.learn(ppo(), 64, Keeper(lambda _: torch.nn.Softsign), folder=tmp_path)
    (point,) = tmp_path.glob("resume/*.zip")
    members = members_of(point)
    text = (
        members["resume/state.json"].decode().replace('["torch.nn.modules.activation", "Softsign"]', json.dumps(name))
    )
    write_zip(point, members | {"resume/state.json": text})
    zoo.learn(ppo(), 64, again := Keeper(None), folder=tmp_path)
    assert again.kept is None
    assert f"Keeper's kept needs {'.'.join(name)}" in capsys.readouterr().err


def test_what_never_changes_is_not_stored(tmp_path, capsys):
    def build():
        env = Restful()
        env.prices = pd.DataFrame(
            np.random.default_rng(0).random((200_000, 4)), pd.date_range("2020", periods=200_000, freq="min")
        )
        env.secret = "not for any file"
        return ppo(env)

    interrupted(build, tmp_path, 128)
    (point,) = tmp_path.glob("resume/*.zip")
    assert point.stat().st_size < 500_000
    assert b"not for any file" not in point.read_bytes()
    assert "note" not in capsys.readouterr().err


@pytest.mark.parametrize(("make", "is_found"), [(lambda _: "hard", True), (lambda _: "level " + str(3), False)])
def test_without_its_private_member_a_point_has_only_the_scripts_own_text(tmp_path, capsys, make, is_found):
    zoo.learn(ppo(), 64, first := Keeper(make), folder=tmp_path)
    (point,) = tmp_path.glob("resume/*.zip")
    write_zip(point, {name: content for name, content in members_of(point).items() if "private" not in name})
    assert first.kept.encode() not in b"".join(members_of(point).values())
    zoo.learn(ppo(), 64, again := Keeper(make), folder=tmp_path)
    assert again.kept == (first.kept if is_found else None)
    assert ("not exact, because Keeper's kept is text" in capsys.readouterr().err) != is_found


def test_a_replay_that_fails_is_never_passed_as_exact(tmp_path, capsys, monkeypatch):
    class Windy(Restful):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + float(os.environ["WIND"]), *rest

    for steps, wind in ((32, "0"), (64, "1")):
        monkeypatch.setenv("WIND", wind)
        zoo.learn(ppo(Windy()), steps, folder=tmp_path)
    assert "can't be confirmed as exact: replaying the open episode of Windy" in capsys.readouterr().err


def test_a_setting_that_shows_in_the_open_episode_is_refused(tmp_path):
    def build(scale):
        return ppo(gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: reward * scale))

    zoo.learn(build(1.0), 32, folder=tmp_path)
    with pytest.raises(zoo.ZooError, match=r"the variable scale: 1\.0 in the folder, 0\.1 now"):
        zoo.learn(build(0.1), 64, folder=tmp_path)


class Priced(Restful):
    def __init__(self):
        super().__init__()
        self.price = float(os.environ.get("PRICE") or np.random.default_rng().random())

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward - self.price, *rest


def test_a_setting_that_the_env_reads_itself_is_refused_too(tmp_path, monkeypatch):
    monkeypatch.setenv("PRICE", "1")
    zoo.learn(ppo(Priced()), 32, folder=tmp_path)
    monkeypatch.setenv("PRICE", "0.25")
    with pytest.raises(zoo.ZooError, match=r"price: 1\.0 in the folder, 0\.25 now"):
        zoo.learn(ppo(Priced()), 64, folder=tmp_path)


def test_a_setting_that_the_env_draws_without_a_seed_does_not_stop_a_resume(tmp_path, capsys):
    for steps in (32, 64):
        zoo.learn(ppo(Priced()), steps, folder=tmp_path)
    assert "not exact, because the script now builds Priced's price with other numbers" in capsys.readouterr().err


class Harder(Restful):
    """Its level shows only in later episodes, and its layout is drawn as it is built."""

    def __init__(self):
        super().__init__()
        self.layout, self.returns = np.random.random(), []

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.returns.append(reward)
        return observation, reward * (self.layout + (len(self.returns) > 150)), *rest


def test_zoo_resume_brings_back_the_users_objects_only_from_their_own_point(tmp_path, capsys, monkeypatch):
    how = {
        "n_timesteps": 192,
        "seed": 1,
        "hyperparams": {"n_steps": 32, "n_epochs": 1},
        "eval_freq": -1,
        "save_freq": 64,
    }
    whole = train("ppo", Harder, folder=tmp_path / "whole", **how)
    with pytest.raises(RuntimeError):
        train("ppo", Harder, folder=tmp_path / "run", callback=Crash(140), **how)
    shutil.copytree(tmp_path / "run", tmp_path / "download")
    zoo.resume(tmp_path / "run", callback=Crash(math.inf))
    assert differing(tmp_path / "run/Harder.zip", whole / "Harder.zip") == []
    assert "exact" not in capsys.readouterr().err
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    zoo.resume(tmp_path / "download", env=Harder)
    assert "no other attribute of your envs" in capsys.readouterr().err


def test_objects_that_cannot_be_looked_at_stop_no_run(tmp_path, capsys):
    class Touchy:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    def build():
        env = Restful()
        env.odd = [Touchy(), weakref.proxy(Restful()), unittest.mock.Mock(), {Touchy(), Touchy()}, threading.local()]
        return ppo(env)

    assert_resumes_exactly(build, tmp_path, capsys, 256)


def test_the_logs_that_a_script_empties_get_their_rows_back(tmp_path):
    def script(folder, crash_at):
        folder.mkdir(exist_ok=True)
        model = ppo(monitor := Monitor(line(), str(folder)))
        monitor.t_start -= 60 * (crash_at < math.inf)  # the killed run has taken longer than the next will
        model.set_logger(configure(str(folder), ["csv"]))
        with contextlib.suppress(RuntimeError):
            zoo.learn(model, 128, Crash(crash_at), folder=folder / "run", save_freq=64)
        return load_results(str(folder))["r"].tolist(), pd.read_csv(folder / "progress.csv")["train/loss"].tolist()[1:]

    expected = script(tmp_path / "whole", math.inf)
    script(tmp_path / "killed", 110)
    for _ in range(2):
        assert script(tmp_path / "killed", math.inf) == expected


class Curious(BaseCallback):
    """Its target network and its task are drawn without a seed, and its bar is opened late."""

    def __init__(self):
        super().__init__()
        torch.seed()
        self.target, self.flag, self.bar = torch.nn.Linear(1, 1), threading.Event(), None

    def _on_training_start(self):
        self.task = os.urandom(4).hex()

    def _on_step(self):
        self.bar = self.bar or logging.LoggerAdapter(logging.getLogger(__name__))
        self.bar.debug("step")
        self.flag.set()
        return True


def test_what_was_drawn_without_a_seed_comes_back(tmp_path, capsys):
    first, again = Curious(), Curious()
    zoo.learn(ppo(), 64, first, folder=tmp_path)
    zoo.learn(ppo(), 64, again, folder=tmp_path)
    again.bar.debug("a call that goes nowhere")
    assert torch.equal(again.target.weight, first.target.weight)
    assert again.task == first.task
    assert again.flag.is_set()
    assert "note" not in capsys.readouterr().err


def test_an_envs_own_generator_is_wound_back_for_the_replay(tmp_path, capsys):
    interrupted(lambda: PPO("MultiInputPolicy", BitFlippingEnv(4), **TINY_PPO), tmp_path, 256)
    assert "exact" not in capsys.readouterr().err

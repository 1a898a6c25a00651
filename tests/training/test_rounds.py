"""Several calls of `zoo.learn` with one live model are the rounds of one run."""

import functools
import gc
import math
import signal
import weakref
import zipfile
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
from sb3_contrib import ARS, MaskablePPO
from stable_baselines3 import A2C, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import zoo
from tests.support.runs import progress
from tests.support.scripts import OFF_POLICY, TINY_PPO, Crash, line, ppo, weights
from tests.support.user_code import Doors, GoalLine
from zoo.run_folder.history import read_run

KEEP = {"reset_num_timesteps": False}


def rounds(model, count, steps=64, callback=None, **options):
    snapshots = []
    for _ in range(count):
        folder = zoo.learn(model, steps, callback, **options)
        snapshots.append(weights(model))
    return folder, snapshots


@pytest.mark.parametrize("resets", [False, True])
def test_a_run_of_many_rounds_has_one_curve_and_one_row(tmp_path, resets):
    folder, _ = rounds(ppo(), 3, log_folder=tmp_path, reset_num_timesteps=resets, eval_env=line, eval_episodes=1)
    (row,) = zoo.runs(tmp_path)
    assert row["num_timesteps"] == 192
    assert row["state"] == "finished"
    assert [int(each["time/total_timesteps"]) for each in progress(folder)] == [64, 128, 192]
    assert np.load(folder / "evaluations.npz")["timesteps"].tolist() == [64, 128, 192]
    assert read_run(folder).training.steps.max() > 100


def test_a_killed_run_of_rounds_ends_with_the_same_logs(tmp_path):
    def build():
        return ppo(DummyVecEnv([line] * 2))  # with no Monitor, and episodes that span the rounds

    rounds(build(), 3, 128, Crash(math.inf), folder=tmp_path / "whole", **KEEP)
    with pytest.raises(RuntimeError):
        rounds(build(), 3, 128, Crash(250), folder=tmp_path / "run", **KEEP)
    rounds(build(), 3, 128, Crash(math.inf), folder=tmp_path / "run", **KEEP)
    rewards = [[row["rollout/ep_rew_mean"] for row in progress(tmp_path / name)] for name in ("run", "whole")]
    assert rewards[0] == rewards[1]
    assert {row.split(",")[1] for row in (tmp_path / "run/0.monitor.csv").read_text().splitlines()[2:]} == {"20"}


def test_a_round_may_have_another_env_and_other_callbacks(tmp_path):
    def script(learn):
        model = ppo(make_vec_env("CartPole-v1", 2, seed=0))
        learn(model, 64)
        model.set_env(make_vec_env("CartPole-v1", 2, seed=3, env_kwargs={"max_episode_steps": 7}))
        model.ent_coef = 0.1
        learn(model, 64, Crash(math.inf), **KEEP)
        return weights(model)

    expected = script(PPO.learn)
    for _ in range(2):
        assert script(lambda *args, **kwargs: zoo.learn(*args, **kwargs, folder=tmp_path, engine="sb3")) == expected


def test_only_the_last_round_can_grow(tmp_path):
    _, snapshots = rounds(ppo(), 2, folder=tmp_path / "run", **KEEP)
    whole, longer = ppo(), ppo()
    for model, name in ((whole, "whole"), (longer, "run")):
        zoo.learn(model, 64, folder=tmp_path / name, **KEEP)
        assert weights(model) == snapshots[0]
        zoo.learn(model, 192, folder=tmp_path / name, **KEEP)
    assert weights(longer) == weights(whole)
    with pytest.raises(zoo.ZooError, match="steps: 64 in the folder, 128 now"):
        zoo.learn(ppo(), 128, folder=tmp_path / "run", **KEEP)


def test_another_setting_in_a_later_round_is_refused(tmp_path):
    def script(gamma):
        zoo.learn(model := ppo(), 64, folder=tmp_path)
        model.gamma = gamma
        zoo.learn(model, 64, folder=tmp_path)

    script(0.5)
    with pytest.raises(zoo.ZooError, match=r"from round 2 on:\n  gamma: 0.5 in the folder, 0.6 now"):
        script(0.6)


def test_only_the_newest_round_keeps_its_buffer(tmp_path):
    def script():
        env = make_vec_env(lambda: gym.wrappers.TimeLimit(GoalLine(), 10))
        model = SAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **deepcopy(OFF_POLICY))
        seen = []
        for _ in range(3):
            zoo.learn(model, 35, folder=tmp_path, **KEEP)
            seen.append((weights(model), model.replay_buffer.actions[: model.replay_buffer.pos].tobytes()))
        return seen

    assert script() == script()
    assert b"resume/buffer/" in next(tmp_path.glob("resume/*.zip")).read_bytes()
    for kept in tmp_path.glob("resume/rounds/*.zip"):
        assert not [name for name in zipfile.ZipFile(kept).namelist() if "buffer" in name]


def test_rounds_that_need_much_disk_say_so_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("zoo.training.points._MUCH_DISK", 1000)
    rounds(ppo(), 3, folder=tmp_path)
    assert capsys.readouterr().err.count("each finished round keeps") == 1


class CtrlC(BaseCallback):
    def __init__(self, at):
        super().__init__()
        self.at = at

    def _on_step(self):
        if self.num_timesteps == self.at:
            signal.raise_signal(signal.SIGINT)
        self.model.ent_coef = self.n_calls / 1000
        return True


# In the round's first rollout, and in its last.
@pytest.mark.parametrize(
    ("at", "workers"), [(140, False), (256, False), pytest.param(140, True, marks=pytest.mark.slow)]
)
def test_after_ctrl_c_the_same_round_goes_on(tmp_path, capsys, at, workers):
    def build():
        makers = [lambda: gym.make("LunarLander-v3")] * 2
        return ppo(SubprocVecEnv(makers, "fork") if workers else DummyVecEnv(makers))

    whole = build()
    for _ in range(3):
        zoo.learn(whole, 128, CtrlC(0), folder=tmp_path / "whole", **KEEP)
    zoo.learn(model := build(), 128, CtrlC(0), folder=tmp_path / "run", **KEEP)
    with pytest.raises(KeyboardInterrupt):
        zoo.learn(model, 128, CtrlC(at), folder=tmp_path / "run", **KEEP)
    for _ in range(2):
        zoo.learn(model, 128, CtrlC(0), folder=tmp_path / "run", **KEEP)
    again = build()
    for _ in range(3):
        zoo.learn(again, 128, CtrlC(0), folder=tmp_path / "run", **KEEP)
    for each in (whole, model, again):
        each.env.close()
        assert weights(each) == weights(whole)
    assert "exact" not in capsys.readouterr().err


def test_a_round_that_failed_before_its_first_point_goes_on_from_memory(tmp_path, capsys):
    zoo.learn(model := ppo(), 64, folder=tmp_path)
    with pytest.raises(RuntimeError):
        zoo.learn(model, 192, Crash(100), folder=tmp_path)
    zoo.learn(model, 192, folder=tmp_path)
    assert 192 <= model.num_timesteps < 256
    assert "goes on from memory" in capsys.readouterr().err


def test_force_replaces_the_run_once_and_leaves_other_files(tmp_path):
    rounds(ppo(), 3, folder=tmp_path, save_freq=64)
    (tmp_path / "notes.txt").write_text("mine")
    rounds(A2C("MlpPolicy", make_vec_env("CartPole-v1", 1)), 2, 10, folder=tmp_path, force=True)
    assert zoo.inspect(tmp_path)["algorithm"] == "a2c"
    assert zoo.runs(tmp_path)[0]["num_timesteps"] == 20
    assert {path.name for path in tmp_path.glob("*.*")} == {
        *(".lock", "0.monitor.csv", "CartPole-v1.zip", "notes.txt", "progress.csv", "status.json")
    }


@pytest.mark.parametrize(("resets", "folders"), [(False, {"PPO_0": [64, 128]}), (True, {"PPO_1": [64], "PPO_2": [64]})])
def test_tensorboard_gets_the_folders_that_sb3_gives_it(tmp_path, resets, folders):
    for _ in range(2):
        rounds(ppo(tensorboard_log=tmp_path / "board"), 2, folder=tmp_path / "run", reset_num_timesteps=resets)
    found = {path.name: EventAccumulator(str(path)).Reload() for path in (tmp_path / "board").iterdir()}
    assert {name: sorted({each.step for each in found[name].Scalars("time/fps")}) for name in found} == folders


class TwoPhases(PPO):
    def learn(self, total_timesteps, callback=None, *, warm_up=64, **kwargs):
        super().learn(warm_up, callback, **kwargs)
        self.ent_coef = 0.3
        super().learn(total_timesteps, callback, reset_num_timesteps=False)
        self.policy.log_std.data -= 1


@pytest.mark.parametrize(
    ("build", "keywords"),
    [
        (lambda: TwoPhases("MlpPolicy", make_vec_env(line, 2), **TINY_PPO), {"warm_up": 128}),
        (lambda: MaskablePPO("MlpPolicy", gym.wrappers.TimeLimit(Doors(), 9), **TINY_PPO), {"use_masking": True}),
        (lambda: ARS("LinearPolicy", line(), n_delta=2, learning_rate=lambda left: left / 9, seed=1), {}),
        (lambda: A2C("MlpPolicy", make_vec_env(line, 2), seed=1), {"log_interval": 7}),
    ],
)
def test_any_learn_gets_its_keywords_and_is_resumed(tmp_path, build, keywords):
    class Steer(BaseCallback):
        def _on_step(self):
            self.model.ent_coef = 0.1 * ("train/n_updates" in self.logger.name_to_value)
            return True

    (stock := build()).learn(256, callback=Steer(), **keywords)
    with pytest.raises(RuntimeError):
        zoo.learn(build(), 256, [Steer(), Crash(230)], folder=tmp_path, save_freq=50, engine="sb3", **keywords)
    zoo.learn(ours := build(), 256, [Steer(), Crash(math.inf)], folder=tmp_path, engine="sb3", **keywords)
    assert weights(ours) == weights(stock)


def test_a_model_is_freed_even_in_the_middle_of_a_round(tmp_path):
    model = ppo()
    zoo.learn(model, 64, folder=tmp_path)
    with pytest.raises(RuntimeError):
        zoo.learn(model, 64, Crash(10), folder=tmp_path)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_zoo_resume_finishes_a_later_round(zoo_cli, tmp_path):
    def script(folder, at):
        return rounds(ppo(make_vec_env("CartPole-v1", 2)), 2, 192, Crash(at), folder=folder, save_freq=64)[1]

    class Later(Crash):
        def _on_step(self):
            return self.n_calls < 96 + 70 or super()._on_step()

    expected = script(tmp_path / "whole", math.inf)
    with pytest.raises(RuntimeError):
        rounds(ppo(make_vec_env("CartPole-v1", 2)), 2, 192, Later(0), folder=tmp_path / "run", save_freq=64)
    assert zoo_cli("resume", tmp_path / "run", "--eval-freq", -1, "--json").json["run"] == str(tmp_path / "run")
    assert script(tmp_path / "run", math.inf) == expected


def test_a_model_that_is_saved_and_loaded_between_rounds_trains_on(tmp_path):
    def script(learn):
        model = ppo()
        for _ in range(3):
            learn(model, 64, **KEEP)
            model.save(tmp_path / "model")
            model = PPO.load(tmp_path / "model", make_vec_env(line, 2))
        return model.num_timesteps, weights(model)

    expected = script(PPO.learn)
    for _ in range(2):
        assert script(functools.partial(zoo.learn, folder=tmp_path / "run", engine="sb3")) == expected


def test_a_buffer_that_the_script_changes_between_rounds_is_kept(tmp_path, capsys):
    def script():
        model, seen = SAC("MlpPolicy", line(), **deepcopy(OFF_POLICY)), []
        for index in range(3):
            zoo.learn(model, 20, folder=tmp_path, **KEEP)
            seen.append(model.replay_buffer.rewards.tobytes())
            model.replay_buffer.rewards *= 1 + (index == 1)
        return seen

    assert script() == script()
    assert "keep no replay buffer" not in capsys.readouterr().err


def test_a_finished_round_whose_rows_are_overwritten_says_so(tmp_path, capsys):
    for _ in range(2):
        rounds(SAC("MlpPolicy", line(), **deepcopy(OFF_POLICY) | {"buffer_size": 30}), 2, 25, folder=tmp_path, **KEEP)
    assert "later steps have overwritten their rows" in capsys.readouterr().err


def test_a_round_of_no_steps_changes_nothing(tmp_path):
    _, (before,) = rounds(model := ppo(), 1, folder=tmp_path)
    zoo.learn(model, 60 - model.num_timesteps, folder=tmp_path, **KEEP)
    assert weights(model) == before
    assert model.num_timesteps == 64

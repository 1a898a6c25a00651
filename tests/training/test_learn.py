"""`zoo.learn` on a script's own model: running the script again goes on with its run."""

import collections
import json
import os
import random
import runpy
import signal
import subprocess
import sys
import time
from copy import deepcopy
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import zoo
from tests.support.runs import differing, logs_of, progress
from tests.support.scripts import OFF_POLICY, TINY_PPO, Crash, assert_resumes_exactly, interrupted, line, ppo, weights
from tests.support.user_code import Doors, Line

EXAMPLE = Path(__file__).parents[2] / "examples/own_script.py"


@pytest.mark.parametrize(("algo", "steps"), [("ppo", 12_000), ("sac", 2_000)])
def test_the_example_is_killed_and_run_again(tmp_path, monkeypatch, capsys, algo, steps):
    command = [str(EXAMPLE), algo, "--steps", str(steps), "--folder"]
    monkeypatch.setattr(sys, "argv", [*command, str(tmp_path / "whole")])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert "fast engine" in capsys.readouterr().err

    killed = tmp_path / "killed"
    process = subprocess.Popen([sys.executable, *command, killed], stderr=subprocess.DEVNULL)
    while not any(int(point.stem) > steps // 4 for point in killed.glob("resume/0*.zip")):
        assert process.poll() is None
        time.sleep(0.001)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    again = subprocess.run([sys.executable, *command, killed], capture_output=True, text=True)
    assert again.returncode == 0, again.stderr
    assert "from step" in again.stderr
    assert "not exact" not in again.stderr
    assert differing(killed / "Puck.zip", tmp_path / "whole/Puck.zip") == []
    assert differing(killed / "best_model.zip", tmp_path / "whole/best_model.zip") == []
    assert logs_of(killed) == logs_of(tmp_path / "whole")


class Restless(gym.Env):
    """Draws from every kind of generator, and gets harder with each episode."""

    observation_space = gym.spaces.Box(-9, 9, (2,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def __init__(self):
        self.generator, self.episodes, self.recent = np.random.default_rng(5), 0, collections.deque(maxlen=3)

    def reset(self, *, seed=None, options=None):
        if seed is not None:  # in a worker, nothing else seeds them
            np.random.seed(seed), random.seed(seed)
        self.episodes += 1
        self.position, self.steps = np.random.uniform(-1, 1, 2).astype(np.float32), 0
        return self.position.copy(), {}

    def step(self, action):
        self.steps += 1
        self.recent.append(action)
        self.position += (sum(self.recent) - 3) * 0.1 + self.generator.normal() * 0.01 * self.episodes
        return self.position.copy(), -float(abs(self.position).sum()) + random.random(), self.steps == 11, False, {}


class Penalty(VecEnvWrapper):
    total = 0.0

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        self.total += float(rewards.mean())
        return observations, rewards - 1e-3 * self.total, dones, infos


class CountingPPO(PPO):
    def __init__(self, *args, bonus=0.001, **kwargs):
        self.bonus, self.rounds = bonus, 0
        super().__init__(*args, **kwargs)

    def train(self):
        self.rounds += 1
        self.ent_coef = self.bonus * self.rounds
        super().train()


def noisy_td3():
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(2), np.full(2, 0.3))
    return TD3("MlpPolicy", make_vec_env(line, 2), action_noise=noise, **OFF_POLICY)


BUILDS = {
    "normalised-then-stacked": lambda: ppo(VecFrameStack(VecNormalize(make_vec_env(line, 2)), 3)),
    "stacked-then-normalised": lambda: ppo(VecNormalize(VecFrameStack(make_vec_env("LunarLander-v3", 2), 3))),
    "global-generators": lambda: ppo(DummyVecEnv([Restless] * 2), learning_rate=lambda left: 1e-2 * left**2),
    "vec-wrappers": lambda: ppo(Penalty(VecMonitor(DummyVecEnv([line] * 2)))),
    "subclass": lambda: CountingPPO("MlpPolicy", make_vec_env(line, 2), **TINY_PPO),
    "gsde": lambda: A2C("MlpPolicy", make_vec_env(line, 2), use_sde=True, seed=1),
    "masks": lambda: MaskablePPO("MlpPolicy", gym.wrappers.TimeLimit(Doors(), 9), **TINY_PPO),
    "lstm": lambda: RecurrentPPO("MlpLstmPolicy", line(), **TINY_PPO | {"policy_kwargs": {"lstm_hidden_size": 4}}),
    "dqn": lambda: DQN("MlpPolicy", Restless(), target_update_interval=30, exploration_fraction=0.9, **OFF_POLICY),
    "sac": lambda: SAC("MlpPolicy", VecNormalize(make_vec_env(line, 2)), **deepcopy(OFF_POLICY)),
    "td3": noisy_td3,
}


@pytest.mark.parametrize("name", BUILDS)
def test_a_crashed_script_ends_as_an_uninterrupted_one(tmp_path, capsys, name):
    assert_resumes_exactly(BUILDS[name], tmp_path, capsys)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux to fork, which spares each worker the imports")
@pytest.mark.parametrize("make", [line, Restless])
def test_envs_in_worker_processes_resume_exactly(tmp_path, capsys, make):
    def build():
        return ppo(VecNormalize(VecFrameStack(SubprocVecEnv([make] * 2, start_method="fork"), 2)))

    assert_resumes_exactly(build, tmp_path, capsys)


class Annealer(BaseCallback):
    """Starts its state as training starts, and changes the model as it goes."""

    def _on_training_start(self):
        self.history = []
        self.model.policy.log_std.data.fill_(-1)

    def _on_rollout_end(self):
        self.history.append(float(self.model.rollout_buffer.rewards.mean()))
        if len(self.history) == 2:
            self.model.lr_schedule = lambda _: 0.01
            self.model.vf_coef = 0.1

    def _on_step(self):
        return True


def test_what_a_callback_keeps_and_changes_comes_back(tmp_path, capsys):
    (whole,), (pieces,) = assert_resumes_exactly(ppo, tmp_path, capsys, callbacks=lambda: [Annealer()])
    assert pieces.history == whole.history
    assert pieces.n_calls == 192


class Levels(gym.Wrapper):
    """Its level is kept where only `state_dict` can see it."""

    def __init__(self, env):
        super().__init__(env)
        level = [0]
        self.level = lambda: level

    def reset(self, **kwargs):
        self.level()[0] += 1
        return self.env.reset(**kwargs)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward * self.level()[0], *rest

    def state_dict(self):
        return {"level": (np.int8(self.level()[0]),)}

    def load_state_dict(self, state):
        assert type(state["level"]) is tuple
        assert type(state["level"][0]) is np.int8
        self.level()[0] = int(state["level"][0])


def test_a_state_dict_keeps_a_curriculum_over_a_simulator(tmp_path, capsys):
    assert_resumes_exactly(lambda: ppo(make_vec_env("LunarLander-v3", 2, wrapper_class=Levels)), tmp_path, capsys, 640)


def test_a_state_dict_that_is_not_data_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Levels, "state_dict", lambda self: {"env": self.env})
    with pytest.raises(zoo.ZooError, match=r"Levels.state_dict\(\) holds a TimeLimit"):
        zoo.learn(ppo(Levels(line())), 64, folder=tmp_path)


def test_randomness_that_cannot_be_saved_is_named(tmp_path, capsys):
    class Entropic(Restless):
        def reset(self, **kwargs):
            super().reset(**kwargs)
            self.position += int.from_bytes(os.urandom(2)) / 2**16
            return self.position.copy(), {}

    interrupted(lambda: ppo(Entropic()), tmp_path)
    assert "not exact, because Entropic draws on randomness" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["normalised-then-stacked", "gsde", "td3"])
def test_on_sb3s_engine_it_learns_what_model_learn_does(tmp_path, name):
    stock = BUILDS[name]().learn(128)
    ours = BUILDS[name]()
    zoo.learn(ours, 128, folder=tmp_path, engine="sb3", eval_env=line, eval_freq=50, eval_episodes=1)
    assert weights(ours) == weights(stock)
    assert (tmp_path / "best_model.zip").exists()


def test_a_finished_run_is_restored_and_more_steps_extend_it(tmp_path, capsys):
    build = BUILDS["normalised-then-stacked"]
    whole = build()
    zoo.learn(whole, 384, folder=tmp_path / "whole")
    first = build()
    assert zoo.learn(first, 128, folder=tmp_path / "a") == tmp_path / "a"
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "a").rglob("*.*") if path.name != ".lock"}

    again = build()
    zoo.learn(again, 128, Crash(0), folder=tmp_path / "a")
    assert weights(again) == weights(first)
    assert again.num_timesteps == 128
    np.testing.assert_array_equal(again.env.venv.obs_rms.mean, first.env.venv.obs_rms.mean)
    assert written == {path: path.stat().st_mtime_ns for path in written}

    zoo.learn(build(), 256, folder=tmp_path / "a")
    longer = build()
    zoo.learn(longer, total_timesteps=384, folder=tmp_path / "a")
    assert weights(longer) == weights(whole)
    assert zoo.inspect(tmp_path / "a")["num_timesteps"] == 384


def test_a_run_that_its_callback_ended_is_finished(tmp_path):
    zoo.learn(ppo(), 640, lambda variables, _: variables["self"].num_timesteps < 100, folder=tmp_path)
    again = ppo()
    zoo.learn(again, 640, Crash(0), folder=tmp_path)
    assert again.num_timesteps == 100
    assert json.loads((tmp_path / "status.json").read_text())["state"] == "finished"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return zoo.learn(ppo(), 64, folder=tmp_path_factory.mktemp("finished"))


@pytest.mark.parametrize(
    ("build", "difference"),
    [
        (lambda: ppo(gamma=0.5), "gamma: 0.99 in the folder, 0.5 now"),
        (lambda: ppo(seed=2), "seed: 1 in the folder, 2 now"),
        (lambda: ppo(learning_rate=lambda left: left**2), "learning_rate: 0.0003 in the folder, a function from 1"),
        (lambda: ppo(policy_kwargs={"net_arch": [9]}), "out_features=9"),
        (lambda: ppo(make_vec_env(line, 3)), "n_envs: 2 in the folder, 3 now"),
        (lambda: ppo(VecNormalize(make_vec_env(line, 2))), "normalize: none in the folder"),
        (lambda: A2C("MlpPolicy", make_vec_env(line, 2)), "algorithm: PPO in the folder, A2C now"),
    ],
)
def test_another_model_is_shown_the_difference(finished, build, difference):
    model = build()
    before = weights(model)
    with pytest.raises(zoo.ZooError, match="holds the run of another model") as refusal:
        zoo.learn(model, 128, folder=finished)
    assert difference in str(refusal.value)
    assert weights(model) == before


def test_the_model_and_env_are_ordinary_afterwards(tmp_path):
    env = make_vec_env(line, 2)
    model = ppo(env)
    attributes = [set(vars(each)) for each in (env, *env.envs)]
    threads, handler = torch.get_num_threads(), signal.getsignal(signal.SIGINT)
    zoo.learn(model, 64, folder=tmp_path / "run")
    assert [set(vars(each)) - {"actions"} for each in (env, *env.envs)] == attributes
    assert set(vars(model)) == set(vars(ppo().learn(1)))
    assert model.env == env
    assert torch.get_num_threads() == threads
    assert signal.getsignal(signal.SIGINT) == handler
    rows = progress(tmp_path / "run")
    model.learn(64, reset_num_timesteps=False).save(tmp_path / "stock")
    assert PPO.load(tmp_path / "stock").num_timesteps == 128
    assert progress(tmp_path / "run") == rows


def test_the_users_logs_keep_working(tmp_path, capsys):
    class Mine(BaseCallback):
        def _on_step(self):
            self.logger.record("mine/steps", self.num_timesteps)
            return True

    def build():
        return ppo(verbose=1, tensorboard_log=tmp_path / "board")

    interrupted(build, tmp_path / "run", callbacks=lambda: [Mine()], tb_log_name="trial")
    assert "ep_rew_mean" in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "board").iterdir()] == ["trial_1"]
    events = EventAccumulator(str(tmp_path / "board/trial_1")).Reload()
    assert [event.value for event in events.Scalars("mine/steps")] == list(range(64, 385, 64))
    assert len(events.Scalars("train/loss")) == 6


def test_a_scripts_own_files_in_the_folder_are_left_alone(tmp_path):
    model = ppo(Monitor(line(), str(tmp_path)))
    logger = configure(str(tmp_path), ["csv"])
    model.set_logger(logger)
    evaluation = EvalCallback(
        Monitor(line()), eval_freq=32, best_model_save_path=tmp_path, log_path=tmp_path, verbose=0
    )
    zoo.learn(model, 64, evaluation, folder=tmp_path)
    assert model.logger == logger
    assert len(logger.output_formats) == 1
    assert [path.name for path in tmp_path.glob("*monitor.csv")] == ["monitor.csv"]
    assert np.load(tmp_path / "evaluations.npz")["timesteps"].tolist() == [32, 64]
    assert progress(tmp_path)[0]["eval/mean_reward"]
    assert progress(tmp_path / "zoo-logs")[-1]["train/loss"]


def test_a_file_of_the_users_is_never_replaced(tmp_path):
    (tmp_path / "Line.zip").write_text("mine")
    with pytest.raises(zoo.ZooError, match=r"holds Line\.zip, which a new run would replace"):
        zoo.learn(ppo(), 64, folder=tmp_path)
    assert (tmp_path / "Line.zip").read_text() == "mine"


def test_changed_code_is_noted(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "first"]):
        subprocess.run([*git, *command], check=True)
    (tmp_path / "my_rewards.py").write_text("SCALE = 1\n")
    monkeypatch.setitem(sys.modules, "my_rewards", __import__("my_rewards"))
    run = zoo.learn(ppo(), 64, folder="run")
    commit = subprocess.run(["git", "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    assert f"git_commit: {commit}" in (run / "Line/args.yml").read_text()
    zoo.learn(ppo(), 128, folder="run")
    assert "has changed" not in capsys.readouterr().err
    (tmp_path / "my_rewards.py").write_text("SCALE = 2\n")
    zoo.learn(ppo(), 192, folder="run")
    assert "your code has changed since this run was saved: my_rewards" in capsys.readouterr().err


def test_the_command_line_can_finish_a_scripts_run(zoo_cli, tmp_path):
    def build():
        return ppo(VecNormalize(make_vec_env("CartPole-v1", 2)))

    whole = build()
    zoo.learn(whole, 256, folder=tmp_path / "whole")
    with pytest.raises(RuntimeError):
        zoo.learn(build(), 256, Crash(200), folder=tmp_path / "run", save_freq=100)
    assert zoo_cli("resume", tmp_path / "run", "--eval-freq", -1, "--json").json["run"] == str(tmp_path / "run")
    again = build()
    zoo.learn(again, 256, folder=tmp_path / "run")
    assert weights(again) == weights(whole)


def test_a_divergence_is_named(tmp_path):
    with pytest.raises(zoo.ZooError, match="first appeared in the reward of env 0"):
        zoo.learn(ppo(Line(bad="reward")), 640, folder=tmp_path)
    assert json.loads((tmp_path / "status.json").read_text())["state"] == "failed"


def test_push_to_publishes_once(hub, tmp_path, capsys):
    for _ in range(2):
        zoo.learn(ppo(), 64, folder=tmp_path, push_to="me/line")
    assert zoo.inspect("me/line")["num_timesteps"] == 64
    assert capsys.readouterr().err.count("Uploading") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: zoo.learn("ppo", 64), "must be an SB3"),
        (lambda model: zoo.learn(model, "many"), "steps must be a number"),
        (lambda model: zoo.learn(model, 64, folder=3), "must be a path"),
        (lambda model: zoo.learn(model, 64, callback=Crash), r"such as Crash\(\)"),
        (lambda model: zoo.learn(model, 64, callback="log"), "an SB3 callback"),
        (lambda model: zoo.learn(model, 64, StopTrainingOnRewardThreshold(1)), "stop_at_reward="),
        (lambda model: zoo.learn(model, 64, eval_env=3), "env"),
        (lambda model: zoo.learn(model, 64, eval_env=model.env), "the env that trains"),
        (lambda model: zoo.learn(model, 64, eval_freq=32), "Pass eval_env="),
        (lambda model: zoo.learn(model, 64, save_frq=32), "Did you mean save_freq"),
        (lambda model: zoo.learn(model, 64, device="cpu"), "when you build them"),
    ],
)
def test_a_mistake_gets_a_zoo_error_and_no_folder(tmp_path, monkeypatch, call, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(zoo.ZooError, match=message):
        call(ppo())
    assert not list(tmp_path.iterdir())

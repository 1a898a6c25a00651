"""What `zoo.learn` puts back into a script's objects, what it leaves alone, and what it says is lost."""

import collections
import dataclasses
import enum
import math
import time
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv

import zoo
from tests.support.scripts import OFF_POLICY, TINY_PPO, Crash, assert_resumes_exactly, line, ppo, weights
from tests.support.user_code import GoalLine, Restful

START = np.zeros(2, np.float32)


@dataclasses.dataclass
class Config:
    bonus: float = 1.0


class Phase(enum.Enum):
    SEEK, REST = 1, 2


class Rows(Restful):
    """Its attributes begin as other names for arrays that must never change."""

    def __init__(self, path="data/a.csv", config=None):
        super().__init__()
        self.path, self.config = path, config or Config()
        self.data = np.arange(20_000, dtype=np.float32).reshape(-1, 2) / 1e4
        self.row, self.offset, self.count = self.data[0], START, 0

    def step(self, action):
        self.count += 1
        self.row, self.offset = self.data[self.count % 50], self.offset + 0.01
        observation, reward, *rest = super().step(action)
        return observation + self.row, reward + float(self.offset[0]), *rest


class Views(Restful):
    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.position = np.random.uniform(-1, 1, 2).astype(np.float32)
        self.x = self.position[:1]
        return self.position.copy(), {}

    def step(self, action):
        self.x += action[0]
        self.steps += 1
        return self.position.copy(), float(self.x[0]), False, self.steps == 7, {}


class Visits(Restful):
    def __init__(self):
        super().__init__()
        self.visits, self.phases = collections.defaultdict(int), []

    def step(self, action):
        self.visits[len(self.phases)] += 1
        self.phases.append(Phase.SEEK)
        return super().step(action)

    def state_dict(self):
        return {"visits": self.visits, "phases": self.phases}

    def load_state_dict(self, state):
        assert all(phase is Phase.SEEK for phase in state["phases"])
        self.visits, self.phases = state["visits"], state["phases"]


class CountingVecEnv(DummyVecEnv):
    calls = 0

    def step_wait(self):
        self.calls += 1
        observations, rewards, dones, infos = super().step_wait()
        return observations, rewards + self.calls / 100, dones, infos


class Restarting(PPO):
    def learn(self, *args, **kwargs):
        self.rounds = 0
        return super().learn(*args, **kwargs)

    def train(self):
        self.rounds += 1
        self.ent_coef = self.rounds / 100
        super().train()


def strict_lander():
    return Monitor(gym.make("LunarLander-v3"), allow_early_resets=False)


BUILDS = {
    "aliases": lambda: ppo(Rows()),
    "views": lambda: ppo(Views()),
    "state-dict-types": lambda: ppo(Visits()),
    "vec-subclass": lambda: ppo(CountingVecEnv([line] * 2)),
    "own-learn": lambda: Restarting("MlpPolicy", line(), **TINY_PPO),
    "strict-monitor": lambda: ppo(strict_lander()),
}


@pytest.mark.parametrize("name", BUILDS)
def test_it_comes_back(tmp_path, capsys, name):
    assert_resumes_exactly(BUILDS[name], tmp_path, capsys, steps=256)
    assert not START.any()


class Scaled(FlattenExtractor):
    scale = 1.0

    def forward(self, observations):
        return super().forward(observations) * self.scale


class Once(BaseCallback):
    """Changes the policy, a single time."""

    def __init__(self, at):
        super().__init__()
        self.at, self.done = at, False

    def _on_step(self):
        if self.num_timesteps >= self.at and not self.done:
            self.done, self.model.policy.features_extractor.scale = True, self.model.policy.features_extractor.scale / 2
            self.model.policy.action_net.requires_grad_(False)
        return True


def scaled():
    return ppo(policy_kwargs={"net_arch": [8], "features_extractor_class": Scaled})


def test_what_a_callback_did_to_the_policy_comes_back(tmp_path, capsys):
    assert_resumes_exactly(scaled, tmp_path, capsys, 256, callbacks=lambda: [Once(10)], engine="sb3")


def her():
    env = make_vec_env(lambda: gym.wrappers.TimeLimit(GoalLine(), 10))
    return SAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **deepcopy(OFF_POLICY))


@pytest.mark.parametrize(("build", "callbacks"), [(scaled, lambda: [Once(80)]), (her, list)])
def test_a_notebook_cell_is_run_again_on_the_same_objects(tmp_path, build, callbacks):
    whole = build()
    zoo.learn(whole, 128, [*callbacks(), Crash(math.inf)], folder=tmp_path / "whole", engine="sb3")
    model, own, crash = build(), callbacks(), Crash(100)
    with pytest.raises(RuntimeError):
        zoo.learn(model, 128, [*own, crash], folder=tmp_path / "run", save_freq=60, engine="sb3")
    crash.at = math.inf
    zoo.learn(model, 128, [*own, crash], folder=tmp_path / "run", engine="sb3")
    assert weights(model) == weights(whole)


def test_a_changed_script_is_noticed_and_its_settings_stay(tmp_path, capsys):
    first = ppo(Rows("data/c.csv"))
    first.weight = 0.5
    zoo.learn(first, 32, folder=tmp_path)
    with pytest.raises(zoo.ZooError, match=r"data/c\.csv in the folder, data/b\.csv now"):
        zoo.learn(ppo(Rows("data/b.csv")), 64, folder=tmp_path)
    second = ppo(Rows("data/c.csv", Config(-50)))
    second.weight = 0.9
    zoo.learn(second, 64, folder=tmp_path)
    assert "the script now builds Rows's config.bonus differently" in capsys.readouterr().err
    assert second.weight == 0.9
    assert second.env.envs[0].unwrapped.config.bonus == -50


def test_other_starting_weights_are_noted(tmp_path, capsys):
    for steps in (64, 64, 128):
        assert "other weights" not in capsys.readouterr().err
        zoo.learn(ppo().learn(steps), 64, folder=tmp_path)
    assert "began from other weights" in capsys.readouterr().err


def test_a_clock_reading_belongs_to_its_process(tmp_path):
    class Timer(BaseCallback):
        def _on_training_start(self):
            self.began = time.time()

        def _on_step(self):
            return True

    zoo.learn(ppo(), 64, Timer(), folder=tmp_path)
    between, timer = time.time(), Timer()
    zoo.learn(ppo(), 128, timer, folder=tmp_path)
    assert timer.began >= between
    assert timer.n_calls == 64


def test_an_eval_env_is_used_as_it_is_given(tmp_path, capsys):
    model = ppo(gym.wrappers.TimeLimit(gym.make("CartPole-v1"), 3))
    zoo.learn(model, 32, folder=tmp_path, eval_env=gym.make("CartPole-v1"), eval_episodes=1)
    assert np.load(tmp_path / "evaluations.npz")["ep_lengths"].min() > 3
    assert "used without the training env's wrappers TimeLimit" in capsys.readouterr().err


def test_an_eval_callbacks_files_are_not_replaced_later(tmp_path):
    evaluation = EvalCallback(Monitor(line()), eval_freq=16, log_path=tmp_path, n_eval_episodes=1, verbose=0)
    zoo.learn(ppo(), 64, evaluation, folder=tmp_path)
    with pytest.raises(zoo.ZooError, match=r"would replace .*evaluations\.npz"):
        zoo.learn(ppo(), 128, folder=tmp_path, eval_env=line)


def test_a_callback_can_copy_the_model_with_its_env(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    copies = []

    def keep_one(variables, _):
        copies.extend([] if copies else [deepcopy(variables["self"])])
        return True

    assert zoo.learn(ppo(), 64, keep_one, folder="~/run") == tmp_path / "run"
    assert copies[0].num_timesteps == 2
    assert copies[0].learn(64).num_timesteps == 64

"""Live models, Agents and envs as objects, in `evaluate`."""

import os
import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import zoo
from tests.support.user_code import Line
from zoo.agents.global_state import capture_generators

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "device": "cpu"}


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=15, g=5.0)


def new_model(env=None):
    env = env or VecFrameStack(VecNormalize(make_vec_env(pendulum, 2, seed=0)), 2)
    return PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, **SMALL).learn(16)


@pytest.fixture(scope="module")
def model():
    return new_model()


def by_hand(model, seed):
    frozen = VecNormalize(make_vec_env(pendulum, 1, seed=seed), training=False, norm_reward=False)
    frozen.obs_rms = model.get_vec_normalize_env().obs_rms
    venv = VecFrameStack(frozen, 2)
    observation, rewards = venv.reset(), []
    for _ in range(15):
        observation, reward, _, _ = venv.step(model.predict(observation, deterministic=True)[0])
        rewards.append(reward[0])
    return sum(rewards)


@pytest.mark.parametrize(
    "env",
    [
        lambda: None,
        lambda: "Pendulum",
        lambda: pendulum,
        pendulum,
        lambda: DummyVecEnv([lambda: Monitor(pendulum())]),
        lambda: VecFrameStack(VecNormalize(DummyVecEnv([pendulum])), 2),
    ],
)
def test_a_live_model_keeps_its_normalisation_and_frame_stack_on_any_kind_of_env(model, env):
    result = zoo.evaluate(model, env=env(), episodes=1, seed=3)
    assert result["returns"] == [pytest.approx(by_hand(model, 3), abs=1e-4)]
    assert result["source"] == "PPO"


def test_a_saved_model_and_its_agent_score_as_the_live_one(model, tmp_path):
    path = zoo.save(model, tmp_path / "agent")
    live, stored, agent = (zoo.evaluate(each, episodes=3) for each in (model, path, zoo.load(path)))
    assert live["returns"] == stored["returns"] == agent["returns"]
    assert stored["source"] == str(path)
    assert stored["env_kwargs"] == {"g": 5.0, "max_episode_steps": 15}


def test_scoring_and_filming_leave_training_and_the_process_as_they_were(tmp_path):
    def trained(interrupt):
        model = DQN("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1", seed=0)), learning_starts=8, **SMALL)
        interrupt(model.learn(20))
        return model.learn(20, reset_num_timesteps=False).policy.parameters_to_vector()

    def score(model):
        model.policy.set_training_mode(True)
        before = dict(os.environ), pickle.dumps(capture_generators()), model.policy.q_net_target.training
        zoo.evaluate(model, episodes=2, deterministic=False, video=tmp_path / "a.mp4")
        zoo.evaluate(model, episodes=2, env=model.get_env())
        assert (dict(os.environ), pickle.dumps(capture_generators()), model.policy.q_net_target.training) == before
        assert model.policy.training

    assert (trained(score) == trained(lambda model: None)).all()


def test_an_env_that_is_passed_stays_open_and_keeps_its_statistics(model):
    venv = VecNormalize(DummyVecEnv([pendulum]))
    venv.envs[0].unwrapped.close = lambda: pytest.fail("closed")
    zoo.evaluate(model, env=venv, episodes=1)
    assert venv.training is True
    assert venv.obs_rms.count < 1


def test_a_model_loaded_by_sb3_takes_the_statistics_of_the_env(model, tmp_path, capsys):
    model.save(tmp_path / "m")
    model.get_vec_normalize_env().save(tmp_path / "statistics.pkl")
    bare = PPO.load(tmp_path / "m")
    venv = VecFrameStack(VecNormalize.load(tmp_path / "statistics.pkl", DummyVecEnv([pendulum])), 2)
    assert zoo.evaluate(bare, env=venv, episodes=1)["mean_reward"] == pytest.approx(by_hand(model, 0), abs=1e-4)
    zoo.evaluate(bare, env=VecFrameStack(DummyVecEnv([pendulum]), 2), episodes=1)
    assert "trained with VecNormalize" in capsys.readouterr().err
    with pytest.raises(zoo.ZooError, match="no env"):
        zoo.evaluate(bare)


def test_classes_of_the_users_own_need_no_trust():
    class Halved(gym.ObservationWrapper):
        def observation(self, observation):
            return observation / 2

    model = new_model(Halved(gym.wrappers.TimeLimit(Line(size=3), 5)))
    expected = zoo.evaluate(model, episodes=1)["returns"]
    arguments = {"env_kwargs": {"size": 3}, "episodes": 1}
    for env in (Line, "tests.support.user_code:Line"):
        assert zoo.evaluate(model, env=env, **arguments)["returns"] == expected


def test_an_env_that_cannot_be_made_again_is_only_played_on_request(capsys):
    class Rig(Line):
        def __init__(self, connection):
            super().__init__()
            self.connection = connection

    model = new_model(gym.wrappers.TimeLimit(Rig(object()), 5))
    with pytest.raises(zoo.ZooError, match="env=make_env"):
        zoo.evaluate(model)
    assert zoo.evaluate(model, env=model.get_env(), episodes=2)["mean_length"] == 5
    assert "open episodes end" in capsys.readouterr().err
    assert model.learn(8, reset_num_timesteps=False).num_timesteps == 24


@pytest.mark.parametrize(
    "wrong",
    [
        {"source": PPO},
        {"source": 3},
        {"env": 3},
        {"env": lambda: None},
        {"env": np.zeros(2)},
        {"episodes": "3"},
        {"seed": None},
        {"video": True},
        {"env_kwargs": "g:1"},
        {"gym_packages": 3},
        {"load_best": True},
    ],
)
def test_a_wrong_type_is_a_zoo_error(model, wrong):
    with pytest.raises(zoo.ZooError):
        zoo.evaluate(**{"source": model, **wrong})


def test_a_strangers_class_is_refused_before_torch_is_imported(tmp_path):
    model = new_model(gym.wrappers.TimeLimit(Line(), 5))
    model.save(tmp_path / "plain")
    zoo.migrate(tmp_path / "plain.zip", tmp_path / "theirs.zip", env="their_module:Env")
    script = """
import sys, zoo
for call in (zoo.evaluate, lambda path: zoo.compare(path, path), lambda path: zoo.push(path, "me/a", dry_run="out")):
    try:
        call("theirs.zip")
    except zoo.ZooError as error:
        print("--trust their_module.Env" in str(error), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "True False\n" * 3


class Blinkered(Line):
    """Like highway-env, it sees and draws nothing under SDL's dummy driver."""

    def step(self, action):
        observation, *rest = super().step(action)
        assert os.environ.get("SDL_VIDEODRIVER") != "dummy"
        return observation, *rest

    def render(self):
        assert os.environ["PYTHONSAFEPATH"]
        return np.full((8, 8, 3), 200, np.uint8)


def test_recording_changes_no_observation_and_starts_only_safe_children(tmp_path, monkeypatch):
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    monkeypatch.delenv("PYTHONSAFEPATH", raising=False)
    model = new_model(gym.wrappers.TimeLimit(Blinkered(), 5))
    assert zoo.evaluate(model, episodes=1, video=tmp_path / "a.gif") == zoo.evaluate(model, episodes=1)

"""Under VecNormalize, in any order with a frame stack, an agent learns from what it saw."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

import zoo
from zoo.api import train
from zoo.sources.resolve import resolve

SMALL = {"buffer_size": 100, "learning_starts": 12, "batch_size": 4, "policy_kwargs": {"net_arch": [4]}}
QUICK = {"eval_freq": -1, "eval_episodes": 1, "seed": 0}
FLOATS, INTEGERS = spaces.Box(0, 9, (2,)), spaces.Box(0, 9, (2,), np.uint8)
MIXED = spaces.Dict(count=INTEGERS, image=spaces.Box(0, 255, (36, 36, 1), np.uint8))


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Counter(gym.Env):
    """Every value counts from 1 to 5."""

    action_space = spaces.Discrete(2)

    def __init__(self, space):
        self.observation_space = space

    def seen(self):
        return spaces.unflatten(self.observation_space, np.full(spaces.flatdim(self.observation_space), self.count))

    def reset(self, *, seed=None, options=None):
        self.count = 1
        return self.seen(), {}

    def step(self, action):
        self.count += 1
        return self.seen(), 1.0, False, self.count == 5, {}


class Keep(BaseCallback):
    def _on_step(self):
        return True


class Compare(Keep):
    """Compares what the agent sees with what sampling would make of the stored observation."""

    def _on_rollout_end(self):
        model = self.model
        np.testing.assert_equal(model._vec_normalize_env.normalize_obs(model._last_original_obs), model._last_obs)


def assert_true_transitions(buffer, frames):
    stacks = [[0, 1], [1, 2], [2, 3], [3, 4], [4, 5]]
    for table, expected in ((buffer.observations, stacks[:-1]), (buffer.next_observations, stacks[1:])):
        for part in table.values() if isinstance(table, dict) else [table]:
            by_frame = part[:16, 0].reshape(16, frames, -1)
            np.testing.assert_allclose(by_frame.max(-1), np.tile(expected, (4, 1))[:, -frames:], atol=1e-5)


@pytest.mark.parametrize(
    ("space", "settings", "engine"),
    [
        (FLOATS, {"normalize": True, "frame_stack": 2}, "sb3"),
        (FLOATS, {"normalize": True, "frame_stack": 2}, "fast"),
        (FLOATS, {"normalize": True, "frame_stack": 2, "stack_before_normalize": True}, "fast"),
        (INTEGERS, {"normalize": True}, "fast"),
        (INTEGERS, {"normalize": True, "frame_stack": 2}, "sb3"),
        (MIXED["image"], {"normalize": {"norm_obs": False}, "frame_stack": 2}, "sb3"),
        (MIXED, {"normalize": {"norm_obs_keys": ["count"]}}, "sb3"),
    ],
)
def test_a_replay_buffer_holds_the_true_raw_transitions(space, settings, engine):
    keep = Keep()
    train("dqn", Counter(space), n_timesteps=16, hyperparams=SMALL | settings, callback=keep, engine=engine, **QUICK)
    assert_true_transitions(keep.model.replay_buffer, settings.get("frame_stack", 1))


def test_a_script_may_stack_after_normalising_and_samples_what_it_saw():
    venv = VecNormalize(DummyVecEnv([lambda: Counter(FLOATS)]), training=False)
    venv.obs_rms.mean += 2
    model = DQN("MlpPolicy", VecFrameStack(venv, 2), train_freq=1, **SMALL)
    zoo.learn(model, 16, callback=Compare(), folder="run")
    assert_true_transitions(model.replay_buffer, 2)
    assert model._vec_normalize_env is venv


def test_stacking_after_normalising_resumes_exactly(zoo_cli):
    def weights(*line):
        run = zoo_cli(*line, "--eval-freq", -1, "--eval-episodes", 1, "--json").json["run"]
        return run, {name: tensor.array() for name, tensor in resolve(run).read().weights.items()}

    line = ["train", "--algo", "sac", "--env", "Pendulum", "--seed", 1, "--env-kwargs", "max_episode_steps:7"]
    line += ["--hyperparams", "normalize:true", "frame_stack:3", "learning_starts:8", "learning_rate:0.01"]
    line += ["buffer_size:100", "batch_size:4", "policy_kwargs.net_arch:[4]", "train_freq:1", "gradient_steps:1"]
    half, _ = weights(*line, "-n", 16)
    np.testing.assert_equal(weights("resume", half, "-n", 16)[1], weights(*line, "-n", 32)[1])


def test_integers_are_stacked_first_and_a_script_is_told_to():
    settings = {"normalize": True, "frame_stack": 2, "n_steps": 8, "batch_size": 8, "n_envs": 1}
    run = train("ppo", Counter(INTEGERS), n_timesteps=8, hyperparams=settings, engine="sb3", **QUICK)
    assert resolve(run).read().statistics.obs_rms.mean.shape == (4,)
    model = PPO("MlpPolicy", VecFrameStack(VecNormalize(DummyVecEnv([lambda: Counter(INTEGERS)])), 2))
    with pytest.raises(zoo.ZooError, match=r"VecNormalize\(VecFrameStack"):
        zoo.learn(model, 8, folder="script")


@pytest.mark.parametrize("recorded", [True, False])
def test_the_statistics_shape_tells_the_order_to_every_command(zoo_cli, recorded):
    venv = VecNormalize(VecFrameStack(make_vec_env("CartPole-v1", seed=0), 2))
    DQN("MlpPolicy", venv, **SMALL).learn(8).save("model")
    venv.save("vecnormalize.pkl")
    zoo.migrate("model.zip", "new.zip", env="CartPole-v1", hyperparams={"frame_stack": 2} if recorded else None)
    resumed = zoo_cli("resume", "new.zip", "-n", 4, "--eval-episodes", 1, "--json").json["run"]
    assert [zoo_cli("eval", source, "--episodes", 1).status for source in ("new.zip", resumed)] == [0, 0]

"""SuperSuit gives SB3 a VecEnvWrapper around something that is no VecEnv. These classes have the same shape."""

import threading

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import VecEnvWrapper, VecNormalize

import zoo
from tests.support.scripts import assert_resumes_exactly, interrupted, ppo

pytestmark = pytest.mark.filterwarnings("ignore:The `render_mode` attribute is not defined")


class Players(gym.vector.VectorEnv):
    """It has no `seed` or `get_attr`, and ends its episodes with integers."""

    def __init__(self):
        self.num_envs, self.metadata, self.generator = 4, {}, np.random.default_rng(0)
        self.observation_space, self.action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.generator = self.generator if seed is None else np.random.default_rng(seed)
        self.clock, self.cards = 0, self.generator.random((4, 2), np.float32)
        return self.cards, [{} for _ in range(4)]

    def step_async(self, actions):
        self.actions = actions

    def step_wait(self):
        self.clock += 1
        rewards, ends = self.cards[range(4), self.actions], np.full(4, self.clock == 7, np.uint8)
        if ends.all():
            self.reset()
        return self.cards, rewards, ends, np.zeros_like(ends), [{} for _ in range(4)]


class ForSB3(VecEnvWrapper):
    def __init__(self, venv):
        self.venv, self.num_envs, self.render_mode, self.reset_infos = venv, venv.num_envs, None, []
        self.observation_space, self.action_space = venv.observation_space, venv.action_space

    def reset(self):
        observations, self.reset_infos = self.venv.reset()
        return observations

    def step_wait(self):
        observations, rewards, terminated, truncated, infos = self.venv.step_wait()
        return observations, rewards, terminated | truncated, infos

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def getattr_recursive(self, name):
        raise AttributeError(name)

    def getattr_depth_check(self, name, already_found):
        return None


def make_env():
    return ForSB3(Players())


def build():
    return ppo(VecNormalize(make_env()), n_steps=8, seed=None)


def seeded_build():
    set_random_seed(1)  # a model's own seed needs the env's `seed`
    return build()


def test_it_resumes_exactly_and_is_scored_on_the_way(tmp_path, capsys):
    assert_resumes_exactly(seeded_build, tmp_path, capsys, eval_env=make_env(), eval_episodes=4, engine="sb3")
    assert (np.load(tmp_path / "pieces/evaluations.npz")["ep_lengths"] == 7).all()


def test_the_fast_engine_normalises_its_rewards_as_sb3_does(tmp_path):
    expected = seeded_build().learn(64).env.returns
    zoo.learn(model := seeded_build(), 64, folder=tmp_path, engine="fast")
    np.testing.assert_allclose(model.env.returns, expected, rtol=1e-5)


def test_the_seed_decides_a_score():
    model, env = build(), make_env()
    first, again, other = (zoo.evaluate(model, env=env, episodes=8, seed=seed)["mean_reward"] for seed in (1, 1, 2))
    assert first == again != other


def test_episodes_start_afresh_if_a_part_of_it_cant_be_saved(tmp_path, capsys):
    def with_worker():
        model = build()
        model.env.unwrapped.worker = threading.Thread()
        return model

    interrupted(with_worker, tmp_path)
    assert "not exact, because Players's worker can't be saved; the episodes" in capsys.readouterr().err

from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.fast.toys import Toy, box
from zoo.envs.vec.serial import SerialVecEnv, lean_stepping
from zoo.state.recorder import recorded


class Thrifty(Toy):
    """Hands out the same info dict at every step, with an array that it goes on changing."""

    def step(self, action):
        *result, info = super().step(action)
        kept = vars(self).setdefault("kept", {"trace": np.zeros(1)})
        kept["trace"] += 1
        return *result, kept if self.age % 2 else info


@pytest.mark.parametrize("space", [box(3), spaces.Discrete(4), spaces.Dict(a=box(2, 2), b=spaces.Discrete(3))])
def test_it_gives_what_dummy_vec_env_gives(space):
    def play(kind):
        env = kind([lambda: Thrifty(space, spaces.Discrete(2))] * 3)
        env.seed(0)
        return [env.reset(), *(env.step(np.array([0, 1, step % 2])) for step in range(30))]

    np.testing.assert_equal(play(SerialVecEnv), play(DummyVecEnv))


class NoiseInPlace(gym.ObservationWrapper):
    def observation(self, observation):
        observation += np.random.normal(size=observation.shape)
        return observation


class OwnNoise(gym.RewardWrapper):
    def reward(self, reward):
        return reward + self.np_random.normal()


class Repeat(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        return result if any(result[2:4]) else self.env.step(action)


class HalvedInPlace(gym.Wrapper):
    def step(self, action):
        action *= 0.5
        return self.env.step(action)


class HoldsPositions(gym.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.positions = env.unwrapped.data.qpos[1:]

    def reward(self, reward):
        return self.positions[0]


@pytest.mark.parametrize("wrapper", [NoiseInPlace, OwnNoise, Repeat, HalvedInPlace, HoldsPositions])
def test_a_users_envs_give_the_same_in_a_run_and_are_left_as_they_were(wrapper):
    def play(*patches):
        venv = DummyVecEnv([lambda: wrapper(Monitor(gym.make("HalfCheetah-v5", max_episode_steps=12)))] * 2)
        np.random.seed(0)
        venv.seed(0)
        actions = np.random.default_rng(0).random((45, 2, *venv.action_space.shape), np.float32)
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch(venv))
            venv.reset()
            steps = [venv.step(action) for action in actions[:30]]
        steps += [venv.step(action) for action in actions[30:]]
        for *_, infos in steps:
            for info in infos:
                info.get("episode", {}).pop("t", None)
        return steps, [sorted(vars(each)) for each in (venv, *venv.envs)]

    np.testing.assert_equal(play(lean_stepping, recorded), play())

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from tests.fast.toys import Toy, box
from zoo.envs.vec.serial import SerialVecEnv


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

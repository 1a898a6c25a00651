"""A NaN or an infinity stops a run if it reaches the model, and only then."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize

from zoo.envs.vec.finite_check import NotFiniteError, finite_checked
from zoo.fast.engine import use_engine


class Sensor(gym.Env):
    """Its third step has an infinity in the place `bad`."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))

    def __init__(self, bad):
        self.bad, self.age = bad, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.age += 1
        bad = self.bad if self.age == 3 else None
        observation = np.full(2, np.inf if bad in ("observation", "terminated", "truncated") else self.age, np.float32)
        return observation, np.inf if bad == "reward" else 1.0, bad == "terminated", bad == "truncated", {}


class Clipped(VecEnvWrapper):
    def __init__(self, venv, limit=5):
        super().__init__(venv)
        self.limit = limit

    def reset(self):
        return self.venv.reset()

    def step_wait(self):
        observations, rewards, dones, infos = self.venv.step_wait()
        return observations.clip(max=self.limit), rewards.clip(max=self.limit), dones, infos


def mend_rewards(variables, _):
    variables["rewards"][np.isinf(variables["rewards"])] = 0
    return True


def train(bad, wrap, algorithm=PPO, callback=None, engine="fast"):
    env = wrap(DummyVecEnv([lambda: Sensor(None), lambda: Sensor(bad)]))
    sizes = {"n_steps": 4, "batch_size": 8} if algorithm is PPO else {"buffer_size": 20, "learning_starts": 8}
    model = algorithm("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [4]}, **sizes)
    with use_engine(model, engine), finite_checked(model, print):
        return model.learn(16, callback)


def bare(env):
    return env


@pytest.mark.parametrize("engine", ["fast", "sb3"])
@pytest.mark.parametrize(
    "case",
    [
        ("observation", Clipped),
        ("reward", lambda env: VecFrameStack(VecNormalize(Clipped(env)), 2)),
        ("observation", lambda env: VecNormalize(env, training=False)),
        ("observation", lambda env: VecNormalize(VecFrameStack(env, 2), training=False)),
        ("terminated", bare),
        ("reward", bare, SAC, mend_rewards),
    ],
)
def test_a_value_that_the_model_never_gets_stops_nothing(case, engine):
    assert np.isfinite(train(*case, engine=engine).policy.parameters_to_vector()).all()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("engine", ["fast", "sb3"])
@pytest.mark.parametrize(
    ("case", "what"),
    [
        (("observation", bare, PPO, mend_rewards), "observation"),
        (("reward", VecNormalize), "reward"),
        (("observation", lambda env: Clipped(VecNormalize(env))), "observation"),
        (("reward", lambda env: Clipped(env, np.inf)), "reward"),
        (("truncated", bare), "final observation"),
        (("terminated", bare, SAC), "final observation"),
    ],
)
def test_a_value_that_the_model_would_get_is_named_with_its_env(case, what, engine):
    with pytest.raises(NotFiniteError, match=f"^the {what} of env 1$"):
        train(*case, engine=engine)

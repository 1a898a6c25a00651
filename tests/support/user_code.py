"""A user's own package: envs, a wrapper and callbacks, as `--gym-packages` and recipes name them."""

import signal
from typing import ClassVar

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback

SCRIPT = {}
"""What `Mishaps` does, once, at the first step that reaches each key."""


class Mishaps(BaseCallback):
    def _on_step(self):
        for step in [step for step in SCRIPT if self.num_timesteps >= step]:
            SCRIPT.pop(step)(self.model)
        return True


class Chatter(BaseCallback):
    def _on_step(self):
        print("step", self.num_timesteps, flush=True)
        return True


def ctrl_c(_model):
    signal.raise_signal(signal.SIGINT)


def crash(_model):
    raise RuntimeError("the simulator crashed")


class Line(gym.Env):
    """Walk to the origin. `bad` names what turns into NaN from the env's 150th step on."""

    metadata: ClassVar = {"render_modes": []}

    def __init__(self, size=2, bad=None, unseeded=False):
        self.observation_space = gym.spaces.Box(-10, 10, (size,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (size,), np.float32)
        self.bad, self.steps, self.unseeded = bad, 0, unseeded

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        generator = np.random.default_rng() if self.unseeded else self.np_random
        self.position = generator.uniform(-1, 1, self.action_space.shape).astype(np.float32)
        return self.position.copy(), {}

    def step(self, action):
        self.steps += 1
        if self.bad == "worker" and self.np_random_seed == 2:
            raise RuntimeError("the second simulator crashed")
        self.position = self.position + 0.1 * action
        broken = self.bad if self.steps >= 150 else None
        reward = np.inf if broken == "reward" else -float(np.abs(self.position).sum())
        return self.position * (np.nan if broken == "observation" else 1), reward, False, False, {}


class GoalLine(Line):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.observation_space = gym.spaces.Dict(
            dict.fromkeys(("observation", "achieved_goal", "desired_goal"), self.observation_space)
        )

    def reset(self, **kwargs):
        super().reset(**kwargs)
        self.goal = self.np_random.uniform(-1, 1, self.action_space.shape).astype(np.float32)
        return self._observation(), {}

    def step(self, action):
        super().step(action)
        reward = float(self.compute_reward(self.position, self.goal, {}))
        return self._observation(), reward, False, False, {"is_success": reward == 0, "position": self.position}

    def compute_reward(self, achieved, desired, info):
        return -(np.linalg.norm(achieved - desired, axis=-1) > 0.3).astype(np.float32)

    def _observation(self):
        return {"observation": self.position.copy(), "achieved_goal": self.position.copy(), "desired_goal": self.goal}


class Restful(Line):
    """It is not registered, and ends its episodes itself."""

    def reset(self, **kwargs):
        self.steps = 0
        return super().reset(**kwargs)

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward, False, self.steps == 5, {}


class Doors(gym.Env):
    """Only the open door may be chosen."""

    observation_space = gym.spaces.Box(0, 1, (3,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = np.arange(3) == self.np_random.integers(3)
        return np.zeros(3, np.float32), {}

    def step(self, action):
        return np.zeros(3, np.float32), float(self.open[action]), False, False, {}

    def action_masks(self):
        return self.open


class ScaledReward(gym.RewardWrapper):
    def __init__(self, env, scale):
        super().__init__(env)
        self.scale = scale

    def reward(self, reward):
        return reward * self.scale


for env in (Line, GoalLine, Doors):
    gym.register(f"{env.__name__}-v0", entry_point=env, max_episode_steps=20)

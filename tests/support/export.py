"""Small untrained agents on any spaces, for the tests of both exports."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from zoo.agents.classes import algorithm_class
from zoo.agents.save import save_model
from zoo.checkpoint.manifest import Manifest
from zoo.recipes.algorithms import ALGORITHMS
from zoo.recipes.parse import parse_recipe

VECTOR = spaces.Box(2, 9, (3,))
FAR = spaces.Box(5.4e6, 5.4e6 + 1, (2,), np.float64)  # as map coordinates are
LOPSIDED = spaces.Box(np.float32([-0.1, 1]), np.float32([0.3, 5]))
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
MIXED = spaces.Dict({"action": VECTOR, "0": spaces.Discrete(3), "camera": IMAGE, "flags": spaces.MultiBinary(2)})


class Noise(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions
        observations.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def build(path, algo, venv, policy="Mlp", recipe=None, **arguments):
    """Save an untrained agent whose weights are large enough for its actions to vary, and to need clipping."""
    algorithm = ALGORITHMS[algo]
    arguments |= {"buffer_size": 10} if algorithm.off_policy else {}
    arguments |= {"policy_kwargs": {"n_quantiles": 2}} if algo == "qrdqn" else {}  # many would average out
    arguments["policy_kwargs"] = {"net_arch": [8], **arguments.get("policy_kwargs", {})}
    model = algorithm_class(algorithm, {})(f"{policy}{'Lstm' * algorithm.recurrent}Policy", venv, seed=0, **arguments)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter += torch.randn_like(parameter) / parameter[0].numel() ** 0.5 * (parameter.dim() > 1)
    save_model(model, path, Manifest(algo, recipe=parse_recipe(recipe or {}, "test")))
    return model


def raw_batch(space, count=32):
    space.seed(1)
    samples = [space.sample() for _ in range(count)]
    if isinstance(space, spaces.Dict):
        return {key: np.array([sample[key] for sample in samples]) for key in space}
    return np.array(samples)


def normalizing(observations, actions, **settings):
    venv = VecNormalize(DummyVecEnv([lambda: Noise(observations, actions)]), clip_obs=1.2, **settings)
    for _ in range(20):
        venv.reset()
    venv.training = False
    return venv


def far_from_zero():
    venv = normalizing(FAR, spaces.Box(-9, 9, (2,)))
    venv.obs_rms.mean[:], venv.obs_rms.var[:] = 5.4e6 + 0.4, 0.1
    return venv

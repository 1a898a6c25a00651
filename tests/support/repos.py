"""Checkpoints that stock SB3 wrote, and the folders and repos that people keep them in."""

import functools
import io
import json
import pickle
import time
import zipfile

import gymnasium as gym
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

CONFIG = "policy: MlpPolicy\nn_timesteps: 1000\nnormalize: true\n"
ARGS = "algo: ppo\nenv: CartPole-v1\nenv_kwargs: null\nseed: 3\n"
CARD = """---
library_name: stable-baselines3
tags: [CartPole-v1, deep-reinforcement-learning, reinforcement-learning]
model-index:
- name: PPO
  results:
  - task: {type: reinforcement-learning, name: reinforcement-learning}
    dataset: {name: CartPole-v1, type: CartPole-v1}
---
# My first agent
"""


@functools.cache
def stock_zip(steps=0):
    """An untrained CartPole agent whose step counter tells it from the others."""
    model = PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [4]}, seed=0, device="cpu")
    model.num_timesteps = steps
    model.save(content := io.BytesIO())
    return content.getvalue()


@functools.cache
def bare_point(steps):
    """The least that passes for a resume point of one unfinished run."""
    parts = dict.fromkeys(("logger", "callbacks", "generators", "episodes", "buffer", "round", "objects"))
    state = {"format": 2, "run": {"id": "run", "has_ended": False}, "logs": {"offsets": {}}, **parts}
    with zipfile.ZipFile(content := io.BytesIO(stock_zip(steps)), "a") as archive:
        archive.writestr("resume/state.json", json.dumps(state))
    return content.getvalue()


def steps_of_point(files):
    """Of the run among a repo's files."""
    return json.loads(files.get("resume/progress.json", "{}")).get("steps")


@functools.cache
def stock_statistics():
    return pickle.dumps(VecNormalize(DummyVecEnv([lambda: gym.make("CartPole-v1")])))


def until(condition):
    """Wait for another thread."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def rl_zoo_run():
    return {
        "CartPole-v1.zip": stock_zip(1000),
        "best_model.zip": stock_zip(700),
        "rl_model_900_steps.zip": stock_zip(900),
        "rl_model_80_steps.zip": stock_zip(80),
        "replay_buffer.pkl": b"buffer",
        "CartPole-v1/config.yml": CONFIG,
        "CartPole-v1/args.yml": ARGS,
        "CartPole-v1/vecnormalize.pkl": stock_statistics(),
    }


def rl_zoo_repo():
    return {
        "ppo-CartPole-v1.zip": stock_zip(1000),
        "ppo-CartPole-v1/data": "{}",
        "ppo-CartPole-v1/policy.pth": b"weights",
        "train_eval_metrics.zip": b"logs",
        "config.yml": CONFIG,
        "args.yml": ARGS,
        "env_kwargs.yml": "render_mode: rgb_array\n",
        "vec_normalize.pkl": stock_statistics(),
        "results.json": "{}",
        "replay.mp4": b"video",
        "README.md": CARD,
    }


def huggingface_sb3_repo():
    return {
        "my agent [1].zip": stock_zip(500),
        "my agent [1]/data": "{}",
        "my agent [1]/policy.pth": b"weights",
        "config.json": "{}",
        "results.json": "{}",
        "replay.mp4": b"video",
        "README.md": CARD,
    }

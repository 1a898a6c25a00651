"""Repos both ways between `zoo` and the real RL Zoo and `huggingface_sb3`."""

import json
from pathlib import Path

import pytest

import zoo
from tests.support.repos import stock_zip, write_files
from tests.support.rl_zoo import needs_rl_zoo, theirs

AGENT = ["--algo", "ppo", "--env", "CartPole-v1", "-f", "logs"]
REPO = "me/ppo-CartPole-v1"
# RL Zoo 2.9.2 imports a function that sb3-team-hf-integration 3.2 has renamed.
PUSH_TO_HUB = """
import importlib, runpy
module = importlib.import_module("huggingface_sb3.push_to_hub")
module.generate_metadata = lambda *arguments: module._generate_metadata(*arguments).to_dict()
runpy.run_module("rl_zoo3.push_to_hub", run_name="__main__")
"""
PACKAGE_TO_HUB = """
from huggingface_sb3 import package_to_hub
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

env = VecNormalize(make_vec_env("CartPole-v1", seed=0))
model = PPO("MlpPolicy", env, n_steps=64, seed=0).learn(64)
package_to_hub(model, "my-agent", "PPO", "CartPole-v1", env, "me/course", video_length=5)
print(model.predict(env.normalize_obs(env.get_original_obs()), deterministic=True)[0].tolist())
print(env.get_original_obs().tolist())
"""

pytestmark = [pytest.mark.slow, needs_rl_zoo]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, hub):
    monkeypatch.chdir(tmp_path)


def test_rl_zoo_plays_our_repo(ppo_run):
    zoo.push(ppo_run, REPO, episodes=1, video=False)
    theirs("-m", "rl_zoo3.load_from_hub", *AGENT, "-orga", "me")
    played = theirs("-m", "rl_zoo3.enjoy", *AGENT, "--no-render", "-n", "600")
    assert "Loading running average" in played
    assert "Episode Reward" in played


def test_rl_zoo_fails_on_any_repo_without_statistics():
    """The manual gives this limit of RL Zoo's."""
    zoo.push(write_files(Path(), {"CartPole-v1.zip": stock_zip()}), REPO, episodes=1, video=False)
    assert "vec_normalize.pkl" in theirs("-m", "rl_zoo3.load_from_hub", *AGENT, "-orga", "me", succeeds=False)


def test_we_play_and_resume_rl_zoos_repo():
    small = ["--hyperparams", "n_envs:1", "n_steps:64", "batch_size:64", "normalize:True", "--eval-freq", "-1"]
    theirs("-m", "rl_zoo3.train", *AGENT, "-n", "64", "--seed", "0", *small)
    assert "generate_metadata" in theirs("-m", "rl_zoo3.push_to_hub", "--help", succeeds=False)
    theirs("-c", PUSH_TO_HUB, *AGENT, "-orga", "me", "--no-render")
    assert zoo.evaluate(REPO, episodes=3)["returns"] == zoo.evaluate("logs/ppo/CartPole-v1_1", episodes=3)["returns"]
    assert zoo.inspect(zoo.resume(REPO, 64, engine="sb3", eval_freq=-1))["num_timesteps"] == 128


def test_we_play_a_repo_of_package_to_hub():
    action, observation = map(json.loads, theirs("-c", PACKAGE_TO_HUB).splitlines()[-2:])
    about = zoo.inspect("me/course")
    assert about["env"] == "CartPole-v1"
    assert about["normalization"]["norm_obs"]
    assert zoo.load("me/course").predict(observation, deterministic=True)[0].tolist() == action

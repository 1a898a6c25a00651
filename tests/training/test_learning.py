"""The recipes learn, and a resumed agent keeps what it knew."""

import shutil

import numpy as np
import pytest

import zoo
from tests.support.runs import final_zip
from zoo.api import train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("algo", "env", "key", "least"),
    [
        ("ppo", "LunarLander", "mean_reward", 230),
        ("dqn", "CartPole", "mean_reward", 475),
        ("td3", "Pendulum", "mean_reward", -200),
        ("ddpg", "Pendulum", "mean_reward", -200),
        ("sac", "PandaReach", "success_rate", 0.95),
        ("tqc", "PandaReach", "success_rate", 0.95),
    ],
)
def test_the_recipe_learns(tmp_path, algo, env, key, least):
    if env.startswith("Panda"):
        pytest.importorskip("panda_gym")
    assert zoo.evaluate(train(algo, env, seed=1, log_folder=tmp_path), episodes=100)[key] >= least


def worst_evaluation(run, array):
    return np.load(run / "evaluations.npz")[array].mean(axis=1).min()


def test_fetch_reach_learns_and_keeps_its_success_without_its_buffer(tmp_path):
    run = train("sac", "FetchReach", seed=1, log_folder=tmp_path)
    assert zoo.evaluate(run, episodes=100)["success_rate"] >= 0.95
    resumed = zoo.resume(shutil.copy(final_zip(run), tmp_path), 2000, log_folder=tmp_path, eval_freq=250)
    assert worst_evaluation(resumed, "successes") >= 0.9


@pytest.mark.parametrize(
    ("folder", "steps", "array", "least"),
    [
        ("ppo/LunarLander-v2_1", 100_000, "results", 200),
        ("her/FetchReach-v1_1", 2000, "successes", 0.9),
        ("tqc/FetchReach-v1_1", 2000, "successes", 0.9),
    ],
)
def test_rl_zoos_agents_train_on_without_collapse(shared, tmp_path, folder, steps, array, least):
    run = zoo.resume(shared / "checkpoints/rl-zoo" / folder, steps, seed=1, log_folder=tmp_path, eval_freq=steps // 5)
    assert worst_evaluation(run, array) >= least

"""Runs are pooled as seeds, in a plot or a sweep, only if they share their parent, settings and env code."""

import importlib
import sys

import pytest
from gymnasium.wrappers import TransformReward
from stable_baselines3 import PPO

import zoo
from tests.support.sweeps import QUICK, TINY
from zoo.api import train
from zoo.evaluation.plot import read_groups

ENV = """
import gymnasium as gym
import pooled_rewards

class Paid(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        return 0, pooled_rewards.PAY, True, False, {}
"""


@pytest.fixture
def paying(tmp_path, monkeypatch):
    """Gives the env's class, after writing its reward into a module that the env's own module imports."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "pooled_env.py").write_text(ENV)

    def forget():
        for name in ("pooled_env", "pooled_rewards"):
            sys.modules.pop(name, None)

    def write(pay):
        (tmp_path / "pooled_rewards.py").write_text(f"PAY = {pay}\n")
        forget()
        importlib.invalidate_caches()
        return importlib.import_module("pooled_env").Paid

    yield write
    forget()


def learn(env, seed, folder):
    model = PPO("MlpPolicy", env(), n_steps=8, batch_size=8, n_epochs=1, policy_kwargs={"net_arch": []}, seed=seed)
    return zoo.learn(model, 8, folder=folder, engine="sb3", progress=False)


def test_a_plot_keeps_other_env_code_apart(paying):
    runs = [learn(paying(pay), seed, f"run{seed}") for seed, pay in enumerate([1, 100, 1])]
    groups = read_groups(runs)
    assert [group.seeds for group in groups] == [2, 1]
    assert "env code" in groups[1].label


def test_a_plot_keeps_other_numbers_in_a_wrappers_function_apart(paying):
    def scaled(scale):
        return lambda: TransformReward(paying(1)(), lambda reward: scale * reward)

    runs = [learn(scaled(scale), seed, f"run{seed}") for seed, scale in enumerate([1, 100, 1])]
    assert [group.seeds for group in read_groups(runs)] == [2, 1]


def test_a_plot_keeps_a_run_that_was_given_trained_weights_apart(paying):
    scratch = learn(paying(1), 0, "scratch")
    model = PPO("MlpPolicy", paying(1)(), n_steps=8, batch_size=8, n_epochs=1, policy_kwargs={"net_arch": []}, seed=1)
    model.set_parameters(scratch / "Paid.zip")
    warm = zoo.learn(model, 8, folder="warm", engine="sb3", progress=False)
    assert [group.seeds for group in read_groups([scratch, warm])] == [1, 1]


def test_a_plot_keeps_fine_tuned_runs_apart_from_those_from_scratch(paying):
    parent = learn(paying(1), 0, "parent")
    options = {"n_timesteps": 8, "engine": "sb3", "eval_freq": -1}
    scratch = train(like=parent, seed=1, **options)
    tuned = [zoo.finetune(parent, seed=seed, **options) for seed in (2, 3)]
    assert [group.seeds for group in read_groups([scratch, *tuned])] == [1, 2]
    for args in (run / "Paid/args.yml" for run in tuned):  # as earlier releases wrote it
        args.write_text("".join(line for line in args.read_text().splitlines(True) if not line.startswith("parent")))
    assert [group.seeds for group in read_groups([scratch, *tuned])] == [1, 2]


@pytest.mark.slow
def test_a_sweep_refuses_to_go_on_with_other_code(zoo_cli, paying):
    sweep = [
        "sweep",
        "--algo",
        "ppo",
        "--env",
        "pooled_env:Paid",
        "-n",
        64,
        "--hyperparams",
        *TINY,
        "normalize:false",
        *QUICK,
        "--seeds",
    ]
    paying(1)
    assert zoo_cli(*sweep, 1).status == 0
    paying(100)
    outcome = zoo_cli(*sweep, 2)
    assert outcome.status == 2
    assert "pooled_rewards" in outcome.stderr

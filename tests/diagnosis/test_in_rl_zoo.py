"""A run of the real RL Zoo gets its finding, and loses it once the remedy is pasted into RL Zoo."""

import re
import shlex
from pathlib import Path

import pytest
from stable_baselines3.common.monitor import load_results

import zoo
from tests.support.rl_zoo import needs_rl_zoo, theirs

pytestmark = [pytest.mark.slow, needs_rl_zoo]

TRAIN = """
import gymnasium, runpy
gymnasium.register("Broken-v0", "benchmarks.broken_envs:Broken")
runpy.run_module("rl_zoo3.train", run_name="__main__")
"""
PPO = {"n_timesteps": 16_000, "n_envs": 4, "n_steps": 256, "batch_size": 256}
DQN = {"n_timesteps": 15_000, "learning_rate": 0.005, "gamma": 1.0, "target_update_interval": 1}


def train(algorithm, settings, env_kwargs, *flags):
    lines = "".join(f"  {key}: {value}\n" for key, value in ({"policy": "MlpPolicy"} | settings).items())
    Path("mine.yml").write_text(f"Broken-v0:\n{lines}")
    agent = ["--algo", algorithm, "--env", "Broken-v0", "--conf-file", "mine.yml", "--seed", "0"]
    theirs("-c", TRAIN, *agent, "--env-kwargs", "task:'CartPole-v1'", *env_kwargs, *flags)
    run = max(Path("logs", algorithm).iterdir())
    return {each["code"]: each["remedy"] for each in zoo.inspect(run)["findings"]}


@pytest.mark.parametrize(
    ("code", "algorithm", "settings", "env_kwargs"),
    [
        ("reward-scale", "ppo", PPO, ["reward:10000"]),
        ("observation-scale", "ppo", PPO, ["scale:5000"]),
        ("values-diverge", "dqn", DQN, []),
        ("no-episode-ends", "ppo", PPO, ["endless:True"]),
    ],
)
def test_the_remedy_works_there(tmp_path, monkeypatch, code, algorithm, settings, env_kwargs):
    monkeypatch.chdir(tmp_path)
    pasted = re.findall(r"`([^`]+)`", train(algorithm, settings, env_kwargs, "--eval-freq", "-1")[code])
    lines = dict(text.split(": ", 1) for text in pasted if ": " in text)
    added = [word for text in pasted if text.startswith("--env-kwargs ") for word in shlex.split(text)[1:]]
    evaluated = ["--eval-freq", "8000", "--eval-episodes", "1"]
    assert code not in train(algorithm, settings | lines, env_kwargs + added, *evaluated)
    assert len(load_results(f"logs/{algorithm}/Broken-v0_2")) > 20

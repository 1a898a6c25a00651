"""SB3's source is compared by its syntax tree."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
from stable_baselines3 import PPO
from stable_baselines3.ppo import ppo

from zoo.fast.engine import why_not_fast
from zoo.stock import sources


@pytest.mark.parametrize(
    ("old", "new", "is_the_same"),
    [
        ("# Normalize advantage", "# Normalise the advantages\n", True),
        ("Update policy using", "Update the policy with", True),
        ("th.exp(log_prob - rollout_data.old_log_prob)", "th.exp(\n(log_prob) - rollout_data.old_log_prob,\n)", True),
        ('tb_log_name: str = "PPO"', 'tb_log_name: str = "ppo"', True),
        ("+ 1e-8", "+ 1e-7", False),
    ],
)
def test_only_a_change_in_code_that_the_engine_stands_in_for_turns_it_off(old, new, is_the_same, monkeypatch):
    read = inspect.getsource
    assert old in read(ppo)
    monkeypatch.setattr(inspect, "getsource", lambda module: read(module).replace(old, new))
    monkeypatch.setattr(sources, "_changed_definitions", sources._changed_definitions.__wrapped__)
    assert (why_not_fast(PPO("MlpPolicy", "CartPole-v1")) is None) == is_the_same


@pytest.mark.slow
def test_the_stored_digests_are_those_of_the_installed_sb3():
    printed = subprocess.run([sys.executable, "-m", "zoo.stock.sources"], capture_output=True, check=True).stdout
    assert json.loads(printed) == json.loads(Path(sources.__file__).with_suffix(".json").read_text())

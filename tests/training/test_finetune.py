"""A new run from an agent's weights, on the same spaces or on others."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import zoo
from tests.support.runs import final_zip, progress
from zoo.api import train

QUICK = {"eval_freq": -1, "progress": False, "seed": 1}
SMALL = {"policy_kwargs": {"net_arch": [16]}}
RECIPES = {
    "ppo": {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "normalize": True, **SMALL},
    "ppo_lstm": {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "policy_kwargs": {"lstm_hidden_size": 4}},
    "sac": {"learning_starts": 40, "batch_size": 8, "normalize": True, **SMALL},
    "td3": {"learning_starts": 40, "batch_size": 8, **SMALL},
    "qrdqn": {"learning_starts": 40, "batch_size": 8, "policy_kwargs": {"net_arch": [16], "n_quantiles": 5}},
}


class Sensors(gym.Env):
    def __init__(self, sensors=("b", "d"), width=3, motors=2, discrete=False):
        part = gym.spaces.Box(-9, 9, (width,), np.float32)
        self.observation_space = gym.spaces.Dict(dict.fromkeys(sensors, part)) if sensors else part
        self.action_space = gym.spaces.Discrete(motors) if discrete else gym.spaces.Box(-1, 1, (motors,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(np.sum(action)), False, self.np_random.random() < 0.1, {}


def trained(tmp_path, algo, hyperparams=(), **env_kwargs):
    recipe = RECIPES[algo] | dict(hyperparams)
    return train(algo, Sensors, n_timesteps=64, hyperparams=recipe, env_kwargs=env_kwargs, log_folder=tmp_path, **QUICK)


def as_it_starts(source, tmp_path, **env_kwargs):
    """The fine-tuned agent of the resume point before its first step."""
    run = tmp_path / "tuned"
    with pytest.raises(ZeroDivisionError):
        zoo.finetune(source, 64, env_kwargs=env_kwargs, folder=run, callback=lambda *_: 1 / 0, **QUICK)
    return zoo.load(run)


def act(agent, observation):
    return agent.predict(observation, deterministic=True)[0]


@pytest.mark.parametrize("algo", RECIPES)
def test_an_agent_that_gains_sensors_first_acts_as_before(tmp_path, capsys, algo):
    source = trained(tmp_path, algo, motors=4, discrete=algo == "qrdqn")
    tuned = as_it_starts(source, tmp_path, sensors=("a", "b", "c", "d"), width=5)
    assert "6 inputs kept, 14 new at zero" in capsys.readouterr().err
    seen = {key: np.random.default_rng(ord(key)).normal(size=(50, 5)).astype(np.float32) * 4 for key in "abcd"}
    before = act(zoo.load(source), {key: seen[key][:, :3] for key in "bd"})
    np.testing.assert_allclose(act(tuned, seen), before, atol=0.02 * np.abs(before).max())  # a reset moves statistics


def test_a_sensor_is_added_to_each_stacked_frame(tmp_path):
    source = trained(tmp_path, "ppo", {"frame_stack": 3}, sensors=())
    tuned = as_it_starts(source, tmp_path, width=4)
    frames = np.random.default_rng(0).normal(size=(20, 3, 4)).astype(np.float32) * 4
    before = act(zoo.load(source), frames[..., :3].reshape(20, -1))
    np.testing.assert_allclose(act(tuned, frames.reshape(20, -1)), before, atol=1e-4)


@pytest.mark.parametrize("algo", ["ppo", "sac", "td3"])
def test_new_actions_get_fresh_outputs(tmp_path, capsys, algo):
    source = trained(tmp_path, algo, sensors=())
    tuned = as_it_starts(source, tmp_path, motors=3)
    assert "2 outputs kept, 1 new" in capsys.readouterr().err
    seen = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    np.testing.assert_allclose(act(tuned, seen)[:, :2], act(zoo.load(source), seen), atol=1e-4)
    assert act(tuned, seen)[:, 2].std() > 0


def test_outputs_of_another_kind_start_afresh(tmp_path, capsys):
    as_it_starts(trained(tmp_path, "ppo"), tmp_path, discrete=True)
    assert "afresh, since nothing fits them: action_net.weight, action_net.bias" in capsys.readouterr().err


def test_the_shipped_lander_gets_its_own_counters_and_schedule(zoo_cli, tmp_path):
    settings = ["learning_rate:lin_3e-4", "n_envs:1", "n_steps:64", "batch_size:64", "n_epochs:1"]
    flags = ["-n", 256, "-f", tmp_path, "--eval-episodes", 1, "--env-kwargs", "enable_wind:true", "--json"]
    run = Path(zoo_cli("finetune", "zoo:ppo/LunarLander", *flags, "--hyperparams", *settings).json["run"])
    rates = [float(row["train/learning_rate"]) for row in progress(run)]
    assert rates[0] == pytest.approx(3e-4 * (1 - 128 / 256))
    about, model = zoo.inspect(run), zoo.load(run).model
    assert about["num_timesteps"] == 256
    assert about["parents"][0]["source"] == "zoo:ppo/LunarLander"
    assert {int(state["step"]) for state in model.policy.optimizer.state.values()} == {4}


def test_an_off_policy_agent_goes_on_acting_and_learns_at_once(tmp_path):
    options = {"log_folder": tmp_path, **QUICK}
    run = zoo.finetune("zoo:sac/FetchReach", 100, **options)
    model = zoo.load(zoo.resume(run, 10, progress=False)).model
    assert model._n_updates == 110
    assert all(model.ep_success_buffer)
    assert len(model.ep_success_buffer) == 2
    asked = zoo.finetune("zoo:sac/FetchReach", 100, hyperparams={"learning_starts": 90}, **options)
    assert zoo.load(asked).model._n_updates == 10


def test_frozen_layers_stay_as_they_are_across_a_resume(zoo_cli, ppo_run, tmp_path):
    flags = ["-n", 256, "-f", tmp_path, "--eval-freq", -1, "--json"]
    tuned = zoo_cli("finetune", ppo_run, *flags, "--freeze", "policy_net.0", "value_net.*.bias").json["run"]
    resumed = zoo_cli("resume", tuned, *flags).json["run"]
    before, after = (zoo.load(run).model.policy.state_dict() for run in (final_zip(ppo_run), resumed))
    recipes = [(Path(run) / "CartPole-v1/config.yml").read_text() for run in (ppo_run, tuned, resumed)]
    assert ["max_grad_norm" in recipe for recipe in recipes] == [False] * 3  # `zoo runs` would show it as a difference
    same = {name.removeprefix("mlp_extractor.") for name in before if torch.equal(before[name], after[name])}
    assert same == {"policy_net.0.weight", "policy_net.0.bias", "value_net.0.bias", "value_net.2.bias"}


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ([], "such as -n 100000"),
        (["-n", 64, "--freeze", "action_nett"], "Did you mean action_net"),
        (["-n", 64, "--freeze", "*"], "Freeze fewer"),
    ],
)
def test_a_mistake_gets_a_message_and_no_folder(zoo_cli, ppo_run, tmp_path, more, message):
    outcome = zoo_cli("finetune", ppo_run, "-f", tmp_path, *more)
    assert outcome.status == 2
    assert message in outcome.stderr
    assert list(tmp_path.iterdir()) == []

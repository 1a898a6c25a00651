"""dsac, vpg and PPO's options from the outside: they train, stock SB3 loads them, and they resume."""

import warnings
import zipfile
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import torch

import zoo
from zoo.agents.classes import accepted_keys
from zoo.recipes.algorithms import ALGORITHMS, Algorithm
from zoo.recipes.lookup import shipped_recipe

SMALL = "policy_kwargs:dict(net_arch=[16])"
RECIPES = {
    "ppo": "n_envs:2 n_steps:32 batch_size:16 n_epochs:2 adaptive_kl:0.008 normalize_value:true reward_scale:0.1 "
    "shared_trunk:true smooth_clamp:true variance_scaling:2 use_sde:false",
    "dsac": "learning_starts:50 batch_size:16 buffer_size:1000 train_freq:8 max_ent_coef:0.5",
    "vpg": "n_envs:2 n_steps:32 vf_steps:3 vf_learning_rate:0.01",
}


def train(zoo_cli, folder, algo, steps):
    command = ["train", "--algo", algo, "--env", "Pendulum-v1", "-n", steps, "-f", folder, "--seed", 3, "--json"]
    command += ["--engine", "sb3", "--eval-episodes", 1, "--hyperparams", SMALL, *RECIPES[algo].split()]
    return Path(zoo_cli(*command).json["run"])


@pytest.fixture(scope="module", params=RECIPES)
def trained(request, zoo_cli, tmp_path_factory):
    return ALGORITHMS[request.param], train(zoo_cli, tmp_path_factory.mktemp("logs"), request.param, 256)


def test_stock_sb3_loads_the_zip_and_agrees(trained):
    algorithm, run = trained
    with warnings.catch_warnings(action="error"):
        stock = resolve_name(algorithm.stock_path).load(run / "Pendulum-v1.zip", device="cpu")
    ours = zoo.load(run, device="cpu").model
    assert type(ours).__module__.startswith("zoo.")
    seen = torch.randn(8, 3)
    np.testing.assert_array_equal(*(model.predict(seen.numpy(), deterministic=True)[0] for model in (stock, ours)))
    if not algorithm.off_policy:
        assert torch.equal(stock.policy.predict_values(seen), ours.policy.predict_values(seen))
    with zipfile.ZipFile(run / "Pendulum-v1.zip") as archive:
        assert b"zoo." not in archive.read("data")


def test_the_options_are_read_back(trained):
    algorithm, run = trained
    summary = zoo.inspect(run)
    assert summary["algorithm"] == algorithm.name
    assert set(algorithm.options) <= set(summary["hyperparameters"])


def test_a_resumed_run_is_the_unbroken_one(trained, zoo_cli, tmp_path):
    algorithm, unbroken = trained
    half = train(zoo_cli, tmp_path, algorithm.name, 128)
    resumed = zoo_cli("resume", half, "-n", 128, "-f", tmp_path, "--engine", "sb3", "--json").json["run"]
    expected, model = (zoo.load(run, device="cpu").model for run in (unbroken, resumed))
    assert model.num_timesteps == 256
    torch.testing.assert_close(model.policy.state_dict(), expected.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", RECIPES)
def test_the_table_lists_exactly_the_arguments_that_we_add(name):
    algorithm = ALGORITHMS[name]
    stock = Algorithm(name, algorithm.stock_path, algorithm.actions)
    assert accepted_keys(algorithm).keys() - accepted_keys(stock).keys() == set(algorithm.options)


def test_an_argument_that_would_do_nothing_is_refused(zoo_cli, tmp_path):
    outcome = zoo_cli("train", "--algo", "vpg", "--env", "CartPole", "-f", tmp_path, "--hyperparams", "vf_coef:1")
    assert outcome.status == 2
    assert "vf_coef" in outcome.stderr


def test_the_envpool_preset_has_every_option():
    recipe = shipped_recipe("ppo", "HalfCheetah-v4", "envpool")
    assert set(ALGORITHMS["ppo"].options) <= set(recipe)
    assert recipe["n_timesteps"] == 1000 * recipe["n_envs"] * recipe["n_steps"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algo", "env", "steps", "measure", "target", "seed"),
    [
        *[("dsac", "Pendulum-v1", 20_000, "mean_reward", -200, seed) for seed in (1, 2, 3)],
        *[("dsac", "FetchReach-v4", 20_000, "success_rate", 0.95, seed) for seed in (1, 2)],
        *[("vpg", "CartPole-v1", 200_000, "mean_reward", 475, seed) for seed in (1, 2, 3)],
    ],
)
def test_the_shipped_recipe_learns(zoo_cli, tmp_path, algo, env, steps, measure, target, seed):
    command = ["train", "--algo", algo, "--env", env, "-n", steps, "--seed", seed, "-f", tmp_path, "--json"]
    run = zoo_cli(*command).json["run"]
    assert zoo_cli("eval", run, "--episodes", 100, "--json").json[measure] >= target

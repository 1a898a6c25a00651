"""Overrides as RL Zoo's users type them, with dotted keys, and as objects from Python."""

import functools

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.her import GoalSelectionStrategy

import zoo
from zoo.api import train
from zoo.recipes.parse import parse_literal, parse_recipe, with_overrides
from zoo.recipes.values import Linear, Name, merge_recipes
from zoo.sources.resolve import resolve

RELU = Name("torch.nn.ReLU")
BASE = {"policy_kwargs": {"net_arch": {"pi": [8], "vf": [9]}, "activation_fn": RELU}}
TINY = {"n_envs": 1, "n_steps": 16, "batch_size": 16, "n_epochs": 1}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"policy_kwargs": "dict(net_arch=[32])"}, {"net_arch": [32], "activation_fn": RELU}),
        ({"policy_kwargs.net_arch": "[32]"}, {"net_arch": [32], "activation_fn": RELU}),
        ({"Policy-Kwargs.net_arch.pi": [32.0]}, {"net_arch": {"pi": [32], "vf": [9]}, "activation_fn": RELU}),
        (
            {"policy_kwargs.net_arch": "unset", "policy_kwargs.activation_fn": "nn.ELU"},
            {"activation_fn": Name("torch.nn.ELU")},
        ),
        ({"policy_kwargs.net_arch.vf": "unset"}, {"net_arch": {"pi": [8]}, "activation_fn": RELU}),
        ({"policy_kwargs": "{}"}, {}),
        ({"policy_kwargs.ortho_init": "false", "policy_kwargs": "{}"}, {"ortho_init": False}),
    ],
)
def test_an_override_changes_only_what_it_names(overrides, expected):
    merged = with_overrides(BASE, overrides, "test")
    assert merged == {"policy_kwargs": expected} == merge_recipes(BASE, merged)
    assert BASE == {"policy_kwargs": {"net_arch": {"pi": [8], "vf": [9]}, "activation_fn": RELU}}


@pytest.mark.parametrize("key", ["gamma.x", "policy_kwargs.", "env_wrapper.skip", "policy_kwargs" + ".a" * 999])
def test_a_dotted_key_must_reach_into_a_mapping(key):
    with pytest.raises(zoo.ZooError, match="not an entry of a mapping"):
        parse_recipe({key: 1}, "test")


@pytest.mark.parametrize(
    ("key", "given", "expected"),
    [
        ("policy", "'MlpPolicy'", "MlpPolicy"),
        ("learning_rate", "'lin_0.001'", Linear(0.001)),
        ("policy_kwargs", "'dict(net_arch=[64, 64])'", {"net_arch": [64, 64]}),
        ("normalize", "\"{'norm_obs': True}\"", {"norm_obs": True}),
        ("env_wrapper", "'gymnasium.wrappers.ClipAction'", [(Name("gymnasium.wrappers.ClipAction"), {})]),
        ("callback", "[{'a.B': {'c': 1}}]", [(Name("a.B"), {"c": 1})]),
        ("n_steps", np.int64(8), 8),
        (
            "replay_buffer_kwargs",
            {"goal_selection_strategy": GoalSelectionStrategy.FINAL},
            {"goal_selection_strategy": "final"},
        ),
    ],
)
def test_quoted_values_and_objects(key, given, expected):
    assert repr(parse_recipe({key: given}, "test")) == repr({key: expected})


def test_env_arguments_are_worked_out_as_rl_zoo_would():
    assert [parse_literal(text) for text in ("1/4", "'human'", "dict(a=1)")] == [0.25, "human", {"a": 1}]
    assert parse_recipe({"env_kwargs.Map": "a/b"}, "test") == {"env_kwargs": {"Map": "a/b"}}


def test_action_noise_is_taken_only_if_a_recipe_can_say_it():
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(1), np.full(1, 0.5))
    assert parse_recipe({"action_noise": noise}, "test") == {"noise_type": "ornstein-uhlenbeck", "noise_std": [0.5]}
    for other in (NormalActionNoise(np.ones(1), np.ones(1)), object()):
        with pytest.raises(zoo.ZooError, match="can't hold this action_noise"):
            parse_recipe({"action_noise": other}, "test")


@pytest.mark.parametrize("activation", [lambda: torch.nn.LeakyReLU(0.3), functools.partial(torch.nn.LeakyReLU, 0.3)])
def test_objects_in_policy_kwargs_reach_the_model(activation, tmp_path):
    hyperparams = TINY | {"policy_kwargs.activation_fn": activation}
    run = train("ppo", "CartPole", n_timesteps=16, hyperparams=hyperparams, log_folder=tmp_path, engine="sb3")
    assert PPO.load(run / "CartPole-v1.zip").policy.mlp_extractor.policy_net[1].negative_slope == 0.3


def test_one_entry_changes_in_the_model_and_in_the_manifest(zoo_cli, tmp_path):
    recipe = tmp_path / "r.yml"
    recipe.write_text(f"{TINY | {'policy_kwargs': 'dict(net_arch=[8], activation_fn=nn.ELU, ortho_init=False)'}}")
    common = ["-n", 16, "-f", tmp_path, "--engine", "sb3", "--eval-episodes", 1, "--json", "--hyperparams"]
    first = zoo_cli(
        "train", "--algo", "ppo", "--env", "CartPole", "--conf-file", recipe, *common, "policy_kwargs.net_arch:[4]"
    )
    second = zoo_cli("resume", first.json["run"], *common, "policy_kwargs.ortho_init:unset")
    for outcome, rest in ((first, {"ortho_init": False}), (second, {})):
        checkpoint = resolve(outcome.json["run"]).read()
        for recorded in (checkpoint.hyperparameters, checkpoint.manifest.recipe):
            assert recorded["policy_kwargs"] == {"net_arch": [4], "activation_fn": Name("torch.nn.ELU"), **rest}


@pytest.mark.parametrize("idle", [{"normalize": False}, {"normalize.clip_obs": 1}, {"policy_kwargs.log_std_init": -3}])
def test_migrate_records_no_override_that_has_no_effect(idle, ppo_run, tmp_path):
    with pytest.raises(zoo.ZooError, match="would be recorded"):
        zoo.migrate(ppo_run, tmp_path / "new.zip", hyperparams=idle)


@pytest.mark.parametrize("flag", ["-c", "--conf", "--yaml-file"])
def test_a_python_module_is_refused_as_a_recipe_by_any_flag(flag, zoo_cli):
    outcome = zoo_cli("train", "--algo", "ppo", "--env", "CartPole", flag, "hyperparams.python.ppo_config_example")
    assert outcome.status == 2
    assert "as YAML" in outcome.stderr

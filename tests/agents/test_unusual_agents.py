"""Agents that a script changed, or saved in another way, and that are usable all the same."""

import io
import json

import numpy as np
import pytest
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor

import zoo
from tests.support.checkpoints import EXPECTED, assert_same_actions, changed, members_of, old, pickled
from tests.support.repos import write_files
from zoo.agents.classes import algorithm_class
from zoo.agents.load import load_model
from zoo.checkpoint.read import read_checkpoint
from zoo.recipes.algorithms import ALGORITHMS
from zoo.sources.resolve import resolve

TINY = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "policy_kwargs": {"net_arch": [4]}, "seed": 0}
SHARED = "1.6.0-ppo-shared-64"


def assert_acts_alike(model, other):
    batch = np.random.default_rng(0).normal(size=(20, *model.observation_space.shape)).astype(np.float32)
    np.testing.assert_array_equal(*(each.predict(batch, deterministic=True)[0] for each in (model, other)))


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.Adam([{"params": parameters[:2]}, {"params": parameters[2:], "lr": 0.1}]),
        lambda parameters: torch.optim.Adam(parameters[-2:]),
        lambda parameters: torch.optim.Adam(parameters[::-1]),
        lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    ],
    ids=["two rates", "frozen layers", "another order", "another kind"],
)
def test_a_scripts_own_optimizer_starts_afresh(make, tmp_path):
    model = PPO("MlpPolicy", "CartPole-v1", **TINY)
    model.policy.optimizer = make(list(model.policy.parameters()))
    model.learn(8).save(tmp_path / "m.zip")
    assert any("starts afresh" in text for text in zoo.migrate(tmp_path / "m.zip", tmp_path / "new.zip")["changes"])
    migrated = PPO.load(tmp_path / "new.zip", env=make_vec_env("CartPole-v1"))
    assert_acts_alike(model, migrated)
    assert not migrated.policy.optimizer.state
    assert migrated.learn(8).policy.optimizer.state


def test_an_old_release_with_its_own_optimizer_is_still_upgraded(tmp_path):
    torch.save(torch.optim.Adam([torch.zeros(1)]).state_dict(), file := io.BytesIO())
    path = changed(tmp_path / "m.zip", old(SHARED), members={"policy.optimizer.pth": file.getvalue()})
    assert_same_actions(zoo.load(path).model, EXPECTED[SHARED])


@pytest.mark.parametrize("name", ["ppo", "ppo_lstm", "ppo_mask", "dqn", "qrdqn", "sac", "tqc", "td3", "crossq"])
def test_a_policy_save_file_acts_as_its_policy(name, tmp_path):
    algorithm = ALGORITHMS[name]
    env = "Pendulum-v1" if "Box" in algorithm.actions else "CartPole-v1"
    arguments = {"net_arch": [5], "activation_fn": torch.nn.ELU} | (
        {"lstm_hidden_size": 3} if algorithm.recurrent else {}
    )
    size = {"buffer_size": 10} if algorithm.off_policy else {"n_steps": 64}
    policy = "MlpLstmPolicy" if algorithm.recurrent else "MlpPolicy"
    model = algorithm_class(algorithm)(policy, env, policy_kwargs=arguments, **size)
    model.policy.save(tmp_path / "policy.pt")
    summary = zoo.inspect(tmp_path / "policy.pt")
    assert summary["algorithm"] == name
    assert summary["findings"] == []
    assert_acts_alike(model, zoo.load(tmp_path / "policy.pt").model)


def test_a_policy_save_file_trains_on_and_its_relatives_are_named(tmp_path, zoo_cli):
    policy = PPO("MlpPolicy", "CartPole-v1", **TINY).policy
    policy.save(tmp_path / "bc.zip")
    flags = ["--env", "CartPole-v1", "-f", tmp_path, "--engine", "sb3", "--eval-episodes", 1, "--json"]
    result = zoo_cli("resume", tmp_path / "bc.zip", "-n", 8, *flags, "--hyperparams", "n_steps:8", "batch_size:8").json
    assert PPO.load(result["checkpoint"]).num_timesteps == 8

    torch.save(policy, tmp_path / "whole.pt")
    SAC("MlpPolicy", "Pendulum-v1", buffer_size=10, policy_kwargs={"net_arch": [4]}).actor.save(tmp_path / "actor.pt")
    assert "whole pickled" in zoo_cli("inspect", tmp_path / "whole.pt").stderr
    assert "a single network" in zoo_cli("inspect", tmp_path / "actor.pt").stderr


class Inherits(ActorCriticPolicy):
    pass


class SetsLayers(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs, net_arch=[64, 64])


class Trunk(MlpExtractor):
    def __init__(self):
        super().__init__(64, [], torch.nn.Tanh)
        layers = [torch.nn.Linear(4, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64), torch.nn.Tanh()]
        self.shared_net = torch.nn.Sequential(*layers)

    def forward_actor(self, features):
        return self.shared_net(features)


class OwnLayers(ActorCriticPolicy):
    def _build_mlp_extractor(self):
        self.mlp_extractor = Trunk()


@pytest.mark.parametrize("policy", [Inherits, SetsLayers, OwnLayers])
def test_a_trusted_policy_subclass_from_an_old_release(policy, tmp_path):
    kwargs = {"net_arch": [64, 64]} if policy is Inherits else {}
    path = changed(tmp_path / "m.zip", old(SHARED), policy_class=pickled(policy), policy_kwargs=kwargs)
    trust = [f"{__name__}.{policy.__name__}"]
    model = zoo.load(zoo.migrate(path, tmp_path / "new.zip", trust=trust)["out"], trust=trust).model
    assert type(model.policy) is policy
    assert model.policy.optimizer.state
    assert_same_actions(model, EXPECTED[SHARED])


class Curious(PPO):
    """Keeps a network, a scheduler and a variable of its own, and hangs a head on the policy."""

    def _setup_model(self):
        super()._setup_model()
        self.target_entropy, self.scale = 0.5, torch.ones(1)
        self.predictor, self.policy.auxiliary = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.policy.optimizer, [5])

    def _get_torch_save_params(self):
        return ["policy", "policy.optimizer", "predictor", "scheduler"], ["scale"]


def test_an_agent_of_a_subclass_opens_as_its_base_and_says_what_is_lost(tmp_path):
    model = Curious("MlpPolicy", "CartPole-v1", **TINY).learn(8)
    model.save(tmp_path / "m.zip")
    done = zoo.migrate(tmp_path / "m.zip", tmp_path / "new.zip")
    assert_acts_alike(model, PPO.load(done["out"]))
    for lost in ("predictor.pth", "scheduler.pth", "scale", "the policy's auxiliary"):
        assert any(text.startswith(f"dropped {lost}") for text in done["changes"])


def test_placeholders_give_way_to_config_yml(tmp_path):
    path = changed(tmp_path / "a/m.zip", learning_rate=0.0, clip_range=0.0, without=["lr_schedule"])
    assert [each["field"] for each in zoo.inspect(path)["findings"]][:2] == ["learning_rate", "clip_range"]
    write_files(path.parent, {"config.yml": "n_timesteps: 100\nlearning_rate: lin_7e-4\n"})
    model = zoo.load(path).model
    assert model.lr_schedule(0.5) == 3.5e-4
    assert model.clip_range(1) == 0.2

    path = changed(tmp_path / "b/m.zip", old("1.0-closures-dqn"), buffer_size=1)
    write_files(path.parent, {"config.yml": "n_timesteps: 100\nbuffer_size: !!float 1e3\n"})
    assert resolve(path).read().hyperparameters["buffer_size"] == 1000


@pytest.mark.parametrize(
    ("case", "key"), [("1.0-closures-dqn", "buffer_size"), ("1.0-closures-dqn", "batch_size"), (SHARED, "n_steps")]
)
def test_training_refuses_sizes_that_no_memory_holds(case, key, tmp_path):
    checkpoint = read_checkpoint(changed(tmp_path / "m.zip", old(case), **{key: 10**12}))
    with pytest.raises(zoo.ZooError, match=f"--hyperparams {key}:"):
        load_model(checkpoint, env=make_vec_env("CartPole-v1"), for_training=True)


@pytest.mark.parametrize("key", ["n_envs", "frame_stack"])
def test_a_recorded_recipe_has_limits(key, tmp_path):
    manifest = json.dumps({"format": 1, "algorithm": "ppo", "recipe": {key: 10**8}})
    with pytest.raises(zoo.ZooError, match=key):
        zoo.inspect(changed(tmp_path / "m.zip", members=members_of(old(SHARED)) | {"zoo.json": manifest}))

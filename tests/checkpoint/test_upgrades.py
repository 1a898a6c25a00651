"""One test for each upgrade step, on a real old checkpoint or on today's put back into the old form."""

import io

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import ARS, RecurrentPPO
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.envs import FakeImageEnv

import zoo
from tests.support.checkpoints import PPO, changed, members_of, old, pickled
from zoo.checkpoint.read import STEPS, read_checkpoint
from zoo.recipes.values import Linear, Name


def saved(state):
    torch.save(state, file := io.BytesIO())
    return file.getvalue()


def state_in(path, member):
    return torch.load(io.BytesIO(members_of(path)[member]), weights_only=True)


def assert_same_weights(path, model):
    loaded = zoo.load(path).model.policy.state_dict()
    torch.testing.assert_close(loaded, model.policy.state_dict(), rtol=0, atol=0)


def tiny_cnn(algorithm, path, **policy_kwargs):
    env = FakeImageEnv(screen_height=36, screen_width=36, n_channels=1, discrete=False)
    policy_kwargs["features_extractor_kwargs"] = {"features_dim": 4}
    model = algorithm("CnnPolicy", env, buffer_size=4, policy_kwargs=policy_kwargs)
    model.save(path)
    return model


def test_every_step_has_its_test():
    assert [step.__name__ for step in STEPS if f"test_{step.__name__}" not in globals()] == []


def test_gymnasium_spaces():
    model = zoo.load(old("1.6.2-maskableppo-multidiscrete")).model
    assert model.action_space == spaces.MultiDiscrete([2, 3])
    assert isinstance(model.observation_space, spaces.Box)


def test_schedules_as_data():
    data = read_checkpoint(old("0.8.0-closures")).data
    assert [data[key] for key in ("learning_rate", "clip_range", "clip_range_vf")] == [Linear(0.001), 0.25, Linear(0.5)]


def test_train_freq_pair(tmp_path):
    source = old("0.8.0-sac-buffer-wrapped")
    assert read_checkpoint(source).data["train_freq"] == (1, "step")
    episodic = changed(tmp_path / "m.zip", source, train_freq=-1, n_episodes_rollout=2)
    frequency = zoo.load(episodic).model.train_freq
    assert frequency.frequency == 2
    assert frequency.unit.value == "episode"


def test_memory_optimized_buffer(tmp_path):
    path = changed(tmp_path / "m.zip", old("1.0-closures-dqn"), optimize_memory_usage=True)
    buffer = zoo.load(path).model.replay_buffer
    assert buffer.optimize_memory_usage
    assert not buffer.handle_timeout_termination


def test_target_update_interval(tmp_path):
    path = changed(tmp_path / "m.zip", old("1.6.0-dqn-buffer-frugal-wrapped"), n_envs=4, target_update_interval=250)
    assert zoo.load(path).model.target_update_interval == 1000


def test_policy_arguments(tmp_path):
    stored = {"net_arch": [{"pi": [], "vf": []}], "sde_net_arch": None, "device": torch.device("cuda")}
    path = changed(tmp_path / "m.zip", policy_kwargs=pickled(stored))
    assert zoo.load(path).model.policy_kwargs == {"net_arch": {"pi": [], "vf": []}}


def test_moved_classes(tmp_path):
    path = changed(tmp_path / "m.zip", policy_class=pickled(b"cstable_baselines3.ppo.policies\nPPOPolicy\n."))
    assert read_checkpoint(path).data["policy_class"] == Name("stable_baselines3.common.policies.ActorCriticPolicy")


def test_variables_member():
    model = zoo.load(old("0.8.0-sac-buffer-wrapped")).model
    member = members_of(old("0.8.0-sac-buffer-wrapped"))["tensors.pth"]
    stored = torch.load(io.BytesIO(member), weights_only=False)  # torch 2.16 reads its oldest format only so
    assert model.log_ent_coef.item() == stored["log_ent_coef"].item() != 0


def test_compiled_prefixes():
    assert any("_orig_mod." in name for name in state_in(old("2.4.1-ppo-compiled"), "policy.pth"))
    assert "action_net.weight" in read_checkpoint(old("2.4.1-ppo-compiled")).weights


def test_ars_layer_names(tmp_path):
    model = ARS("LinearPolicy", "Pendulum-v1", zero_policy=False)
    model.save(tmp_path / "new.zip")
    weights = {"action_net.weight": model.policy.state_dict()["action_net.0.weight"]}
    assert_same_weights(changed(tmp_path / "m.zip", tmp_path / "new.zip", {"policy.pth": saved(weights)}), model)


def test_sde_network():
    actor = zoo.load(old("1.0-sac-sde-net-arch")).model.actor
    stored = state_in(old("1.0-sac-sde-net-arch"), "policy.pth")["actor.log_std"]
    assert stored.shape == (6, 1)
    assert actor.log_std.shape == (8, 1)
    assert actor.log_std.mean().item() == pytest.approx(stored.mean().item())


def test_shared_layers():
    policy = zoo.load(old("1.6.0-ppo-shared-64")).model.policy
    stored = state_in(old("1.6.0-ppo-shared-64"), "policy.optimizer.pth")["state"]
    assert policy.net_arch == {"pi": [64, 64], "vf": [64, 64]}
    for branch in (policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net):
        assert torch.equal(policy.optimizer.state[branch[2].weight]["exp_avg"], stored[2]["exp_avg"])
    assert torch.equal(policy.optimizer.state[policy.action_net.weight]["exp_avg"], stored[4]["exp_avg"])


def test_extractor_aliases():
    weights = read_checkpoint(old("1.3.0-ppo-cnn-sgd")).weights
    assert weights["vf_features_extractor.cnn.0.weight"] == weights["features_extractor.cnn.0.weight"]


def test_policy_extractor(tmp_path):
    model = tiny_cnn(SAC, tmp_path / "new.zip", net_arch=[4])
    twice = model.actor.features_extractor.state_dict(prefix="features_extractor.") | model.policy.state_dict()
    assert_same_weights(changed(tmp_path / "m.zip", tmp_path / "new.zip", {"policy.pth": saved(twice)}), model)


def test_critic_lstm(tmp_path):
    arguments = {"lstm_hidden_size": 4, "net_arch": []}
    model = RecurrentPPO(
        "MlpLstmPolicy", "CartPole-v1", policy_kwargs={**arguments, "shared_lstm": True, "enable_critic_lstm": False}
    )
    model.save(tmp_path / "new.zip")
    assert_same_weights(changed(tmp_path / "m.zip", tmp_path / "new.zip", policy_kwargs=arguments), model)


@pytest.mark.parametrize("algorithm", [SAC, TD3])
def test_extractor_sharing(algorithm, tmp_path):
    tiny_cnn(algorithm, tmp_path / "new.zip", net_arch=[4], share_features_extractor=True)
    arguments = {"net_arch": [4], "features_extractor_kwargs": {"features_dim": 4}}
    model = zoo.load(changed(tmp_path / "m.zip", tmp_path / "new.zip", policy_kwargs=arguments)).model
    assert model.actor.features_extractor is model.critic.features_extractor


def test_default_layers(tmp_path):
    model = tiny_cnn(SAC, tmp_path / "new.zip", net_arch=[])
    arguments = {"features_extractor_kwargs": {"features_dim": 4}}
    assert_same_weights(changed(tmp_path / "m.zip", tmp_path / "new.zip", policy_kwargs=arguments), model)


def test_target_in_optimizer():
    stored = state_in(old("1.0-closures-dqn"), "policy.optimizer.pth")
    policy = zoo.load(old("1.0-closures-dqn")).model.policy
    assert len(stored["param_groups"][0]["params"]) == 2 * len(policy.optimizer.param_groups[0]["params"])
    assert torch.equal(policy.optimizer.state[policy.q_net.q_net[0].weight]["exp_avg"], stored["state"][0]["exp_avg"])


def test_her_class():
    model = zoo.load(old("1.0-her-wrapped")).model
    first = model.actor.latent_pi[0].weight
    assert model.replay_buffer_class.__name__ == "HerReplayBuffer"
    assert {key: part.shape for key, part in model.observation_space.items()} == {
        "achieved_goal": (3,),
        "desired_goal": (3,),
        "observation": (10,),
    }
    assert not first[:, :3].any()
    assert first[:, 3:].all()
    assert model.actor.optimizer.state[first]["exp_avg_sq"][:, :3].any()


@pytest.mark.parametrize("case", ["1.0-her-wrapped", "1.3.0-her-wrapped"])
def test_her_settings(case):
    assert zoo.inspect(old(case))["her"] == {"goal_selection_strategy": "future", "n_sampled_goal": 3}


def test_episode_buffers(tmp_path):
    episodes = [{"r": np.float32(2), "l": np.array([7]), "frame": np.zeros((4, 4))}]
    path = changed(tmp_path / "m.zip", PPO, ep_info_buffer=pickled(episodes), ep_success_buffer=pickled([np.True_]))
    model = zoo.load(path).model
    assert list(model.ep_info_buffer) == [{"r": 2.0, "l": 7}]
    assert list(model.ep_success_buffer) == [True]
    assert "_last_episode_starts" in read_checkpoint(old("0.8.0-closures")).data

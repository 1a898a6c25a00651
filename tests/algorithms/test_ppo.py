import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.env_util import make_vec_env

from zoo.agents.classes import algorithm_class
from zoo.algorithms.ppo import PPO, adapt_rate, smoothly_clamped
from zoo.errors import ZooError
from zoo.recipes.algorithms import ALGORITHMS

pytestmark = pytest.mark.filterwarnings("error")


def as_dict(env):
    return TransformObservation(env, lambda seen: {"state": seen}, gym.spaces.Dict(state=env.observation_space))


def make(cls=PPO, env="Pendulum-v1", wrapper=None, net_arch=(16, 16), **options):
    envs = make_vec_env(env, 2, wrapper_class=wrapper, env_kwargs={"max_episode_steps": 20})
    arch = net_arch if isinstance(net_arch, dict) else list(net_arch)
    settings = {"n_steps": 32, "batch_size": 32, "n_epochs": 3, "seed": 0, "policy_kwargs": {"net_arch": arch}}
    return cls("MultiInputPolicy" if wrapper else "MlpPolicy", envs, device="cpu", **settings | options)


def test_plain_ppo_is_the_stock_class():
    assert algorithm_class(ALGORITHMS["ppo"], {"gamma": 0.9}) is sb3.PPO
    assert algorithm_class(ALGORITHMS["ppo"], {"smooth_clamp": True}) is PPO


@pytest.mark.parametrize(
    "settings",
    [
        {"clip_range_vf": 0.1, "ent_coef": 0.1, "clip_range": 0.01},
        {"env": "CartPole-v1", "wrapper": as_dict, "target_kl": 1e-5},
        {"use_sde": True, "normalize_advantage": False},
    ],
)
def test_with_its_options_off_it_trains_and_logs_as_sb3_does(settings):
    stock, ours = (make(cls, **settings).learn(128) for cls in (sb3.PPO, PPO))
    torch.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict(), rtol=0, atol=0)
    assert dict(ours.logger.name_to_value) == pytest.approx(dict(stock.logger.name_to_value), abs=1e-5)


def test_the_smooth_clamp_is_rl_games_sigmoid():
    ratio, low, high = torch.linspace(0, 3, 61), 0.8, 1.2
    expected = low + (high - low) * torch.sigmoid(4 * ((ratio - low) / (high - low) - 0.5))
    torch.testing.assert_close(smoothly_clamped(ratio, 0.2), expected)
    hard, smooth = (make(smooth_clamp=smooth, learning_rate=0.01).learn(64) for smooth in (False, True))
    assert not torch.equal(hard.policy.log_std, smooth.policy.log_std)


@pytest.mark.parametrize(
    ("rate", "kl", "expected"),
    [(3e-4, 0.02, 2e-4), (3e-4, 0.01, 3e-4), (2e-4, 0.003, 3e-4), (9e-3, 0, 1e-2), (1e-6, 1, 1e-6)],
)
def test_the_rate_follows_the_divergence(rate, kl, expected):
    assert adapt_rate(rate, kl, target=0.008) == pytest.approx(expected)


def test_a_larger_divergence_target_gives_a_larger_rate():
    timid, bold = (make(adaptive_kl=target, learning_rate=1e-3).learn(192) for target in (1e-7, 0.1))
    assert timid.adapted_rate < 1e-3 < bold.adapted_rate
    assert bold.policy.optimizer.param_groups[0]["lr"] == bold.adapted_rate


def test_reward_scale_leaves_the_bootstrap_and_the_logged_returns_alone():
    plain, scaled = (make(reward_scale=scale, learning_rate=0).learn(64) for scale in (1, 0.1))
    rewards = [model.rollout_buffer.rewards for model in (plain, scaled)]
    np.testing.assert_allclose(rewards[1][:19], 0.1 * rewards[0][:19], rtol=1e-6)
    at_limit = make(gamma=0, learning_rate=0).learn(64).rollout_buffer.rewards[19]
    np.testing.assert_allclose(rewards[1][19] - 0.1 * at_limit, rewards[0][19] - at_limit, atol=1e-5)
    assert [episode["r"] for episode in scaled.ep_info_buffer] == [episode["r"] for episode in plain.ep_info_buffer]


def test_new_value_statistics_leave_the_values_as_they_were():
    model, seen = make(normalize_value=True, learning_rate=0), torch.randn(5, 3)
    before = model.policy.predict_values(seen)
    model.learn(64)
    torch.testing.assert_close(model.policy.predict_values(seen), before)
    returns = model.rollout_buffer.returns
    assert (model.value_mean, model.value_var) == pytest.approx((returns.mean(), returns.var()), rel=1e-4)


def test_a_normalised_critic_keeps_up_with_large_returns():
    def error(**options):
        buffer = make(reward_scale=1000, gamma=0.5, learning_rate=0.01, **options).learn(320).rollout_buffer
        return np.abs(buffer.returns - buffer.values).mean()

    assert error(normalize_value=True) < 0.6 * error()


def test_variance_scaling():
    hidden = make(variance_scaling=2.0, net_arch=(200, 100)).policy.mlp_extractor
    assert hidden.value_net[2].weight.var().item() == pytest.approx(2 / 200, rel=0.05)
    assert hidden.policy_net[0].weight.var().item() == pytest.approx(2 / 3, rel=0.2)


def test_the_critics_loss_trains_a_shared_trunk():
    model = make(shared_trunk=True)
    model.policy.predict_values(torch.ones(1, 3)).backward()
    assert model.policy.mlp_extractor.policy_net[0].weight.grad.any()


def test_trunks_that_trained_apart_are_not_merged(tmp_path, capsys):
    apart = make(sb3.PPO)
    apart.save(tmp_path / "apart.zip")
    loaded = PPO.load(tmp_path / "apart.zip", shared_trunk=True, device="cpu")
    torch.testing.assert_close(loaded.policy.state_dict(), apart.policy.state_dict())
    assert "shared_trunk is off" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [{"shared_trunk": True, "net_arch": {"pi": [8], "vf": [16]}}, {"adaptive_kl": True}, {"reward_scale": 0}],
)
def test_impossible_options_are_named(options):
    with pytest.raises(ZooError, match=next(iter(options))):
        make(**options)

"""The diagnostics under SB3's engine. tests/fast/test_parity.py shows that the fast engine logs the same values."""

import numpy as np
import pytest
import torch
from sb3_contrib import ARS, QRDQN, TRPO, CrossQ, RecurrentPPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env

from tests.fast.toys import state_of
from zoo.algorithms.vpg import VPG
from zoo.fast.engine import use_engine

SMALL = {"buffer_size": 100, "learning_starts": 10, "batch_size": 8}
GRADIENT = {"train/grad_norm", "train/grad_max", "train/td_error"}
ALL = GRADIENT | {"train/entropy"}


@pytest.mark.parametrize(
    ("kind", "env", "arguments", "expected"),
    [
        (A2C, "CartPole-v1", {}, ALL),
        (VPG, "CartPole-v1", {"n_steps": 16}, ALL),
        (TRPO, "CartPole-v1", {"n_steps": 16, "batch_size": 8}, ALL),
        (RecurrentPPO, "CartPole-v1", {"n_steps": 8, "batch_size": 8, "n_epochs": 1}, ALL),
        (SAC, "Pendulum-v1", SMALL | {"use_sde": True}, ALL),
        (CrossQ, "Pendulum-v1", SMALL | {"policy_kwargs": {"net_arch": [8]}}, ALL),
        (TD3, "Pendulum-v1", SMALL, GRADIENT),
        (QRDQN, "CartPole-v1", SMALL, GRADIENT),
        (ARS, "CartPole-v1", {"n_delta": 2}, set()),
    ],
)
def test_each_algorithm_logs_what_applies_and_learns_as_before(kind, env, arguments, expected):
    policy = "MlpLstmPolicy" if kind is RecurrentPPO else "MlpPolicy"
    plain = kind(policy, make_vec_env(env, 1 if kind is ARS else 2), seed=0, **arguments).learn(16)
    model = kind(policy, make_vec_env(env, 1 if kind is ARS else 2), seed=0, **arguments)
    with use_engine(model, "sb3"):
        model.learn(16)
    logged = model.logger.name_to_value
    assert ALL & set(logged) == expected
    assert all(np.isfinite(logged[key]) and logged[key] for key in expected)
    np.testing.assert_equal(state_of(model), state_of(plain))


def test_the_gradient_is_measured_before_clipping():
    def train(max_grad_norm):
        model = DQN("MlpPolicy", "CartPole-v1", seed=0, max_grad_norm=max_grad_norm, **SMALL)
        with use_engine(model, "sb3"):
            model.learn(12)
        return model.logger.name_to_value, torch.cat([tensor.grad.ravel() for tensor in model.q_net.parameters()])

    (logged, clipped), (_, whole) = train(1e-3), train(1e9)
    assert clipped.norm() < 0.01 * whole.norm()
    assert logged["train/grad_norm"] == pytest.approx(whole.norm().item())
    assert logged["train/grad_max"] == pytest.approx(whole.abs().max().item())


def test_the_td_error_of_a_rollout_is_the_one_step_error():
    def train(gae_lambda):
        model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1, gae_lambda=gae_lambda, seed=0)
        with use_engine(model, "sb3"):
            return model.learn(64)

    one_step_errors = train(gae_lambda=0).rollout_buffer.advantages
    assert train(0.9).logger.name_to_value["train/td_error"] == pytest.approx(np.abs(one_step_errors).mean(), rel=1e-5)

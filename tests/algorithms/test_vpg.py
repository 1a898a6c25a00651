from copy import deepcopy

import numpy as np
import pytest
import torch
from stable_baselines3.common.utils import LinearSchedule

from zoo.algorithms.vpg import VPG


def make(env="Pendulum-v1", **options):
    return VPG("MlpPolicy", env, n_steps=32, seed=0, device="cpu", policy_kwargs={"net_arch": [16]}, **options)


def test_an_epoch_is_one_policy_step_and_several_value_steps_with_an_adam_each():
    model = make(learning_rate=0.01, vf_learning_rate=LinearSchedule(0.03, 0.03, 1), vf_steps=4, max_grad_norm=np.inf)
    policy = deepcopy(model.policy)
    critic = [weight for name, weight in policy.named_parameters() if "value_net" in name]
    actor = [weight for name, weight in policy.named_parameters() if "value_net" not in name]
    actor_adam, critic_adam = torch.optim.Adam(actor, 0.01, eps=1e-5), torch.optim.Adam(critic, 0.03, eps=1e-5)

    def descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for _ in range(2):
        epoch = next(model.learn(32, reset_num_timesteps=False).rollout_buffer.get())
        advantages = (epoch.advantages - epoch.advantages.mean()) / epoch.advantages.std()
        descend(actor_adam, -(advantages * policy.get_distribution(epoch.observations).log_prob(epoch.actions)).mean())
        for _ in range(4):
            descend(critic_adam, (policy.predict_values(epoch.observations).flatten() - epoch.returns).square().mean())
    torch.testing.assert_close(model.policy.state_dict(), policy.state_dict(), rtol=0, atol=1e-4)


def test_a_trajectory_that_the_epoch_cuts_is_bootstrapped():
    model = make(gamma=0.9)
    model.policy.value_net.weight.data.zero_()
    model.policy.value_net.bias.data.fill_(100)
    buffer = model.learn(32).rollout_buffer
    assert buffer.returns.flat[-1] == pytest.approx(buffer.rewards.flat[-1] + 90)

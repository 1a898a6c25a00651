import math

import pytest
import torch
from sb3_contrib import TQC

from zoo.algorithms.dsac import DSAC, lower_distribution


def make(cls=DSAC, n_critics=2, **options):
    policy = {"net_arch": [16], "n_quantiles": 5, "n_critics": n_critics}
    settings = {"buffer_size": 500, "learning_starts": 20, "batch_size": 16, "seed": 0, "policy_kwargs": policy}
    return cls("MlpPolicy", "Pendulum-v1", device="cpu", **settings | options)


def test_each_sample_takes_the_whole_distribution_with_the_lower_mean():
    quantiles = torch.tensor([[[0.0, 10.0], [2.0, 3.0]], [[-9.0, 5.0], [0.0, 1.0]]])
    assert lower_distribution(quantiles).tolist() == [[2, 3], [-9, 5]]


@pytest.mark.parametrize("settings", [{"n_steps": 3}, {"ent_coef": 0.2, "use_sde": True}])
def test_with_one_critic_it_is_tqc_without_truncation(settings):
    stock = make(TQC, n_critics=1, top_quantiles_to_drop_per_net=0, **settings).learn(30)
    ours = make(n_critics=1, **settings).learn(30)
    torch.testing.assert_close(ours.policy.state_dict(), stock.policy.state_dict())
    assert dict(ours.logger.name_to_value) == pytest.approx(dict(stock.logger.name_to_value), rel=1e-4)


@pytest.mark.parametrize("optimist", ["qf0", "qf1"])
def test_an_optimistic_critic_moves_neither_the_targets_nor_the_actor(optimist):
    def actor(bias):
        model = make()
        for critic in (model.critic, model.critic_target):
            getattr(critic, optimist)[-1].bias.data += bias
            getattr(critic, optimist)[-1].weight.data *= bias / 100
        return model.learn(30).actor.state_dict()

    torch.testing.assert_close(actor(100), actor(1000), rtol=0, atol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"ent_coef": 1e38},
        {"ent_coef": "auto_1e38", "target_entropy": 100.0},
        {"ent_coef": "auto_1e300", "target_entropy": 100.0, "use_sde": True},
    ],
)
def test_a_far_too_large_entropy_coefficient_stays_finite(settings, capsys):
    model = make(learning_rate=0.3, **settings).learn(80)
    assert "held to max_ent_coef" in capsys.readouterr().err
    assert model.logger.name_to_value["train/ent_coef"] == pytest.approx(10)
    assert all(math.isfinite(value) for value in model.logger.name_to_value.values())
    seen = model.replay_buffer.sample(32).observations
    assert model.actor.get_action_dist_params(seen)[1].max() <= 2
    assert model.actor.action_log_prob(seen)[1].isfinite().all()

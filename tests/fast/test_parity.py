"""From the same seed the two engines draw the same noise and minibatches, so whole short runs can be compared."""

import pytest

from tests.fast.toys import assert_close, learn, random_model

pytestmark = pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")

ALGORITHMS = ["ppo", "ppo+", "sac", "sac/her", "tqc", "tqc/her", "dsac", "td3", "td3/her", "ddpg", "dqn", "dqn/her"]
TOLERANCE = 3e-4


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_run_matches_sb3(algo, seed):
    stock = learn(random_model(algo, seed), "sb3")
    fast = learn(random_model(algo, seed), "fast", threads=2)

    assert stock.model._n_updates >= 3
    assert fast.witness.events == stock.witness.events
    assert_close(fast.witness.steps, stock.witness.steps, TOLERANCE, "shown to callbacks")
    assert_close(fast.witness.logs, stock.witness.logs, TOLERANCE, "logged")
    assert_close(fast.state, stock.state, TOLERANCE, "state")

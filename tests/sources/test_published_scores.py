"""The shipped agents score what their records say."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import zoo
from zoo.recipes.known_envs import provider_of
from zoo.sources.shipped import agent_records

SCRIPT = Path(__file__).parents[2] / "scripts/publish_agents.py"
EXTRA_FALLS = 0.05  # the share of episodes that may fall, beyond those that were published


def assert_scores_as_published(record, returns):
    """Scores are exact on the machine that published them. Another processor rounds otherwise, and episodes drift."""
    falls = sum(reward < record["fall_below"] for reward in returns)
    assert falls <= record["falls"] + EXTRA_FALLS * len(returns), "it falls too often"
    # Two samples of 100 put their medians this far apart about once in 2,000 times.
    assert record["lower_quartile"] - 0.01 <= np.median(returns) <= record["upper_quartile"] + 0.01, "the median moved"
    # A rare fall may be in only one of the samples, so the wider spread counts here. The cap on falls bounds it.
    noise = 3 * max(record["std_reward"], np.std(returns)) / len(returns) ** 0.5
    assert np.mean(returns) == pytest.approx(record["mean_reward"], abs=noise + 0.01), "the mean moved"


@pytest.mark.slow
@pytest.mark.parametrize("record", agent_records(), ids=lambda record: record["source"])
def test_each_published_score_is_true(record):
    if provider := provider_of(record["env"]):
        pytest.importorskip(provider.module)
    score = zoo.evaluate(record["source"], episodes=record["episodes"], seed=record["eval_seed"])
    assert_scores_as_published(record, score["returns"])
    assert score["success_rate"] == pytest.approx(record["success_rate"], abs=0.05)


def test_no_shipped_agent_with_positive_rewards_may_score_zero_in_8_more_episodes():
    records = [record for record in agent_records() if record["median_reward"] > 0]
    assert records
    for record in records:
        zeros = record["falls"] + 8
        with pytest.raises(AssertionError, match="falls too often"):
            assert_scores_as_published(record, [0] * zeros + [record["median_reward"]] * (100 - zeros))


def walker(seed, falls=0, to=0):
    return [to] * falls + np.random.default_rng(seed).normal(7000, 60, 100 - falls).tolist()


@pytest.fixture(scope="module")
def published():
    returns, spread = walker(seed=0), runpy.run_path(str(SCRIPT))["spread"]
    return {"mean_reward": np.mean(returns), "std_reward": np.std(returns), **spread(returns)}


@pytest.mark.parametrize("falls", [0, 1, 3])
def test_other_episodes_and_a_rare_fall_pass(published, falls):
    assert_scores_as_published(published, walker(seed=1, falls=falls))


@pytest.mark.parametrize(
    ("returns", "complaint"),
    [
        (walker(seed=1, falls=8), "falls too often"),
        (walker(seed=1, falls=8, to=3000), "falls too often"),
        (0.98 * np.array(walker(seed=1, falls=2)), "median moved"),
        (1.02 * np.array(walker(seed=1, falls=2)), "median moved"),
        (walker(seed=1, falls=12, to=5000), "mean moved"),
    ],
)
def test_an_agent_that_scores_otherwise_fails(published, returns, complaint):
    with pytest.raises(AssertionError, match=complaint):
        assert_scores_as_published(published, returns)

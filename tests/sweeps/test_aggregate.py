import numpy as np
import pytest

from zoo.sweeps.aggregate import across_envs, estimate


def test_the_iqm_drops_the_outer_quarters():
    assert estimate([1000, 1, 2, 3, 4, 5, 9, -1000])["iqm"] == 3.5
    assert estimate([7]) == {"iqm": 7, "ci_low": None, "ci_high": None}
    assert estimate([])["iqm"] is None


@pytest.mark.parametrize("count", [2, 3, 5, 6, 11])
def test_the_iqm_is_scipys_trimmed_mean(count):
    stats = pytest.importorskip("scipy.stats")
    scores = np.random.default_rng(count).exponential(size=count)
    assert estimate(scores)["iqm"] == pytest.approx(stats.trim_mean(scores, 0.25))


def test_with_many_seeds_the_interval_is_scipys_percentile_bootstrap():
    stats = pytest.importorskip("scipy.stats")
    scores = np.random.default_rng(0).normal(size=100)
    theirs = stats.bootstrap([scores], lambda x, axis: stats.trim_mean(x, 0.25, axis), method="percentile", rng=0)
    ours = estimate(scores)
    assert (ours["ci_low"], ours["ci_high"]) == pytest.approx(tuple(theirs.confidence_interval), abs=0.02)
    assert estimate(scores[::-1]) == ours


@pytest.mark.parametrize(("envs", "seeds"), [(1, 2), (1, 3), (1, 5), (3, 3)])
def test_with_few_seeds_the_interval_still_holds_the_truth_19_times_in_20(envs, seeds, monkeypatch):
    monkeypatch.setattr("zoo.sweeps.aggregate.RESAMPLES", 500)
    estimates = [estimate(*scores) for scores in np.random.default_rng(0).normal(size=(400, envs, seeds))]
    assert 0.92 <= np.mean([each["ci_low"] <= 0 <= each["ci_high"] for each in estimates]) <= 0.98


def test_each_env_is_resampled_by_itself():
    assert estimate([0, 0, 0], [1, 1, 1]) == {"iqm": 0.5, "ci_low": 0.5, "ci_high": 0.5}


def test_envs_are_scaled_alike_and_an_algorithm_needs_them_all():
    scores = {("a", "x"): [500, 500], ("b", "x"): [100, 100], ("a", "y"): [-1, -1], ("b", "y"): [-3, -3]}
    scores |= {("c", "x"): [300, 300], ("c", "y"): []}
    assert [(row["algorithm"], row["iqm"]) for row in across_envs(scores)] == [("a", 1), ("b", 0)]

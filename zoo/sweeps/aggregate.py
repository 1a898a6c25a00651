"""Scores over seeds, as Agarwal et al. (2021) advise: the interquartile mean, with a stratified bootstrap interval."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

CONFIDENCE = 0.95
RESAMPLES = 10_000


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """The mean along the last axis without its lowest and highest quarter, rounded down, as in SciPy's trim_mean."""
    count = scores.shape[-1]
    return np.sort(scores)[..., count // 4 : count - count // 4].mean(axis=-1)


def estimate(*strata: Sequence[float]) -> dict[str, Any]:
    """The IQM of all scores and its percentile interval. Each stratum, an env's seeds, is resampled by itself."""
    if not any(map(len, strata)):
        return {"iqm": None, "ci_low": None, "ci_high": None}
    iqm = float(interquartile_mean(np.concatenate(strata)))
    if min(map(len, strata)) < 2:
        return {"iqm": iqm, "ci_low": None, "ci_high": None}
    generator = np.random.default_rng(0)
    resamples = np.hstack([generator.choice(np.sort(scores), (RESAMPLES, len(scores))) for scores in strata])
    low, high = np.quantile(interquartile_mean(resamples), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return {"iqm": iqm, "ci_low": float(low), "ci_high": float(high)}


def across_envs(scores: Mapping[tuple[str, str], Sequence[float]]) -> list[dict[str, Any]]:
    """An estimate for each algorithm that has scores on every env, from scores by (algorithm, env).

    Envs differ in scale, so on each one the worst run of any algorithm counts as 0 and the best as 1.
    """
    scores = {pair: values for pair, values in scores.items() if len(values)}
    algorithms, envs = dict.fromkeys(pair[0] for pair in scores), sorted({pair[1] for pair in scores})
    if len(envs) < 2:
        return []
    pooled = {env: np.concatenate([values for pair, values in scores.items() if pair[1] == env]) for env in envs}
    return [
        {"algorithm": name, **estimate(*(_scaled(scores[name, env], pooled[env]) for env in envs))}
        for name in algorithms
        if all((name, env) in scores for env in envs)
    ]


def _scaled(scores: Sequence[float], pooled: np.ndarray) -> list[float]:
    span = np.ptp(pooled)
    return [(score - pooled.min()) / span if span else 1.0 for score in scores]

"""From runs to learning curves: seeds are grouped, smoothed and averaged."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.algorithms import ALGORITHMS
from zoo.runs.history import RunHistory
from zoo.runs.logs import Series

POINTS = 250
SMOOTHING = 0.018  # the Gaussian window's standard deviation, as a share of the run


@dataclass(frozen=True)
class Points:
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class Curve:
    """The mean of some seeds, and a band of one standard deviation that stays within their range."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class SeedGroup:
    """The seeds of one algorithm and recipe on one env."""

    env_id: str | None
    label: str
    seeds: int
    training: Curve | None
    evaluations: Curve | None
    episodes: Points | None  # a lone seed's, unsmoothed


def seed_groups(runs: Sequence[RunHistory], metric: str = "reward", x: str = "steps") -> list[SeedGroup]:
    """Group the runs that have something to show. Stop if none has."""
    shown = [bool(_points(run.training, metric, x) or _points(run.evaluations, metric, x)) for run in runs]
    if not any(shown):
        raise ZooError(_nothing_to_draw(runs, metric, x))
    groups: dict[str | None, dict[str, list[RunHistory]]] = defaultdict(lambda: defaultdict(list))
    for run, is_shown in zip(runs, shown, strict=True):
        if is_shown:
            groups[run.env_id][repr((run.algorithm, run.start_steps, sorted(run.settings.items())))].append(run)
        else:
            note(f"{run.folder} is left out: it has no record of {metric} by {x}")
    trials = []
    for by_recipe in groups.values():
        labels = _labels([seeds[0] for seeds in by_recipe.values()])
        trials += [_trial(seeds, label, metric, x) for seeds, label in zip(by_recipe.values(), labels, strict=True)]
    return trials


def smoothed(points: Points) -> Points:
    """A Gaussian moving average along x, whose window widens when the episodes lie far apart."""
    start, span = points.x.min(), np.ptp(points.x)
    if span == 0:
        return Points(points.x[:1], points.y.mean(keepdims=True))
    # Pool the episodes into cells first, so that millions cost no more than a thousand.
    cells, members, counts = np.unique(np.round((points.x - start) / span, 3), return_inverse=True, return_counts=True)
    width = max(SMOOTHING, 0.6 * float(np.median(np.diff(cells))))
    grid = np.linspace(0, 1, POINTS)
    distance = ((grid[:, None] - cells) / width) ** 2
    weights = np.exp((distance.min(axis=1, keepdims=True) - distance) / 2)
    return Points(start + span * grid, weights @ np.bincount(members, points.y) / (weights @ counts))


def averaged(seeds: Sequence[Points]) -> Curve:
    """Average seeds on a common grid. One that stopped early counts only as far as it went."""
    grid = np.unique(np.concatenate([seed.x for seed in seeds]))
    if len(grid) > POINTS:
        grid = np.linspace(grid[0], grid[-1], POINTS)
    slack = 0.05 * np.ptp(grid)  # seeds never end their first and last episodes at quite the same step
    values = np.ma.masked_array(
        [np.interp(grid, seed.x, seed.y) for seed in seeds],
        [(grid < seed.x[0] - slack) | (grid > seed.x[-1] + slack) for seed in seeds],
    )
    mean, spread = values.mean(axis=0), values.std(axis=0)
    low, high = np.ma.maximum(mean - spread, values.min(axis=0)), np.ma.minimum(mean + spread, values.max(axis=0))
    return Curve(grid, mean.filled(np.nan), low.filled(np.nan), high.filled(np.nan))


def _points(scores: Series | None, metric: str, x: str) -> Points | None:
    if scores is None:
        return None
    across, up = getattr(scores, x), getattr(scores, metric)
    known = np.flatnonzero(np.isfinite(across) & np.isfinite(up))
    known = known[np.argsort(across[known], kind="stable")]
    return Points(across[known], up[known]) if len(known) else None


def _trial(runs: list[RunHistory], label: str, metric: str, x: str) -> SeedGroup:
    training = [points for run in runs if (points := _points(run.training, metric, x))]
    evaluations = [points for run in runs if (points := _points(run.evaluations, metric, x))]
    if 0 < len(training) < len(runs):
        note(f"{len(runs) - len(training)} of the runs of {label} logged no training episodes, and are not in its band")
    return SeedGroup(
        env_id=runs[0].env_id,
        label=label,
        seeds=len(training or evaluations),
        training=averaged([smoothed(points) for points in training]) if training else None,
        evaluations=averaged(evaluations) if evaluations else None,
        episodes=training[0] if len(training) == 1 else None,
    )


def _labels(runs: list[RunHistory]) -> list[str]:
    """Name each trial of an env by its algorithm, and by what sets it apart from that algorithm's other trials."""
    labels = []
    for run in runs:
        rivals = [other for other in runs if other.algorithm == run.algorithm]
        keys = sorted({key for other in rivals for key in other.settings})
        apart = [key for key in keys if len({repr(other.settings.get(key)) for other in rivals}) > 1]
        details = [f"{key} {run.settings.get(key, 'default')}" for key in apart]
        if len(", ".join(details)) > 50:
            details = [run.folder.resolve().name]
        if run.start_steps:
            details.append(f"resumed at {run.start_steps:,}")
        algorithm = ALGORITHMS.get(run.algorithm.lower())
        name = algorithm.class_name if algorithm else "HER" if run.algorithm == "her" else run.algorithm
        labels.append(", ".join([name, *details]))
    return [
        f"{label} #{labels[:place].count(label) + 1}" if labels.count(label) > 1 else label
        for place, label in enumerate(labels)
    ]


def _nothing_to_draw(runs: Sequence[RunHistory], metric: str, x: str) -> str:
    subject = f"{runs[0].folder} has" if len(runs) == 1 else "These runs have"
    logs = [scores for run in runs for scores in (run.training, run.evaluations)]
    if not any(_points(scores, "reward", "steps") for scores in logs):
        return f"{subject} no finished episode or evaluation to draw. Train for longer, or give another run."
    if not any(_points(scores, metric, "steps") for scores in logs):
        return f"{subject} no record of success, which comes from the env's info['is_success']. Use --metric reward."
    return f"{subject} only evaluations, which carry no {x}. Use --x steps."

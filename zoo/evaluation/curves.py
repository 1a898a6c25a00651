"""From runs to learning curves: seeds are grouped, smoothed and averaged."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from zoo.errors import ZooError, did_you_mean
from zoo.notes import note
from zoo.recipes.algorithms import ALGORITHMS
from zoo.recipes.parse import parse_literal, parse_value
from zoo.recipes.values import SCHEDULE_KEYS, is_number
from zoo.run_folder.history import RunDescription, RunHistory, changed_code, differing
from zoo.run_folder.logs import Series

POINTS = 250
CELLS = 1000
END_MARGIN = 1.1  # a run's last episode ends a little before its last step
SMOOTHING = 0.018  # the Gaussian window's standard deviation, as a share of the run


@dataclass(frozen=True)
class Points:
    x: np.ndarray
    y: np.ndarray


@dataclass(frozen=True)
class LearningCurve:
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
    training: LearningCurve | None
    evaluations: LearningCurve | None
    dots: Points | None  # a lone seed's values, where its curve is smoothed
    origin: float  # where on the x axis it, or the first of its ancestors that is drawn, begins

    @property
    def end(self) -> float:
        return max(curve.x[-1] for curve in (self.training, self.evaluations) if curve)


def seed_groups(runs: Sequence[RunHistory], metric: str = "reward", x: str = "steps") -> list[SeedGroup]:
    """Group the runs that have something to show. Stop if none has."""
    shown = [bool(_points(run.training, x) or _points(run.evaluations, x)) for run in runs]
    if not any(shown):
        raise ZooError(_nothing_to_draw(runs, metric, x))
    panels: dict[str | None, list[list[RunHistory]]] = defaultdict(list)
    for run, is_shown in zip(runs, shown, strict=True):
        about = run.about
        if is_shown:
            panel = panels[about.env_id]
            seeds = next((seeds for seeds in panel if all(_are_seeds(run, other) for other in seeds)), None)
            panel.append([run]) if seeds is None else seeds.append(run)
        else:
            note(f"{about.folder} is left out: it has no record of {metric} by {x}")
    groups = []
    for panel in panels.values():
        labels = _labels([seeds[0] for seeds in panel])
        groups += _aligned([_group(seeds, label, x) for seeds, label in zip(panel, labels, strict=True)])
    return groups


def _are_seeds(a: RunHistory, b: RunHistory) -> bool:
    """Whether two runs on one env are one experiment: they share their parent, their settings and their env's code."""
    first, second = (
        (_algorithm(run), run.about.name, run.start_steps, run.about.parent, run.about.args.get("freeze") or None)
        for run in (a, b)
    )
    if (
        first != second
        or _schedule_span(a.about) != _schedule_span(b.about)
        or changed_code(a.about.env_code, b.about.env_code)
    ):
        return False
    return repr(sorted(a.about.settings.items())) == repr(sorted(b.about.settings.items()))


def _schedule_span(about: RunDescription) -> Any:
    """A run's length is one of its settings only where a schedule is stretched over it."""
    with suppress(ZooError):
        values = [parse_value(key, about.recipe.get(key)) for key in SCHEDULE_KEYS]
        if about.algorithm not in ("dqn", "qrdqn") and all(value is None or is_number(value) for value in values):
            return None
    return parse_literal(str(about.recipe.get("n_timesteps")))


def smoothed(points: Points) -> Points:
    """A Gaussian moving average along x, whose window widens when the episodes lie far apart."""
    start, span = points.x.min(), np.ptp(points.x)
    if span == 0:
        return Points(points.x[:1], points.y.mean(keepdims=True))
    # Pool the episodes into cells first, so that millions cost no more than a thousand.
    members = ((points.x - start) * (CELLS / span) + 0.5).astype(int)
    counts, sums = np.bincount(members), np.bincount(members, points.y)
    filled = np.flatnonzero(counts)
    width = max(SMOOTHING, 0.6 * float(np.median(np.diff(filled))) / CELLS)
    grid = np.linspace(0, 1, POINTS)
    distance = ((grid[:, None] - filled / CELLS) / width) ** 2
    weights = np.exp((distance.min(axis=1, keepdims=True) - distance) / 2)
    return Points(start + span * grid, weights @ sums[filled] / (weights @ counts[filled]))


def averaged(seeds: Sequence[Points]) -> LearningCurve:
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
    return LearningCurve(grid, mean.filled(np.nan), low.filled(np.nan), high.filled(np.nan))


def _points(series: Series | None, x: str) -> Points | None:
    if series is None:
        return None
    across, up = getattr(series, x), series.values
    if not (known := np.isfinite(across) & np.isfinite(up)).all():
        across, up = across[known], up[known]
    if np.any(across[1:] < across[:-1]):
        order = np.argsort(across, kind="stable")
        across, up = across[order], up[order]
    return Points(across, up) if len(across) else None


def _group(runs: list[RunHistory], label: str, x: str) -> SeedGroup:
    training = [points for run in runs if (points := _points(run.training, x))]
    evaluations = [points for run in runs if (points := _points(run.evaluations, x))]
    if 0 < len(training) < len(runs):
        note(f"{len(runs) - len(training)} of the runs of {label} logged no training episodes, and are not in its band")
    # Rows of progress.csv are drawn as they were logged, unless there are too many to see.
    smooth = any(run.per_episode for run in runs) or any(len(points.x) > POINTS for points in training)
    return SeedGroup(
        env_id=runs[0].about.env_id,
        label=label,
        seeds=len(training or evaluations),
        training=averaged([smoothed(points) if smooth else points for points in training]) if training else None,
        evaluations=averaged(evaluations) if evaluations else None,
        dots=training[0] if smooth and len(training) == 1 else None,
        origin=runs[0].start_steps if x == "steps" else 0,
    )


def _aligned(groups: list[SeedGroup]) -> list[SeedGroup]:
    """A continued run goes on from a run that reaches its start. Runs that then still begin apart all begin at 0."""
    origins: dict[float, float] = {}
    for start in sorted({group.origin for group in groups}):
        parents = (group for group in groups if group.origin < start <= END_MARGIN * group.end)
        origins[start] = next((origins[parent.origin] for parent in parents), start)
    groups = [replace(group, origin=origins[group.origin]) for group in groups]
    return groups if len(set(origins.values())) == 1 else [_from_zero(group) for group in groups]


def _from_zero(group: SeedGroup) -> SeedGroup:
    if not group.origin:
        return group
    marks = {name: getattr(group, name) for name in ("training", "evaluations", "dots")}
    moved: dict[str, Any] = {name: replace(mark, x=mark.x - group.origin) for name, mark in marks.items() if mark}
    return replace(group, **moved, label=f"{group.label}, drawn from 0", origin=0)


def _algorithm(run: RunHistory) -> str:
    name = run.about.algorithm or run.about.folder.resolve().name
    return ALGORITHMS[name.lower()].class_name if name.lower() in ALGORITHMS else "HER" if name == "her" else name


def _labels(runs: list[RunHistory]) -> list[str]:
    """Call each group of an env by its name, or by its algorithm and what sets it apart from that one's others."""
    labels = []
    for run in runs:
        settings = run.about.settings
        alike = [other.about for other in runs if _algorithm(other) == _algorithm(run)]
        apart = differing([about.settings for about in alike if about.settings or not about.name])
        details = [f"{key.rpartition('.')[2]} {settings.get(key, 'default')}" for key in apart]
        if len(", ".join(details)) > 50:
            details = [run.about.folder.resolve().name]
        if _schedule_span(run.about) and len({str(_schedule_span(about)) for about in alike} - {"None"}) > 1:
            details.append(f"n_timesteps {_schedule_span(run.about)}")
        if run.about.parent and not run.start_steps and any(about.parent != run.about.parent for about in alike):
            details.append(f"from {run.about.parent[:7]}")
        if any(changed_code(about.env_code, run.about.env_code) for about in alike):
            details.append(f"env code {hashlib.sha256(repr(run.about.env_code).encode()).hexdigest()[:7]}")
        words = [run.about.name] if run.about.name else [_algorithm(run), *details]
        labels.append(", ".join(words + [f"resumed at {run.start_steps:,}"] * bool(run.start_steps)))
    return [
        f"{label} #{labels[:place].count(label) + 1}" if labels.count(label) > 1 else label
        for place, label in enumerate(labels)
    ]


def _nothing_to_draw(runs: Sequence[RunHistory], metric: str, x: str) -> str:
    subject = f"{runs[0].about.folder} has" if len(runs) == 1 else "These runs have"
    if any(_points(series, "steps") for run in runs for series in (run.training, run.evaluations)):
        return f"{subject} only records that carry no {x}. Use --x steps."
    if metric in ("reward", "length"):
        return f"{subject} no finished episode or evaluation to draw. Train for longer, or give another run."
    if metric == "success":
        return f"{subject} no record of success, which comes from the env's info['is_success']. Use --metric reward."
    columns = ["reward", "success", "length", *sorted({name for run in runs for name in run.columns})]
    if metric in columns:
        return f"{subject} no number in the column {metric}. Choose another --metric."
    near = did_you_mean(metric, [name.rpartition("/")[2] for name in columns] if "/" not in metric else columns)
    return f"{subject} no column {metric}.{near} --metric takes {', '.join(columns[:100])}."

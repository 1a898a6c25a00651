"""Which values to try next, and which trials to stop early.

Both depend only on trials with lower numbers, never on which worker happened to finish first.
"""

import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from zoo.errors import ZooError
from zoo.sweeps.search_space import Choice, Range, SearchSpace

try:
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
    from optuna.trial import FrozenTrial, TrialState, create_trial
except ImportError:
    raise ZooError("zoo tune needs Optuna. In zoo's checkout, run: pip install '.[tune]'") from None

RANDOM_TRIALS = 8  # before TPE has anything to learn from
MIN_EARLIER_TRIALS = 3  # that must have reached a stage before a trial can be pruned there


@dataclass
class Trial:
    number: int
    drawn: dict[str, float]  # for a choice, its index
    scores: list[float] = field(default_factory=list)  # at the end of each stage so far
    state: str = "running"  # then complete, pruned or failed
    error: str | None = None


def draw(space: SearchSpace, ended: Sequence[Trial], pending: Sequence[Trial], seed: int) -> dict[str, float]:
    """Ask Optuna's TPE for the next trial's values. It steers away from those of the `pending` trials."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # experimental options, and ranges that a step doesn't divide
        distributions = {key: _distribution(dimension) for key, dimension in space.items()}
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=RANDOM_TRIALS, multivariate=True, constant_liar=True, seed=seed
        )
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.add_trials([_frozen(trial, distributions) for trial in ended])
        for trial in pending:
            study.add_trial(create_trial(state=TrialState.RUNNING, params=trial.drawn, distributions=distributions))
        return study.ask(distributions).params


def should_prune(trial: Trial, earlier: Sequence[Trial]) -> bool:
    """Whether `trial` is below the median of the earlier trials at the stage that it has just ended."""
    stage = len(trial.scores) - 1
    others = [other.scores[stage] for other in earlier if len(other.scores) > stage]
    return len(others) >= MIN_EARLIER_TRIALS and trial.scores[stage] < statistics.median(others)


def _distribution(dimension: Range | Choice) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(range(len(dimension.choices)))
    if dimension.whole:
        return IntDistribution(int(dimension.low), int(dimension.high), dimension.log, int(dimension.step or 1))
    return FloatDistribution(dimension.low, dimension.high, dimension.log, dimension.step)


def _frozen(trial: Trial, distributions: dict[str, Any]) -> FrozenTrial:
    """A failed trial counts as pruned at once, which TPE ranks last. As failed, it would teach TPE nothing."""
    complete = trial.state == "complete"
    return create_trial(
        state=TrialState.COMPLETE if complete else TrialState.PRUNED,
        value=trial.scores[-1] if complete else None,
        params=trial.drawn,
        distributions=distributions,
        intermediate_values={} if trial.error else dict(enumerate(trial.scores)),
    )

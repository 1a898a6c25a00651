"""How far a resumed run goes, and with which recipe."""

from dataclasses import dataclass, replace

from zoo.agents.build import check_recipe
from zoo.checkpoint.formats.statistics import SETTINGS, Statistics
from zoo.checkpoint.read import Checkpoint
from zoo.envs.setup import missing_statistics
from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.algorithms import Algorithm
from zoo.recipes.parse import RUN_KEYS
from zoo.recipes.values import Recipe
from zoo.training import defaults, schedules
from zoo.training.likeness import recipe_of


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    changes: Recipe  # what differs from the checkpoint's own recipe
    statistics: Statistics | None
    done: int
    stop: int
    horizon: int
    extends: bool  # it goes beyond the checkpoint's planned steps


def make_plan(name: str, checkpoint: Checkpoint, algorithm: Algorithm, overrides: Recipe, more: int | None) -> Plan:
    """Apply the user's `overrides` and `more` steps, and say what the schedules will do."""
    if checkpoint.lacks_statistics and "normalize" not in overrides:
        raise ZooError(f"{missing_statistics(checkpoint)}, or start new ones with --hyperparams normalize:true.")
    before = recipe_of(checkpoint)
    changes = {key: value for key, value in overrides.items() if key not in before or before[key] != value}
    check_recipe(algorithm, {key: value for key, value in before.items() if key in RUN_KEYS} | changes)
    statistics = _statistics(checkpoint, changes)

    done, planned = checkpoint.num_timesteps or 0, checkpoint.total_timesteps or 0
    total = changes.pop("n_timesteps", planned)
    if more not in (None, -1):
        if not isinstance(more, int | float) or more < 1:
            raise ZooError(f"-n must be 1 or more, not {more!r}.")
        stop = done + int(more)
    elif done < total:
        stop = total
    else:
        raise ZooError(
            f"{name} has finished its run ({done:,} of {total:,} steps). To train on, pass -n, such as -n 100000."
        )

    horizon = max(planned, stop)
    if horizon > planned:
        stretched = schedules.extended(before | changes, done=done, planned=planned or horizon, horizon=horizon)
        if "exploration_fraction" in overrides:  # the user's is a share of the longer run already
            stretched.pop("exploration_fraction")
        changes |= stretched
    recipe = {**before, **changes, "n_timesteps": horizon}
    recipe["n_envs"] = defaults.env_count(algorithm, recipe)
    schedules.announce(recipe, done=done, stop=stop, horizon=horizon)
    return Plan(recipe, changes, statistics, done, stop, horizon, extends=horizon > planned)


def _statistics(checkpoint: Checkpoint, changes: Recipe) -> Statistics | None:
    """The saved statistics, with the settings that the user changed."""
    saved, wanted = checkpoint.statistics, changes.get("normalize")
    if saved is None or ("normalize" in changes and not wanted):
        return None
    if not wanted:
        if checkpoint.companions.statistics and not checkpoint.companions.config and not saved.norm_reward:
            note("the statistics have norm_reward off; if training had it on, pass --hyperparams normalize:true")
        return saved
    settings = wanted if isinstance(wanted, dict) else {"norm_reward": True}
    if settings.get("norm_obs", saved.norm_obs) != saved.norm_obs or settings.keys() - SETTINGS.keys():
        raise ZooError("Which observations are normalised can't change on resume. Leave that out of `normalize`.")
    return replace(saved, **settings)

"""What becomes of the schedules when a run is made longer.

A schedule is a function of the share of the run that is done, so a longer run stretches it: a linear rate
that had reached zero comes back up to where the longer run's line is. Two exceptions keep that useful.
A schedule that ends early at a usable value, as DQN's exploration does, still ends at the same step. And
since SB3 sets the rate after each rollout, the line reaches zero one rollout after the last update.
"""

from dataclasses import replace

from zoo.errors import ZooError
from zoo.notes import say
from zoo.recipes.values import Linear, Recipe


def extended(recipe: Recipe, *, done: int, planned: int, horizon: int) -> Recipe:
    """The values that must change for a run of `planned` steps to go on from `done` to `horizon`."""
    changed: Recipe = {}
    rollout = _rollout_steps(recipe)
    last_update = done + -(-(horizon - done) // rollout) * rollout
    for key, value in recipe.items():
        if key == "exploration_fraction":
            changed[key] = value * planned / horizon
        elif isinstance(value, Linear) and value.end <= 0:
            changed[key] = replace(value, end_fraction=(last_update + rollout) / horizon)
        elif isinstance(value, Linear) and value.end_fraction < 1:
            changed[key] = replace(value, end_fraction=value.end_fraction * planned / horizon)
    return changed


def announce(recipe: Recipe, *, done: int, stop: int, horizon: int) -> None:
    """Say what each schedule will do, and refuse to train at a rate of zero."""
    for key, value in recipe.items():
        now = value(1 - done / horizon) if isinstance(value, Linear) else value
        if key == "learning_rate" and isinstance(now, int | float) and now <= 0:
            raise ZooError(
                "The learning rate is 0 at this step. Give another, such as --hyperparams learning_rate:1e-4."
            )
        if isinstance(value, Linear):
            say(f"{key} goes linearly from {now:.3g} at step {done:,} to {value(1 - stop / horizon):.3g} at {stop:,}")
        elif key == "learning_rate" and not recipe.get("adaptive_kl"):
            say(f"learning_rate is constant at {value:g}")


def _rollout_steps(recipe: Recipe) -> int:
    frequency = recipe.get("train_freq", recipe.get("n_steps", 1))
    return (frequency[0] if isinstance(frequency, tuple) else frequency) * recipe.get("n_envs", 1)

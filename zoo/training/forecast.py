"""Telling the user, once and early, that a run will take many hours."""

from typing import Any

from zoo.notes import note
from zoo.recipes.lookup import changed_keys, shipped_recipe
from zoo.sources.shipped import records_for
from zoo.training.run import Run

MEASURED_SECONDS = 10.0  # at least, of whole rollouts with their updates
LONG_HOURS = 3.0
QUICKER = 4  # a shipped recipe is named if it took less time by this factor


class Forecast:
    """Measures from the end of the first update: before it, an off-policy run only fills its buffer, and quickly."""

    def __init__(self, run: Run) -> None:
        self._run, self._first_updates = run, run.model._n_updates
        self._start: tuple[float, int] | None = None

    def is_made(self, seconds: float) -> bool:
        """Look at the run between two rollouts. Once enough is measured, warn if need be, and return True."""
        steps = self._run.model.num_timesteps
        if self._start is None:
            self._start = (seconds, steps) if self._run.model._n_updates > self._first_updates else None
            return False
        elapsed, taken = seconds - self._start[0], steps - self._start[1]
        if elapsed < MEASURED_SECONDS or not taken:
            return False
        hours = (self._run.stop - steps) * elapsed / taken / 3600
        if hours >= LONG_HOURS:
            span = f"{hours:,.0f} hours" + f" ({hours / 24:,.0f} days)" * (hours >= 48)
            note(f"at {taken / elapsed:,.1f} steps a second, this run will take about {span}. {self._advice(hours)}")
        return True

    def _advice(self, hours: float) -> str:
        advice = "Ctrl-C loses nothing, and -n sets a run's length."
        for record in records_for(self._run.spec.id):
            if QUICKER * record["minutes"] <= 60 * hours and not self._follows(record):
                score = record["success_rate"]
                reached = f"a reward of {record['mean_reward']:,.0f}" if score is None else f"{score:.0%} success"
                command = record["command"].partition(" --seed")[0]
                cost = f"{record['minutes']:.1f} minutes on 2 cores"
                return f"{advice} A quicker recipe reached {reached} in {cost}: {command}"
        return advice

    def _follows(self, record: dict[str, Any]) -> bool:
        """Whether the run has that agent's recipe already, on a slower machine."""
        manifest = self._run.manifest
        recipe = shipped_recipe(record["algorithm"], record["env"], record["preset"]) or {}
        return manifest.algorithm == record["algorithm"] and not changed_keys(manifest.recipe, recipe)

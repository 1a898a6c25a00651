"""The callbacks that a recipe names."""

from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from zoo.errors import ZooError
from zoo.training.run import Run


def user_callbacks(run: Run) -> list[BaseCallback]:
    """Make the recipe's callbacks, with the counters that they had if the run is going on."""
    callbacks = []
    for name, arguments in run.manifest.recipe.get("callback") or ():
        kind = run.setup.trust.resolve_names(name)
        if not (isinstance(kind, type) and issubclass(kind, BaseCallback)):
            raise ZooError(f"The callback {name} is not a subclass of SB3's BaseCallback. Correct it in the recipe.")
        callbacks.append(run.setup.trust.construct(name, **arguments))
    for callback, counters in zip(callbacks, run.books.get("callbacks", ()), strict=False):
        known = callback_counters([callback])[0]
        vars(callback).update({key: value for key, value in counters.items() if key in known and _is_counter(value)})
    return callbacks


def callback_counters(callbacks: list[BaseCallback]) -> list[dict[str, Any]]:
    """A resume point keeps a callback's numbers, such as `n_calls`, and nothing else of it."""
    return [{key: value for key, value in vars(callback).items() if _is_counter(value)} for callback in callbacks]


def _is_counter(value: Any) -> bool:
    return isinstance(value, int | float)

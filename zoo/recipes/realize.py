"""From a recipe's names to the classes they stand for, as far as the allow-list and the user's trust go."""

from collections.abc import Collection
from typing import Any

from zoo.errors import ZooError
from zoo.recipes.names import import_name
from zoo.recipes.values import Name


def realize(value: Any, trust: Collection[str]) -> Any:
    """A copy of `value` with each `Name` imported."""
    if isinstance(value, Name):
        return import_name(value.path, trust)
    if isinstance(value, dict):
        return {key: realize(item, trust) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(realize(item, trust) for item in value)
    return value


def construct(name: Name, trust: Collection[str], /, *args: Any, **arguments: Any) -> Any:
    """Make a recipe's wrapper or callback."""
    make, arguments = realize(name, trust), realize(arguments, trust)
    try:
        return make(*args, **arguments)
    except (TypeError, ValueError, AssertionError, ImportError) as error:
        raise ZooError(f"Can't make {name} with {arguments}: {error}. Correct it in the recipe.") from None

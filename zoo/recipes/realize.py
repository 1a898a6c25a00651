"""From a recipe's names to the classes they stand for, as far as the allow-list and the user's trust go."""

from collections.abc import Collection
from typing import Any

from zoo.errors import ZooError
from zoo.recipes.names import current_name, import_name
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


def todays_arguments(name: Name, arguments: dict[str, Any]) -> dict[str, Any]:
    """A Gymnasium wrapper's arguments, where gym took others or YAML has no tuple."""
    arguments = dict(arguments)
    match current_name(name.path).removeprefix("gymnasium.wrappers."), arguments:
        case "ResizeObservation", {"shape": int(side)}:
            arguments["shape"] = (side, side)
        case "ResizeObservation" | "ReshapeObservation", {"shape": list(shape)}:
            arguments["shape"] = tuple(shape)
        case "FrameStackObservation", {"num_stack": _}:
            arguments["stack_size"] = arguments.pop("num_stack")
    return arguments


def construct(name: Name, trust: Collection[str], /, *args: Any, **arguments: Any) -> Any:
    """Make a recipe's wrapper or callback."""
    make, arguments = realize(name, trust), realize(todays_arguments(name, arguments), trust)
    try:
        return make(*args, **arguments)
    except (TypeError, ValueError, AssertionError, ImportError) as error:
        raise ZooError(f"Can't make {name} with {arguments}: {error}. Correct it in the recipe.") from None

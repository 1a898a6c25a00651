"""From typed values back to plain data in RL Zoo's spelling, for YAML, JSON and cards."""

from typing import Any

from zoo.recipes.expressions import short_name, write_expression
from zoo.recipes.parse import CLASS_LISTS
from zoo.recipes.schedules import format_schedule
from zoo.recipes.tabulate import tabulate
from zoo.recipes.values import SCHEDULE_KEYS, Curve, Linear, Name, Recipe


def serialize_recipe(recipe: Recipe, *, brief: bool = False) -> dict[str, Any]:
    """Plain data that `parse_recipe` reads back. `brief` is for people: a table of values is only described."""
    return {key: _serialize(key, value, brief) for key, value in recipe.items()}


def _serialize(key: str, value: Any, brief: bool = False) -> Any:
    if (
        key in SCHEDULE_KEYS
        and isinstance(value, Name)
        and value.path.startswith("__main__.")
        and callable(value.target)
    ):
        value = tabulate(value.target, key)  # no other process could import it
    if brief and isinstance(value, Curve) and value.shape == "table":
        return str(value)
    if key in CLASS_LISTS:
        return [{name.path: _serialize("", arguments)} if arguments else name.path for name, arguments in value]
    if isinstance(value, dict) and needs_expression(value):
        return write_expression(value)
    if isinstance(value, Name) and key != "policy":
        return short_name(value)
    return plain(value)


def needs_expression(value: object) -> bool:
    """Whether JSON would change `value`: it holds a class, a tuple, or a key that is not a string."""
    if isinstance(value, dict):
        return any(not isinstance(key, str) or needs_expression(item) for key, item in value.items())
    return any(map(needs_expression, value)) if isinstance(value, list) else isinstance(value, Name | tuple)


def plain(value: Any) -> Any:
    """`value` with only what YAML and JSON have types for."""
    match value:
        case Linear() | Curve():
            return format_schedule(value)
        case dict():
            return {key: plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
    if hasattr(value, "tolist"):  # numpy
        return value.tolist()
    return value if isinstance(value, str | int | float | None) else str(value)

"""From a recipe as YAML or the command line gives it to typed values."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from zoo.errors import ZooError
from zoo.recipes.expressions import full_name, read_expression
from zoo.recipes.values import Linear, Name, Recipe
from zoo.recipes.yaml_files import Tagged

CLASS_LISTS = ("env_wrapper", "vec_env_wrapper", "callback")
ENV_KEYS = (
    "env_wrapper",
    "vec_env_wrapper",
    "frame_stack",
    "normalize",
    "stack_before_normalize",
    "monitor_kwargs",
    "env_kwargs",
)
"""The keys that decide what the agent sees of its env."""
RUN_KEYS = (
    *ENV_KEYS,
    "n_envs",
    "n_timesteps",
    "vec_env",
    "callback",
    "policy",
    "noise_type",
    "noise_std",
    "head_start",
)
"""The keys that are not keyword arguments of the algorithm's class."""

_WHOLE_NUMBERS = re.compile(
    r"n_\w+|\w+_size|\w+_steps|\w+_interval|\w+_freq|\w+_dim|learning_starts|frame_stack|policy_delay"
    r"|top_quantiles_to_drop_per_net|net_arch|pi|vf|qf"
)
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_SCHEDULE = re.compile(rf"lin_({_NUMBER})(?:_({_NUMBER}))?(?:_({_NUMBER}))?", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "yes": True, "no": False, "none": None, "null": None}


def parse_recipe(mapping: Any, origin: str) -> Recipe:
    """Type every value of `mapping`. Whether the keys suit an algorithm is checked when the model is built."""
    if not isinstance(mapping, Mapping):
        raise ZooError(f"{origin} should hold `key: value` lines, such as `learning_rate: 0.001`.")
    try:
        keys = {key: str(key).strip().lower().replace("-", "_") for key in mapping}
        return {keys[key]: parse_value(keys[key], value) for key, value in mapping.items()}
    except ZooError as error:
        raise ZooError(f"{origin}: {error}") from None


def parse_value(key: str, value: Any) -> Any:
    """Type one value. Values that are typed already, and Python classes, pass too."""
    try:
        if key in CLASS_LISTS:
            return _class_list(value)
        if isinstance(value, str):
            value = _from_text(key, value.strip())
        if key == "env_kwargs":
            return _inert(value)
        if key == "policy" and (isinstance(value, type) or (isinstance(value, str) and "." in value)):
            return _name(value)
        return _typed(key, value)
    except ValueError as error:
        raise ZooError(f"can't read {key}: {str(value)[:200]!r}, because {error}. Correct that value.") from None


def parse_literal(text: str) -> Any:
    """Read a value typed on the command line: a literal where it is one, otherwise the text itself."""
    try:
        value = read_expression(text)
    except ValueError:
        return text
    is_word = isinstance(value, Name) or (isinstance(value, int | float) and re.search(r"\d[-+/]\d", text))
    return text if is_word else _names_as_text(value)


def _names_as_text(value: Any) -> Any:
    """`[a, b]` on the command line means two strings."""
    if isinstance(value, dict):
        return {_names_as_text(key): _names_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_names_as_text, value))
    return value.path if isinstance(value, Name) else value


def names_in(recipe: Recipe) -> list[str]:
    """Every class or function that the recipe names."""
    return list(dict.fromkeys(_names(recipe)))


def _names(value: Any) -> Iterator[str]:
    if isinstance(value, Name):
        yield value.path
    elif isinstance(value, Tagged):
        yield value.name.path
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _names(item)


def _from_text(key: str, text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.lower().startswith("lin_"):
        if not (schedule := _SCHEDULE.fullmatch(text)) or float(schedule[3] or 1) <= 0:
            raise ValueError("a schedule is written lin_START, lin_START_END or lin_START_END_FRACTION")
        return Linear(*(float(number) for number in schedule.groups() if number))
    if re.fullmatch(r"[1-9]\d{0,2}([, ]\d{3})+", text) and _WHOLE_NUMBERS.fullmatch(key):
        return int(re.sub(r"\D", "", text))
    if re.fullmatch(r"-?\d+,\d+", text):
        raise ValueError("a decimal number is written with a point")
    if key.endswith("_kwargs") or key == "normalize" or re.match(r"[-+.\d\[({'\"\u2212]|(dict|int|float)\(", text):
        value = read_expression(text)
        return _from_text(key, value) if isinstance(value, str) and not key.endswith("_kwargs") else value
    return text


def _typed(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _typed(str(name), item) for name, item in value.items()}
    if key == "train_freq" and isinstance(value, list | tuple):
        return tuple(str(item).lower() if isinstance(item, Name | str) else _typed(key, item) for item in value)
    if isinstance(value, list | tuple):
        return type(value)(_typed(key, item) for item in value)
    if isinstance(value, type) or (isinstance(value, str) and key.endswith(("_class", "_fn"))):
        return _name(value)
    if isinstance(value, float) and value.is_integer() and _WHOLE_NUMBERS.fullmatch(key):
        return int(value)
    return _inert(value)


def _inert(value: Any) -> Any:
    if isinstance(value, Tagged):
        raise ValueError(f"its YAML tag asks to run {value.name}, and nothing in a recipe is run")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _inert(item)
    return value


def _name(value: Any) -> Name:
    if isinstance(value, type):
        return Name(f"{value.__module__}.{value.__qualname__}", value)
    if isinstance(_inert(value), str | Name):
        return value if getattr(value, "target", None) else full_name(str(value))
    raise ValueError("it should name a class, such as gymnasium.wrappers.ClipAction")


def _class_list(value: Any) -> list[tuple[Name, dict[str, Any]]]:
    """Read RL Zoo's forms: a name, `{name: {arguments}}`, or a list of those."""
    if isinstance(value, str) and value.strip().startswith(("[", "{")):
        value = read_expression(value)
    if value is None or (isinstance(value, str) and value.lower() in ("", "none", "null")):
        return []
    classes = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, Mapping) and len(item) == 1:
            item = next(iter(item.items()))
        name, arguments = item if isinstance(item, tuple) and len(item) == 2 else (item, None)
        if isinstance(arguments, str):
            arguments = read_expression(arguments)
        if not isinstance(arguments or {}, Mapping):
            raise ValueError(f"the arguments of {name} should be indented `key: value` lines")
        classes.append((_name(name), _typed("", arguments or {})))
    return classes

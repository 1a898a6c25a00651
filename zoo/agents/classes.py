"""From a row of the algorithm table to the class that runs it, and the arguments which that class takes."""

import inspect
import math
from collections.abc import Collection
from numbers import Integral, Real
from pkgutil import resolve_name
from typing import Any

from zoo.errors import ZooError
from zoo.recipes.algorithms import Algorithm

_SET_BY_THE_RUN = ("self", "policy", "env", "seed", "device", "verbose", "tensorboard_log", "_init_setup_model")


def algorithm_class(algorithm: Algorithm, keys: Collection[str] = ()) -> type[Any]:
    """The class for a recipe's keys or a checkpoint's: our subclass only when one of its options is among them."""
    if algorithm.subclass:
        return algorithm.subclass
    extended = any(option in keys for option in algorithm.options)
    return resolve_name(algorithm.extended_path if extended and algorithm.extended_path else algorithm.path)


def accepted_keys(algorithm: Algorithm) -> dict[str, inspect.Parameter]:
    """Every constructor argument that a recipe may set, those passed on through `**kwargs` included."""
    cls = algorithm_class(algorithm, algorithm.options)
    accepted: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__:
        if "__init__" not in vars(base):
            continue
        parameters = inspect.signature(vars(base)["__init__"]).parameters
        named = {key: p for key, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        accepted = named | accepted
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            break
    refused = (*_SET_BY_THE_RUN, *getattr(cls, "unused_keys", ()))
    return {key: parameter for key, parameter in accepted.items() if key not in refused}


def require_positive(model: object, *keys: str, whole: bool = False, optional: bool = False) -> None:
    """Stop unless each of the model's `keys` is a finite number above 0. An optional one may also be off."""
    for key in keys:
        value = getattr(model, key)
        if optional and (value is None or value is False):
            continue
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        if not (is_number and 0 < value < math.inf):
            wanted = f"a {'whole ' if whole else ''}number above 0{', or null to turn it off' if optional else ''}"
            raise ZooError(f"{key} can't be {value}. Set it to {wanted}.")

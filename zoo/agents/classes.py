"""From a row of the algorithm table to the class that runs it, and the arguments which that class takes."""

import inspect
from collections.abc import Collection
from pkgutil import resolve_name
from typing import Any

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

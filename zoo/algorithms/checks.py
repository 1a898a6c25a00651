"""Checking the arguments of an algorithm."""

import math
from numbers import Integral, Real

from zoo.errors import ZooError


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

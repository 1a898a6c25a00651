"""What a kernel's annotations promise, and holding both the compiled code and each recorded call to it."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np


@dataclass(frozen=True)
class Array:
    dtype: str
    ndim: int
    sizes: str = ""  # a word for each axis: a number, a name that stands for one size throughout a call, or _


@functools.cache
def annotations(kernel: Callable[..., None]) -> dict[str, Any]:
    """`int`, `float` or an `Array` for each argument."""
    kinds = {name: parameter.annotation for name, parameter in inspect.signature(kernel).parameters.items()}
    return {name: kind if kind in (int, float) else Array(*get_args(kind)[1:]) for name, kind in kinds.items()}


def symbol(name: str, llvm_types: Iterable[str]) -> str:
    """A compiled kernel's name spells its arguments, so a call that would lay them out otherwise can't find it."""
    return f"{name}_{''.join(kind[0] for kind in llvm_types)}"


@functools.cache
def symbol_of(kernel: Callable[..., None]) -> str:
    """The `symbol` that the kernel has if numba's calling convention is the one that plans follow."""
    types: list[str] = []
    for kind in annotations(kernel).values():
        if isinstance(kind, Array):  # two owners, size, item size, data, shape and strides
            types += ["ptr", "ptr", "i64", "i64", "ptr", *["i64"] * 2 * kind.ndim]
        else:
            types.append("i64" if kind is int else "double")
    return symbol(kernel.__name__, types)


def check_arguments(kernel: Callable[..., None], arguments: Sequence[Any]) -> None:
    """Kernels check no bounds, so refuse an array that one would misread or overrun."""
    sizes: dict[str, int] = {}
    for (name, kind), value in zip(annotations(kernel).items(), arguments, strict=True):
        if not isinstance(kind, Array):
            continue
        if not (isinstance(value, np.ndarray) and value.flags.c_contiguous) or (
            value.dtype != kind.dtype or value.ndim != kind.ndim
        ):
            raise TypeError(f"{kernel.__name__} takes {name} as a contiguous {kind.ndim}-d array of {kind.dtype}.")
        for word, size in zip(kind.sizes.split(), value.shape, strict=False):
            if word != "_" and size != (expected := int(word) if word.isdigit() else sizes.setdefault(word, size)):
                raise TypeError(f"{kernel.__name__} takes {name} with {expected} entries where it has {size}.")

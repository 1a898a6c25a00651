"""What a pickle's objects are read as. None of them can be called; a class or an imported function is a `Name`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from zoo.recipes.values import Name


@dataclass(frozen=True, eq=False)
class Instance:
    """An object that was never made: the name of its class, its arguments and its attributes."""

    path: str
    args: tuple[Any, ...] = ()
    state: Any = None

    @property
    def kind(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def is_space(self) -> bool:
        return self.path.startswith(("gym.spaces.", "gymnasium.spaces."))

    def __repr__(self) -> str:
        return f"<{self.path} object>"


@dataclass(frozen=True, eq=False)
class Function:
    """A function that was pickled by value. `code` holds the arguments of its code object."""

    name: str
    code: tuple[Any, ...]
    closure: tuple[Any, ...] = ()
    globals: dict[str, Any] = field(default_factory=dict)
    defaults: tuple[Any, ...] = ()

    def __repr__(self) -> str:
        return f"<stored function {self.name}>"


@dataclass(frozen=True)
class Unknown:
    """A value that can't be recovered, and why."""

    reason: str

    def __repr__(self) -> str:
        return f"unknown: {self.reason}"


def leaves(value: Any) -> Iterator[Any]:
    """Everything inside nested dicts, lists and tuples."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def is_plain(value: Any) -> bool:
    """Whether JSON could hold `value`."""
    return all(isinstance(leaf, str | int | float | None) for leaf in leaves(value))


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def names_needed(value: Any) -> Iterator[str]:
    """The names to import in order to make `value` real."""
    for leaf in leaves(value):
        if isinstance(leaf, Name):
            yield leaf.path
        elif isinstance(leaf, Function):
            yield f"__main__.{leaf.name.rpartition('.')[2]}"
        elif isinstance(leaf, Instance) and not leaf.is_space:
            if leaf.path != "functools.partial":
                yield leaf.path
            yield from names_needed(leaf.state)

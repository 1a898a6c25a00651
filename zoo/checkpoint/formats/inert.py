"""What a pickle's objects are read as. None of them can be called; a class or an imported function is a `Name`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from zoo.recipes.allow_list import is_allowed
from zoo.recipes.values import Name, leaves

_STORAGE = r"torch\.[\w.]*Storage"
_SB3_INTERNALS = (  # what SB3's own pickles refer to; the reader understands these without importing them
    *("cloudpickle.", "numpy.dtype", "numpy.ndarray", "numpy.core.", "numpy._core.", "numpy.random.", "numpy.float"),
    "numpy.interp",  # a curve of ours
    *("collections.", "gym.spaces.", "gymnasium.spaces.", "gym.utils.seeding.", "gymnasium.utils.seeding."),
    *("torch._utils._rebuild", "torch.storage._load_from_bytes", "torch.device", "_codecs.encode", "types.CodeType"),
    *("stable_baselines3.common.type_aliases.", "stable_baselines3.common.utils.", "stable_baselines3.common.noise."),
    *("stable_baselines3.her.goal_selection_strategy.", "sb3_contrib.common.recurrent.type_aliases."),
    *("rl_zoo3.utils.SimpleLinearSchedule", "functools.partial", "copyreg._reconstructor", "pathlib.", "abc.ABCMeta"),
    *(f"builtins.{name}" for name in ("float", "int", "str", "bool", "set", "dict", "list", "type", "object", "byte")),
    "stable_baselines3.common.torch_layers.BaseFeaturesExtractor",
)


@dataclass(frozen=True, eq=False)
class Instance:
    """An object that was never made: the name of its class, its arguments and its attributes."""

    path: str
    args: tuple[Any, ...] = ()
    state: Any = None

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


def names_needed(value: object) -> Iterator[str]:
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


def foreign_names(names: Iterable[str]) -> list[str]:
    """Those of a pickle's names that nothing of SB3's own would have put there."""
    return [
        name
        for name in names
        if not (name.startswith(_SB3_INTERNALS) or is_allowed(name) or re.fullmatch(_STORAGE, name))
    ]

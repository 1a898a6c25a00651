"""What may be imported: the allow-list, and the names that the user vouches for."""

import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.names import current_name, is_allowed, is_renamed, todays_arguments, trust_flags
from zoo.recipes.values import Name


@dataclass(frozen=True)
class Trust:
    """A command makes one, from `--trust` and what the user typed. It then travels on the checkpoint or the env."""

    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, names: str | Iterable[str]) -> "Trust":
        """From the public `trust` argument."""
        given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        if not all(isinstance(name, str) for name in given):
            raise ZooError(f"trust takes dotted names, such as ['my_module.MyExtractor'], not {names!r}.")
        return cls(tuple(dict.fromkeys(map(str, given))))

    def plus(self, names: Iterable[str]) -> "Trust":
        return Trust.of([*self.names, *names])

    def import_path(self, path: str) -> str | None:
        """The name to import for `path`: itself, or the user's stand-in for a class from a script's `__main__`."""
        if is_allowed(path):
            return current_name(path)
        if path in self.names:
            return path
        if path.startswith("__main__."):
            return next((name for name in self.names if name.rpartition(".")[2] == path.rpartition(".")[2]), None)
        return None

    def require(self, paths: Collection[str]) -> None:
        """Stop, naming them all at once, unless every path is allowed or trusted."""
        if refused := [path for path in paths if self.import_path(path) is None]:
            it = "it" if len(refused) == 1 else "them"
            raise ZooError(
                f"The source names {', '.join(refused)}, outside the allow-list, and nothing stored in it is run. "
                f"If you have and trust that code, pass {trust_flags(refused)} to import {it} from your own machine."
            )

    def import_name(self, path: str) -> Any:
        """Import an allowed or trusted class or function."""
        self.require([path])
        target = self.import_path(path) or path
        if is_renamed(path, target):
            note(f"using {target} for {path}")
        if not is_allowed(target) and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))  # last, so that a file there never hides an installed package
        try:
            return resolve_name(target)
        except Exception as error:  # a user's module can raise anything
            remedy = "Install its package, or run zoo in the folder that holds it."
            if target.startswith("__main__."):
                remedy = f"Put it in a module and pass {trust_flags([target])}."
            raise ZooError(f"Can't import {target}: {error}. {remedy}") from None

    def resolve_names(self, value: Any) -> Any:
        """A copy of `value` with each `Name` imported."""
        if isinstance(value, Name):
            return self.import_name(value.path) if value.target is None else value.target
        if isinstance(value, dict):
            return {key: self.resolve_names(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.resolve_names, value))
        return value

    def construct(self, name: Name, /, *args: Any, **arguments: Any) -> Any:
        """Make a recipe's wrapper or callback."""
        make, arguments = self.resolve_names((name, todays_arguments(name, arguments)))
        try:
            return make(*args, **arguments)
        except (TypeError, ValueError, AssertionError, ImportError) as error:
            raise ZooError(f"Can't make {name} with {arguments}: {error}. Correct it in the recipe.") from None


NO_TRUST = Trust()

"""What may be imported: the allow-list, and the names that the user vouches for."""

import importlib.util
import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from zoo.errors import ZooError
from zoo.notes import note
from zoo.recipes.allow_list import current_arguments, current_name, is_allowed, is_renamed, trust_flags
from zoo.recipes.known_envs import split_module
from zoo.recipes.values import Name, stand_in_name

_SETTINGS = ("env_kwargs", "env_wrapper", "vec_env_wrapper", "frame_stack", "n_envs")  # `--trust` takes these too


@dataclass(frozen=True)
class Trust:
    """A command makes one, from `--trust` and what the user typed. It then travels on the checkpoint or the env."""

    names: tuple[str, ...] = ()
    folders: tuple[tuple[str, str], ...] = ()  # for a name that an own run vouches for: its package, and where that is

    @classmethod
    def of(cls, names: str | Iterable[str]) -> "Trust":
        """From the public `trust` argument."""
        given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
        if not all(isinstance(name, str) for name in given):
            raise ZooError(f"trust takes dotted names, such as ['my_module.MyExtractor'], not {names!r}.")
        return cls(tuple(dict.fromkeys(map(str, given))))

    def plus(self, names: Iterable[str]) -> "Trust":
        return replace(self, names=Trust.of([*self.names, *names]).names)

    def import_path(self, path: str) -> str | None:
        """The name to import for `path`: itself, or the user's stand-in for a class from a script's `__main__`."""
        if is_allowed(path):
            return current_name(path)
        if path in self.names:
            return path
        if path.startswith("__main__."):
            wanted = stand_in_name(path)
            return next((name for name in self.names if name.rpartition(".")[2] == wanted), None)
        return None

    def covers_env(self, env_id: str, needed: str) -> bool:
        """A recorded `module:Env` is covered by its module, by itself with a colon or a dot, or by a stand-in."""
        dotted, module = Trust(tuple(name.replace(":", ".") for name in self.names)), split_module(env_id)[0]
        paths = (needed, module, env_id.replace(":", "."))
        return module.startswith("gymnasium.envs.") or any(map(dotted.import_path, paths))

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
        if not is_allowed(target):
            self._extend_path(target)
        try:
            return resolve_name(target)
        except Exception as error:  # a user's module can raise anything
            remedy = "Install its package, or run zoo in the folder that holds it."
            if target.startswith("__main__."):
                remedy = f"Put it in a module and pass {trust_flags([target])}."
            raise ZooError(f"Can't import {target}: {error}. {remedy}") from None

    def import_module(self, module: str) -> ModuleType:
        """Import a module that the caller knows to be the user's or trusted. It may raise anything."""
        self._extend_path(module)
        return importlib.import_module(module)

    def folder_for(self, name: str) -> str:
        """Where to look after `sys.path`. The current folder may be a download, so it is only for a typed name."""
        return dict(self.folders).get(package_of(name), "" if package_of(name) in _SETTINGS else str(Path.cwd()))

    def _extend_path(self, name: str) -> None:
        """Add the folder late, so that it hides no installed package, but before a current folder added earlier."""
        package = package_of(name)
        if not package.isidentifier() or package in sys.modules or importlib.util.find_spec(package):
            return  # any folder on the path could answer some library's optional import
        if (folder := self.folder_for(name)) and folder not in sys.path:
            here = str(Path.cwd())
            sys.path.insert(-1 if sys.path[-1:] == [here] else len(sys.path), folder)

    def resolve_names(self, value: Any) -> Any:
        """A copy of `value` with each `Name` imported."""
        if isinstance(value, Name):
            return self.import_name(value.path) if value.target is None else value.target
        if isinstance(value, dict):
            return {key: self.resolve_names(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.resolve_names, value))
        return value

    def with_stand_ins(self, value: Any) -> Any:
        """A recipe with the user's own class in place of each one from a script's `__main__`."""
        if isinstance(value, dict):
            return {key: self.with_stand_ins(item) for key, item in value.items()}
        return Name(self.import_path(value.path) or value.path) if isinstance(value, Name) else value

    def construct(self, name: Name, /, *args: Any, **arguments: Any) -> Any:
        """Make a recipe's wrapper or callback."""
        make, arguments = self.resolve_names((name, current_arguments(name, arguments)))
        try:
            return make(*args, **arguments)
        except (TypeError, ValueError, AssertionError, ImportError) as error:
            raise ZooError(f"Can't make {name} with {arguments}: {error}. Correct it in the recipe.") from None


NO_TRUST = Trust()


def package_of(name: str) -> str:
    """The top-level module of a dotted name or a `module:Env`."""
    return re.split("[.:]", name)[0]

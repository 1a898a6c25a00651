"""The user's code as a source of state: which code is theirs, which globals it names, and what may be built."""

import dis
import functools
import sys
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from zoo.stock.audit import nested_code

FRAMEWORKS = ("stable_baselines3", "sb3_contrib", "gymnasium", "torch", "numpy", "zoo")
_LIBRARY_FOLDERS = [Path(sysconfig.get_path(kind)).resolve() for kind in ("stdlib", "purelib", "platlib", "scripts")]
_ADMITTED_MODULES = (
    *("stable_baselines3.", "sb3_contrib.", "gymnasium.", "zoo.algorithms.", "zoo.envs.", "zoo.recipes.values."),
    *("torch.nn.", "torch.optim.", "torch.distributions.", "torch.utils.hooks.", "torch._C._nn.", "math."),
)
_ADMITTED_NAMES = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list max min object set str sum tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "argparse": "Namespace",
    "types": "SimpleNamespace",
    "numpy": "clip exp float32 float64 int32 int64 interp log maximum mean minimum sqrt tanh uint8 zeros",
    "torch": "exp log relu sigmoid tanh",
}


@functools.cache
def is_users_file(path: str | None) -> bool:
    """Whether a module's file is neither Python's nor an installed package's. A notebook has none."""
    resolved = Path(path or "notebook").resolve()
    return not ({"site-packages", "dist-packages"} & {*resolved.parts} or {*_LIBRARY_FOLDERS} & {*resolved.parents})


def module_name(name: object) -> str:
    """A worker process calls the script `__mp_main__`."""
    return "__main__" if name == "__mp_main__" else str(name)


def package_of(thing: type) -> str:
    return module_name(thing.__module__).partition(".")[0]


def is_users_module(name: object) -> bool:
    name = module_name(name)
    if name.partition(".")[0] in FRAMEWORKS:
        return False
    if name == "__main__" or name not in sys.modules:  # such as code that runpy has run
        return True
    file = vars(sys.modules[name]).get("__file__")
    return isinstance(file, str) and is_users_file(file)


def home_of(function: FunctionType) -> str:
    """The module whose globals it uses. A decorator may have given it the `__module__` of another."""
    return module_name(function.__globals__.get("__name__"))


@functools.lru_cache(4096)
def _names_in(code: CodeType) -> tuple[list[str], list[str], list[str], list[str]]:
    """The globals that it reads, those that it writes, the modules that it imports, and all of its names."""
    operations = [each for part in nested_code(code) for each in dis.get_instructions(part)]
    read, written, imported = (
        sorted({each.argval for each in operations if each.opname in kinds})
        for kinds in (("LOAD_GLOBAL", "LOAD_NAME"), ("STORE_GLOBAL",), ("IMPORT_NAME",))
    )
    return read, written, imported, sorted({name for part in nested_code(code) for name in part.co_names})


def named_globals(function: FunctionType) -> Iterator[tuple[str, dict[str, Any], str]]:
    """A label, the namespace and the name of each global that a function names, in its own module or as `module.x`.

    Of a library's globals only numbers and text count, since a script may set those.
    """
    read, written, imported, names = _names_in(function.__code__)
    modules = [(name, sys.modules[name]) for name in imported if name in sys.modules]
    for name in dict.fromkeys([*filter(function.__globals__.__contains__, read), *written]):
        if isinstance(value := function.__globals__.get(name), ModuleType):
            modules.append((name, value))
        else:
            yield name, function.__globals__, name
    for label, module in modules:
        for name in filter(vars(module).__contains__, names):
            if isinstance(value := vars(module)[name], ModuleType):
                modules += [(f"{label}.{name}", value)] if all(value is not seen for _, seen in modules) else []
            elif type(value) in (bool, int, float, str) or is_users_module(module.__name__):
                yield f"{label}.{name}", vars(module), name


def literals(function: FunctionType) -> list[str]:
    """The text that is written in a function's code."""
    constants = [constant for code in nested_code(function.__code__) for constant in code.co_consts]
    flat = [each for constant in constants for each in (constant if type(constant) is tuple else [constant])]
    return [each for each in flat if type(each) is str]


def is_admitted(module: str, name: str, packages: Collection[str]) -> bool:
    """Whether a resume point may refer to a class or function by name. `packages` are those of the script's objects."""
    return (
        name in _ADMITTED_NAMES.get(module, "").split()
        or f"{module}.".startswith(_ADMITTED_MODULES)
        or module.partition(".")[0] in packages
        or (module in sys.modules and is_users_module(module))
    )


def look_up(module: str, name: str) -> Any:
    """What a module that is loaded already has under a dotted name, or None. No import or property runs."""
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = vars(found).get(part) if isinstance(found, ModuleType | type) else None
        found = found.__func__ if isinstance(found, staticmethod | classmethod) else found
    return found

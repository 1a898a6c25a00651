"""Whether some methods of some live objects would run stock code and nothing else.

The audit starts at those methods and follows every name that their code uses: to the methods of that name on any of
the objects, and to the globals of their modules. Whatever it reaches has to be what SB3, torch or `zoo` put there. So
no list says which overrides and patches matter. Its callers list only the methods that they call themselves.
"""

import dis
import functools
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch.distributions import Distribution
from torch.nn import Module

from zoo.patching import unpatched_vars
from zoo.stock.snapshot import Snapshot
from zoo.stock.sources import VERSION, is_checked_constant, is_checked_definition

_SB3 = frozenset({"stable_baselines3", "sb3_contrib"})
_FOLLOWED = _SB3 | {"zoo"}
_LIBRARIES = _FOLLOWED | {"torch", "numpy", "gymnasium"} | sys.stdlib_module_names - {"unittest"}
_FOLLOWED_IN_TORCH = ("forward", "backward", "step")  # the rest differs too much between its releases
# What training calls of a module's own methods. It shares names such as `float` and `zero_grad` with other classes.
_OF_MODULES = frozenset({"__call__", "forward", "train", "parameters"})


def package_of(value: object) -> str:
    """The top-level package that defines a function, a class or a module, or the class of any other object."""
    if isinstance(value, FunctionType):
        module = value.__globals__.get("__name__")  # `__module__` may be copied from the function that it wraps
    elif isinstance(value, ModuleType):
        module = value.__name__
    else:
        module = (value if isinstance(value, type) else type(value)).__module__
    return str(module).partition(".")[0]


def is_library_class(kind: type) -> bool:
    if (package := package_of(kind)) in sys.stdlib_module_names:  # as a class that `type()` makes may claim to be
        return package == "builtins" or getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    return package in _LIBRARIES


def library_class(thing: object) -> type:
    """The first of an object's classes that is not a user's."""
    return next(filter(is_library_class, type(thing).__mro__))


def unwrapped(value: Any) -> list[Any]:
    """What runs when a class's or a module's attribute is used: its decorators, and last the thing itself."""
    if isinstance(value, property):
        return unwrapped(value.fget)
    if isinstance(value, staticmethod | classmethod | MethodType):
        return unwrapped(value.__func__)
    if isinstance(value, FunctionType) and "__wrapped__" in vars(value):
        return [value, *unwrapped(vars(value)["__wrapped__"])]
    return [value]


def nested_code(code: CodeType) -> list[CodeType]:
    return [code, *(part for inner in code.co_consts if isinstance(inner, CodeType) for part in nested_code(inner))]


@functools.cache
def names_in(code: CodeType) -> tuple[frozenset[str], list[tuple[str, ...]]]:
    """Every name that some code uses, and its dotted paths that begin at a global, such as `th.nn.utils`."""
    paths: list[list[str]] = []
    path: list[str] = []
    for instruction in (each for part in nested_code(code) for each in dis.get_instructions(part)):
        if instruction.opname == "LOAD_GLOBAL":
            paths.append(path := [instruction.argval])
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            path = []
    names = frozenset(name for part in nested_code(code) for name in part.co_names)
    return names, list(dict.fromkeys(map(tuple, paths)))


def resolve(namespace: dict[str, Any], path: tuple[str, ...]) -> list[tuple[dict[str, Any], str]]:
    """Each namespace that a dotted path passes through, with its name there, until it leaves the modules."""
    module = namespace.get(path[0])
    # `hasattr` loads a lazy attribute. Torch's `_VF` has attributes that never enter its namespace.
    if isinstance(module, ModuleType) and path[1:] and hasattr(module, path[1]) and path[1] in vars(module):
        return [(namespace, path[0]), *resolve(vars(module), path[1:])]
    return [(namespace, path[0])]


def _is_library_code(value: object) -> bool:
    package = package_of(value)
    if isinstance(value, type):
        return is_library_class(value)
    if isinstance(value, FunctionType | ModuleType):
        return package in _LIBRARIES
    is_compiled = "cython" in type(value).__name__
    return is_compiled or package in ("builtins", "numpy", "torch", "typing")  # so no `partial` or mock


def is_stock_method(owner: type, name: str) -> bool:
    """Whether a library's class has its own code under this name. SB3's must also be as it was checked."""
    *decorators, function = parts = unwrapped(vars(owner)[name])
    if package_of(owner) not in _SB3:
        return all(map(_is_library_code, parts))
    qualified = f"{owner.__qualname__}.{name}"
    return (
        isinstance(function, FunctionType)
        and (function.__globals__.get("__name__"), function.__code__.co_qualname) == (owner.__module__, qualified)
        and is_checked_definition(owner.__module__, qualified)
        and all(map(_is_library_code, decorators))
    )


def _is_stock_global(namespace: dict[str, Any], name: str, by_name: bool) -> bool:
    """`by_name` says that the code which uses it gives no function or class an alias."""
    value, module = namespace[name], namespace["__name__"]
    if not (callable(value) or isinstance(value, ModuleType)):
        package = module.partition(".")[0]
        return is_checked_constant(module, name, value) if package in _SB3 else package in _LIBRARIES
    *_, inner = parts = unwrapped(value)
    if by_name and isinstance(inner, FunctionType | type) and inner.__name__ != name:
        return False
    if isinstance(inner, FunctionType) and package_of(inner) in _SB3:
        return len(parts) == 1 and is_checked_definition(inner.__module__, inner.__code__.co_qualname)
    return all(map(_is_library_code, parts))


def _not_checked(what: str) -> str:
    return f"{what} is not the one that the engine knows, which was checked against SB3 {VERSION}"


class _Audit:
    def __init__(self, objects: Iterable[object], methods: Iterable[str], called: Collection[str], snapshot: Snapshot):
        self._objects = list({id(thing): thing for thing in objects}.values())
        self._kinds = dict.fromkeys(map(type, self._objects))
        self._names, self._called, self._snapshot = set(methods), set(called), snapshot
        self._followed: set[FunctionType] = set()
        self._paths: set[tuple[str, tuple[str, ...]]] = set()  # each with the module that it was followed from

    def _follow(self, value: object) -> Iterator[str]:
        function = unwrapped(value)[-1]
        if not isinstance(function, FunctionType) or function in self._followed:
            return
        in_torch = package_of(function) not in _FOLLOWED
        if in_torch and function.__name__ not in _FOLLOWED_IN_TORCH:
            return
        self._followed.add(function)
        names, paths = names_in(function.__code__)
        self._names.update(name for name in names - self._called if not name.startswith("__"))
        for path in paths:
            if path[0] not in function.__globals__ or path[0] == "warnings":  # a builtin, or what scripts like to mute
                continue
            if (function.__module__, path) in self._paths:
                continue
            self._paths.add((function.__module__, path))
            namespace, name = (links := resolve(function.__globals__, path))[-1]
            if not (isinstance(namespace[name], type) or namespace["__name__"].startswith(("numpy", "gymnasium"))):
                self._snapshot.entries(namespace, [name])
            for outer, link in links:  # these are too seldom replaced to look at after each step
                self._snapshot.whole.entries(outer, [link])
            if not _is_stock_global(namespace, name, by_name=not in_torch):
                yield _not_checked(f"{namespace['__name__']}.{name}")
            if isinstance(found := namespace[name], type) and issubclass(found, Distribution):
                self._kinds[found] = None
            yield from self._follow(found)

    def _reached(self, base: type) -> set[str]:
        """The names of a class's own attributes that the code may use."""
        names = self._names & vars(base).keys()
        if issubclass(base, Distribution):  # the code makes these as it goes
            return names | (vars(base).keys() & {"__init__"})
        return names & _OF_MODULES if base is Module else names

    def library_code(self) -> Iterator[str]:
        """Each method that it reads may add names and classes, so it goes round until there are no new ones."""
        done: set[tuple[type, str]] = set()
        while pending := [
            (base, name)
            for base in dict.fromkeys(base for kind in self._kinds for base in _library_bases(kind))
            for name in sorted(self._reached(base))
            if (base, name) not in done
        ]:
            done.update(pending)
            for base, name in pending:
                value = vars(base)[name]
                if callable(value) or hasattr(value, "__get__"):
                    if not is_stock_method(base, name):
                        yield _not_checked(f"{base.__name__}.{name}")
                    yield from self._follow(value)

    def overrides(self, patched: Collection[tuple[object, str]]) -> Iterator[str]:
        for kind in self._kinds:
            bases, inherited, handed_on = _library_bases(kind), set[str](), set[str]()
            for base in bases:
                for name in self._reached(base):
                    if name not in inherited or name in handed_on:
                        self._snapshot.class_attribute(base if name in inherited else kind, name)
                    else:
                        self._snapshot.whole.class_attribute(base, name)
                    inherited.add(name)
                    if _calls_super(vars(base)[name]):
                        handed_on.add(name)
            own = {name for base in kind.__mro__[:-1] if base not in bases for name in inherited & vars(base).keys()}
            # A property wins over an object's own attribute, and a number that a class has is only a default.
            methods = {name for name in inherited if callable(getattr(kind, name)) and not name.startswith("__")}
            if issubclass(kind, Module) and package_of(kind) == "torch":
                methods.discard("parameters")  # only those of whole networks are asked for
            for thing in self._objects:
                if type(thing) is kind:
                    free = methods - {name for owner, name in patched if owner is thing}
                    self._snapshot.entries(vars(thing), free)
                    own.update(name for name in free & vars(thing).keys() if has_own_method(thing, name))
            yield from (f"{kind.__name__} has its own {name}()" for name in sorted(own))


def _calls_super(method: object) -> bool:
    function = unwrapped(method)[-1]
    return isinstance(function, FunctionType) and "super" in function.__code__.co_names


@functools.lru_cache(maxsize=256)
def _library_bases(kind: type) -> tuple[type, ...]:
    """Those that can be patched, which `object` can't."""
    return tuple(base for base in kind.__mro__ if is_library_class(base) and base.__module__ != "builtins")


def has_own_method(thing: object, name: str) -> bool:
    """Whether the object itself has something under this name, other than a patch of ours or its class's method."""
    attributes = unpatched_vars(thing)
    if name not in attributes:
        return False
    own = attributes[name]
    return not (isinstance(own, MethodType) and own.__self__ is thing and own.__func__ is getattr(type(thing), name))


def foreign_code(
    objects: Iterable[object],
    methods: Iterable[str],
    snapshot: Snapshot,
    called: Collection[str] = (),
    patched: Collection[tuple[object, str]] = (),
) -> str | None:
    """The first code that is not stock among all that these methods of these objects may run, as a clause, or None.

    The methods in `called` don't count, nor does what only they run. `patched` pairs objects with methods that
    the caller has replaced on them. While `snapshot` holds, so does the answer.
    """
    audit = _Audit(objects, methods, called, snapshot)
    found = [*audit.library_code(), *audit.overrides(patched)]
    return found[0] if found else None

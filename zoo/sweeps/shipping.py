"""Sending a script's objects to a worker that never runs the script, with what they need of its process."""

import functools
import importlib.util
import io
import linecache
import marshal
import multiprocessing
import pickle
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import gymnasium as gym
import numpy as np

from zoo.envs.ids import module_of
from zoo.errors import ZooError
from zoo.state.code import home_of, is_users_module
from zoo.sweeps.fingerprint import Fingerprint, users_module_file
from zoo.sweeps.libraries import apply_settings, read_settings
from zoo.sweeps.live_envs import reduce_env

_REMEDIES = {
    "eval_env": "Pass a function that makes it",
    "callback": "Create it inside make_model, and return it with the model: `return model, callback`",
}


class _Pickler(cloudpickle.Pickler):
    """`places` numbers the objects that a module holds, which the worker's module has to hold too."""

    places: Mapping[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        return self.places.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        """cloudpickle would drop the name of a function's file, which tracebacks and an env's record need."""
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ModuleType) and type(value) is not ModuleType:  # such as torch.backends.cudnn
            return importlib.import_module, (value.__name__,)
        if type(value) is functools.cached_property:  # which holds a lock on Python 3.11
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if type(value) is np.random.Generator and _is_unseeded(value):  # or all runs would draw the same numbers
            return _runs_generator, ()
        if type(value) is FunctionType and is_users_module(home_of(value)) and not is_users_module(value.__module__):
            return self._dynamic_function_reduce(value)  # a patch that has taken the name of what it wraps
        return reduce_env(value) or super().reducer_override(value)


def _is_unseeded(generator: np.random.Generator) -> bool:
    entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**64


def _runs_generator() -> np.random.Generator:
    return np.random.default_rng(np.random.randint(2**31))


class _Unpickler(pickle.Unpickler):
    held: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.held[place]


def pack(objects: dict[str, Any]) -> bytes:
    """cloudpickle takes the script's own code along. Its registered envs and its changes to modules are added here."""
    found = Fingerprint()
    found.of(objects)
    found.add_patches()
    named = found.add_named_envs()
    envs = [spec for spec in gym.registry.values() if spec.id in named or module_of(spec.entry_point) == "__main__"]
    envs += [spec for spec in gym.registry.values() if isinstance(spec.entry_point, str) and _can_be_pickled(spec)]
    modules = {name: file for name in list(sys.modules) if "main__" not in name and (file := users_module_file(name))}
    used = {*found.seen, *map(id, found.variables.values())}
    held = {(sys.modules[name], key): value for name in modules for key, value in vars(sys.modules[name]).items()}
    held = {place: value for place, value in held.items() if id(value) in used and _state_of(value) is not None}
    variables = [(*place, value) for place, value in (held | found.variables).items() if not _is_in_script(place[0])]
    # A module of the user's makes any other again as it is imported. A library doesn't.
    variables = [each for each in variables if _can_be_pickled(each) or not is_users_module(_home(each[0]))]
    pickler = _Pickler(pickled := io.BytesIO())
    try:
        pickler.dump(read_settings())
        pickler.dump(variables)
        pickler.places = {id(each[2]): place for place, each in enumerate(variables) if _state_of(each[2]) is not None}
        pickler.dump((objects, envs, list(filter(_is_in_script, found.definitions))))
    except Exception as error:  # an object's own __reduce__ can raise anything
        suspects = [(name, value) for (_, name), value in found.variables.items() if not callable(value)]
        suspects += [(f"{owner.__name__}.{name}", value) for owner, name, value in variables]
        culprit = next((name for name, value in [*suspects, *objects.items()] if not _can_be_pickled(value)), "an env")
        remedy = _REMEDIES.get(culprit, "Create that object inside make_model")
        raise ZooError(f"Can't send {culprit} to the workers: {error}. {remedy}.") from None
    sources = {_place(name, file): file.read_bytes() for name, file in modules.items() if file.suffix == ".py"}
    files = {each.__code__.co_filename for each in found.definitions if isinstance(each, FunctionType)}
    lines = {file: (0, None, linecache.getlines(file), file) for file in files}  # the script may be edited meanwhile
    script = vars(sys.modules["__main__"]).get("__file__", "<notebook>")
    return pickle.dumps((script, sources, lines, pickled.getvalue()))


@contextmanager
def unpacked(packed: bytes) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Make this process stand in for the script's, for good. Yield two copies of the objects."""
    script, sources, lines, pickled = pickle.loads(packed)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__spec__ = script, ModuleSpec("__main__", None)  # with this spec, no child runs the file
    linecache.cache.update(lines)
    with tempfile.TemporaryDirectory(prefix="zoo-") as folder:
        for place, source in sources.items():
            if (top := place.partition("/")[0].removesuffix(".py")) in sys.modules or not importlib.util.find_spec(top):
                Path(folder, place).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, place).write_bytes(source)
        sys.path.append(folder)
        # A child process gets a copy of this dict, so the envs of a SubprocVecEnv are set up in the same way.
        vars(multiprocessing.current_process())["_config"]["zoo"] = _Installer(pickled)
        spare = _install(pickled)
        yield _install(pickled), spare


class _Installer(bytes):
    def __reduce__(self) -> tuple[Any, ...]:
        return _install, (self[:],)


def _install(pickled: bytes) -> dict[str, Any]:
    unpickler = _Unpickler(io.BytesIO(pickled))
    apply_settings(unpickler.load())
    unpickler.held = [_reconciled(*variable) for variable in unpickler.load()]
    objects, envs, definitions = unpickler.load()
    gym.registry.update({spec.id: spec for spec in envs})
    vars(sys.modules["__main__"]).update({each.__qualname__: each for each in definitions})  # for resume points
    return objects


def _reconciled(owner: Any, name: str, value: Any) -> Any:
    """Give a module's or a class's variable the script's value: in place if possible, since others may hold it too."""
    own = vars(owner).get(name, NotImplemented)
    if own is value or Fingerprint().of(own) == Fingerprint().of(value):
        return own
    if type(own) is type(value) and (state := _state_of(own)) is not None:
        state.clear()
        state.extend(value) if isinstance(state, list) else state.update(_state_of(value))
    else:
        setattr(owner, name, value)
    return vars(owner)[name]


def _state_of(value: Any) -> Any:
    if isinstance(value, dict | list | set):
        return value
    return None if callable(value) or isinstance(value, ModuleType) else getattr(value, "__dict__", None)


def _home(thing: Any) -> str:
    return thing.__name__ if isinstance(thing, ModuleType) else thing.__module__


def _is_in_script(thing: Any) -> bool:
    return _home(thing) == "__main__"


def _place(module: str, file: Path) -> str:
    return module.replace(".", "/") + ("/__init__.py" if file.stem == "__init__" else ".py")


def _can_be_pickled(value: Any) -> bool:
    try:
        _Pickler(io.BytesIO()).dump(value)
    except Exception:
        return False
    return True

"""The inert pickle reader: plain values and arrays come back as themselves, and all else as a description."""

import io
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from zoo.checkpoint.formats.damage import MAX_DEPTH, MAX_PICKLE_STEPS, LimitError
from zoo.checkpoint.formats.inert import Function, Instance, Unknown
from zoo.checkpoint.formats.pickle_graph import STORAGE, Call, read_graph
from zoo.recipes.values import Name

Hook = Callable[..., Any]
_CYCLE = Unknown("it refers to itself")


@dataclass(frozen=True)
class Unpickled:
    value: Any
    names: list[str]  # every class and function that it refers to, those pickled by value as `__main__.Name`
    steps: int


def unpickle(
    source: Any, hooks: dict[str, Hook] | None = None, max_steps: int = MAX_PICKLE_STEPS, max_depth: int = MAX_DEPTH
) -> Unpickled:
    """Read one pickle from bytes or a stream. `hooks` are our own functions that stand in for the names given."""
    root, names, steps = read_graph(io.BytesIO(source) if isinstance(source, bytes) else source, max_steps)
    reader = _Reader(hooks or {}, max_values=20 * steps + 10_000, max_depth=max_depth)
    return Unpickled(reader.read(root), list(dict.fromkeys([*names, *reader.by_value])), steps)


class _Reader:
    """Turns the graph into a tree of bounded depth and size, so that later code can simply recurse."""

    def __init__(self, hooks: dict[str, Hook], max_values: int, max_depth: int) -> None:
        self.hooks, self.max_values, self.max_depth = hooks, max_values, max_depth
        self.values = self.depth = self.deepest = 0
        self.seen: dict[int, tuple[Any, int, int]] = {}  # a node's value, size and height
        self.by_value: list[str] = []

    def read(self, node: Any) -> Any:
        if not isinstance(node, Call | list | tuple):
            if isinstance(node, int) and node.bit_length() > 1024:
                raise LimitError("it holds a number of more than 1,024 bits")
            self._count(1, 0)
            return node
        if id(node) not in self.seen:
            before, outer_deepest, self.deepest = self.values, self.deepest, self.depth
            self._count(1, 1)
            self.seen[id(node)] = (_CYCLE, 1, 0)
            self.depth += 1
            value = self._call(node) if isinstance(node, Call) else type(node)(map(self.read, node))
            self.depth -= 1
            self.seen[id(node)] = (value, self.values - before, self.deepest - self.depth)
            self.deepest = max(self.deepest, outer_deepest)
            return value
        value, size, height = self.seen[id(node)]
        self._count(1 if isinstance(value, np.dtype | np.ndarray) else size, height)
        return value

    def _count(self, size: int, height: int) -> None:
        self.values += size
        self.deepest = max(self.deepest, self.depth + height)
        if self.deepest > self.max_depth:
            raise LimitError(f"it nests more than {self.max_depth} levels deep")
        if self.values > self.max_values:
            raise LimitError(f"a pickle in it expands to more than {self.max_values:,} values")

    def _call(self, call: Call) -> Any:
        target = self.read(call.target)
        path = _canonical_name(target.path) if isinstance(target, Name) else "an object"
        if path in ("cloudpickle._make_skeleton_class", "cloudpickle._make_skeleton_enum"):
            return self._class_by_value(call.args[1])
        args, state, items = self.read(call.args), self.read(call.state), [self.read(item) for item in call.items]
        if path in self.hooks:
            return self.hooks[path](*args)
        match path:
            case "builtins.dict" | "collections.OrderedDict" | "collections.defaultdict":
                given = args[0] if args and isinstance(args[0], list) else []
                return {_key(key): value for key, value in (*given, *zip(items[::2], items[1::2], strict=True))}
            case "builtins.set" | "builtins.frozenset" | "builtins.list" | "collections.deque":
                return [*(args[0] if args and isinstance(args[0], list | tuple) else ()), *items]
            case "_codecs.encode":  # bytes, before protocol 3
                return args[0].encode("latin-1")
            case "builtins.bytes" | "builtins.bytearray" if not args or isinstance(args[0], bytes):
                return args[0] if args else b""
            case "numpy.dtype":
                return _dtype(args[0], state)
            case "numpy.multiarray._reconstruct":
                _, shape, dtype, fortran, content = state
                return _array(content, dtype, shape, "F" if fortran else "C")
            case "numpy.numeric._frombuffer":
                return _from_buffer(*args)
            case "numpy.multiarray.scalar":
                scalar = _array(args[1], args[0], (), "C")
                return scalar.item() if isinstance(scalar, np.ndarray) else scalar
            case "cloudpickle._builtin_type":
                return Name(f"types.{args[0][:100]}")
            case "types.FunctionType" | "types.LambdaType" | "cloudpickle._make_function":
                return _function(args[0], state[1] if state else {})
            case "cloudpickle._make_skel_func":
                return _old_function(args[0], state or {})
            case "copyreg._reconstructor" | "copy_reg._reconstructor" if isinstance(args[0], Name):
                return Instance(args[0].path, (), state)
        if path == STORAGE.path or not isinstance(target, Name):
            return Unknown("it is the result of a stored call")
        return Instance(target.path, tuple(args), state)

    def _class_by_value(self, name: object) -> Name:
        if not isinstance(name, str):
            raise ValueError("a class in it has no name")
        self.by_value.append(f"__main__.{name[:200]}")
        return Name(self.by_value[-1])


def _canonical_name(path: str) -> str:
    """One spelling for the helpers of numpy 1 and 2, and of every cloudpickle."""
    if path.startswith("numpy."):
        return path.replace("._core.", ".").replace(".core.", ".")
    return f"cloudpickle.{path.rpartition('.')[2]}" if "cloudpickle." in path else path


def _key(key: object) -> Any:
    """Only keys whose hashes can't be made to collide stay as they are."""
    is_simple = isinstance(key, str | None) or (isinstance(key, int) and abs(key) < 2**63)
    return key if is_simple else type(key).__name__ if isinstance(key, list | tuple | dict) else str(key)[:200]


def _dtype(code: Any, state: Any) -> np.dtype | Unknown:
    if not re.fullmatch(r"b1|[iu][1248]|f[248]|O[48]|[SU][1-9]\d{0,3}", code):
        return Unknown(f"an array of type {code[:20]}")
    return np.dtype(object) if code[0] == "O" else np.dtype((">" if state[1] == ">" else "<") + code)


def _array(content: Any, dtype: Any, shape: Any, order: Any) -> np.ndarray | Unknown:
    if isinstance(dtype, Unknown):
        return dtype
    if not (isinstance(dtype, np.dtype) and len(shape) <= 32 and all(type(size) is int for size in shape)):
        raise ValueError("an array in it has no type or shape")
    count = math.prod(shape)
    if isinstance(content, str):  # Python 2
        content = content.encode("latin-1")
    if len(content) != count * (1 if dtype.hasobject else dtype.itemsize):
        raise LimitError(f"an array in it declares the shape {shape}, but stores {len(content):,} bytes")
    if dtype.hasobject:
        return np.fromiter(content, object, count).reshape(shape)
    return np.frombuffer(content, dtype).reshape(shape, order=order).astype(dtype.newbyteorder("="), copy=False)


def _from_buffer(content: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> np.ndarray | Unknown:
    array = _array(content, dtype, shape, "F" if order == "F" else "C")
    return array.transpose(axes) if order == "K" and isinstance(array, np.ndarray) else array


def _function(code: object, slots: dict[str, Any]) -> Function:
    cells = slots.get("__closure__") or ()
    closure = tuple(cell.args[0] if isinstance(cell, Instance) and cell.args else _CYCLE for cell in cells)
    return Function(
        _function_name(slots.get("__qualname__")),
        code.args if isinstance(code, Instance) else (),
        closure,
        dict(slots.get("__globals__") or {}),
        tuple(slots.get("__defaults__") or ()),
    )


def _old_function(code: object, state: dict[str, Any]) -> Function:
    """cloudpickle's form before 1.5, on Python 3.7 and older."""
    return Function(
        _function_name(state.get("qualname") or state.get("name")),
        code.args if isinstance(code, Instance) else (),
        tuple(state.get("closure_values") or ()),
        dict(state.get("globals") or {}),
        tuple(state.get("defaults") or ()),
    )


def _function_name(name: object) -> str:
    return name[:200] if isinstance(name, str) else "<function>"

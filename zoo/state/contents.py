"""State that is not made of Python objects: the numbers of arrays and tensors, random generators, and positions."""

import gc
import io
import itertools
import json
import os
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import GeneratorType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
import xxhash

from zoo.agents.global_state import capture_generators
from zoo.envs.families import mujoco
from zoo.state import tables

RANDOM_GENERATORS = (np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random, torch.Generator)
_LARGEST_LOG = 16 * 2**20  # bytes
_MOST_ADVANCES = 2_000_000  # of a generator, to find its position


class LostError(Exception):
    """A value can't be brought back. The reason follows its name in a sentence."""

    def __init__(self, reason: str = "can't be saved") -> None:
        super().__init__(reason)


@dataclass(frozen=True)
class Unreadable:
    """Stands for content that can only be compared."""

    digest: str


@dataclass(eq=False, slots=True)
class Content:
    part: Any
    _digest: str | None = None

    @property
    def digest(self) -> str:
        self._digest = self._digest or digest_of(self.part)
        return self._digest

    def frozen(self, is_copied: bool) -> "Content":
        """As it is now: a copy, or only the digest."""
        return Content(self.part.copy("K") if is_copied else Unreadable(self.digest), self.digest)


@dataclass(frozen=True)
class Access:
    read: Callable[[Any], dict[str, Any]]
    write: Callable[[Any, str, Any], None]
    is_whole: bool = True  # the object has no other state


def is_numeric(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcmM" or (
        bool(dtype.names) and all(is_numeric(dtype[name].base) for name in dtype.names or ())
    )


def raw_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest_of(value: Any) -> str:
    """Equal for equal data, in any process."""
    digest = xxhash.xxh3_64()
    for piece in _pieces(value, depth=20):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        value = tensor_numbers(value)
    if isinstance(value, np.ndarray) and is_numeric(value.dtype):
        yield f"{value.dtype.str}{value.shape}".encode()
        rows = max(1, 2**24 * len(value) // value.nbytes) if value.nbytes > 2**24 else 0  # copy little at a time
        for part in (value[start : start + rows] for start in range(0, len(value), rows)) if rows else [value]:
            yield raw_bytes(part)
    elif value is None or isinstance(value, int | float | str | bytes | range | np.generic | Unreadable):
        yield ascii(value).encode()
    elif isinstance(value, np.ndarray):
        yield repr(value.tolist()).encode(errors="replace")
    else:
        yield type(value).__name__.encode()
        for part in _parts_to_digest(value) if depth else ():
            yield from _pieces(part, depth - 1)


def _parts_to_digest(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return value.items() if isinstance(value, dict) else value
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, RANDOM_GENERATORS):
        return read_generator(value).values()
    if tables.is_table(type(value)):
        return tables.arrays_of(value)
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        stack = [part for part in gc.get_referents(value) if isinstance(part, Iterator)]  # of its `for` loops
        return [frame.f_lasti, [*map(_in_outline, frame.f_locals.values())], stack] if frame else []
    if isinstance(value, Iterator):
        with suppress(TypeError), warnings.catch_warnings(action="ignore"):
            _, arguments, *state = cast(tuple[Any, ...], value.__reduce__())
            return [*map(_in_outline, [*arguments, *(state[0] if state and type(state[0]) is tuple else state)])]
    return []


def _in_outline(value: Any) -> Any:
    """What an iterator goes over is the state of something else."""
    return len(value) if isinstance(value, list | dict | set) or tables.is_table(type(value)) else value


def tensor_numbers(tensor: torch.Tensor) -> np.ndarray:
    """A view where the tensor is on the CPU. NumPy lacks bfloat16, so that is read as integers."""
    data = tensor.detach().cpu()
    return (data.view(torch.int16) if data.dtype is torch.bfloat16 else data).numpy()


def _write_tensor(tensor: torch.Tensor, _name: str, numbers: np.ndarray) -> None:
    data = torch.from_numpy(numbers.copy())
    data = data.view(torch.bfloat16) if tensor.dtype is torch.bfloat16 else data
    if (data.shape, data.dtype) == (tensor.shape, tensor.dtype) and 0 not in tensor.stride():
        tensor.data.copy_(data)
    else:
        tensor.data = data.to(tensor.device)


def _read_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)
    return {"numbers": tensor_numbers(tensor)} if is_dense else _read_pickle(tensor)


def _write_array(array: np.ndarray, _name: str, numbers: np.ndarray) -> None:
    if (array.shape, array.dtype) != (numbers.shape, numbers.dtype):
        raise LostError
    if array.flags.writeable:
        array[...] = numbers


def read_generator(generator: Any) -> dict[str, np.ndarray]:
    if isinstance(generator, torch.Generator):
        return {"state": generator.get_state().numpy()}
    if isinstance(generator, random.Random):
        state: Any = generator.getstate()
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = getattr(generator, "bit_generator", generator).state
    return {"state": np.frombuffer(json.dumps(state, default=np.ndarray.tolist).encode(), np.uint8)}


def write_generator(generator: Any, _name: str, numbers: np.ndarray) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(numbers))
        return
    state = json.loads(numbers.tobytes())
    if isinstance(generator, random.Random):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def _position(generator: Iterator[Any]) -> np.ndarray:
    return np.array(int(digest_of(generator), 16), np.uint64)


def _advance(generator: Iterator[Any], _name: str, position: np.ndarray) -> None:
    """A generator's frame can't be set, so it runs on until its variables and its place in the code are the same."""
    if _position(generator) == position:
        return
    shared = digest_of(capture_generators())
    for count, _ in enumerate(itertools.chain(itertools.islice(generator, _MOST_ADVANCES), [None])):
        if _position(generator) == position:
            return
        if count == 1000 and digest_of(capture_generators()) != shared:  # its variables will never be the same
            break
    raise LostError("is a generator that can't be run to where it was")


def _read_file(file: io.IOBase) -> dict[str, Any]:
    try:
        return {} if file.closed else {"position": np.array(file.tell())}
    except OSError:  # a pipe, or text that is read with `next`
        return {"position": Unreadable("unknown")}


def is_rewritten(file: Any) -> bool:
    """Whether it is a log that each run of the script empties, as a Monitor's is. Callbacks may read such a log."""
    name, mode = getattr(file, "name", None), getattr(file, "mode", "")
    if not (isinstance(name, str | Path) and isinstance(mode, str) and "w" in mode and Path(name).is_file()):
        return False
    return not file.closed and os.path.samestat(os.fstat(file.fileno()), Path(name).stat())


def written_lines(file: Any) -> list[bytes] | None:
    file.flush()
    path = Path(file.name)
    return path.read_bytes().splitlines(keepends=True) if path.stat().st_size <= _LARGEST_LOG else None


def rewrite(file: Any, lines: list[bytes]) -> None:
    if is_rewritten(file) and written_lines(file) != lines:
        file.seek(0)
        file.truncate()
        getattr(file, "buffer", file).write(b"".join(lines))
        file.flush()


def _read_pickle(value: Any) -> dict[str, Unreadable]:
    """The pickle is never stored."""
    digest = xxhash.xxh3_64()
    with suppress(Exception):  # an object's own __reduce__ can raise anything
        pickler = pickle.Pickler(SimpleNamespace(write=digest.update), protocol=4)
        pickler.fast = True  # equal values give equal bytes, whichever of their parts are the same object
        pickler.dump(value)
    return {"pickle": Unreadable(digest.hexdigest())}


def _refuse(*_: Any) -> None:
    raise LostError


PICKLE = Access(_read_pickle, _refuse)
STATE_DICT = Access(
    lambda holder: {"state_dict": holder.state_dict()}, lambda holder, _, state: holder.load_state_dict(state), False
)
_ACCESS: dict[Any, Access] = {
    np.ndarray: Access(lambda array: {"numbers": np.asarray(array)}, _write_array, is_whole=False),
    torch.Tensor: Access(_read_tensor, _write_tensor, is_whole=False),
    random.SystemRandom: Access(lambda _: {}, _refuse),
    RANDOM_GENERATORS: Access(read_generator, write_generator),
    GeneratorType: Access(lambda generator: {"position": _position(generator)}, _advance),
    io.IOBase: Access(_read_file, lambda file, _, position: file.seek(int(position))),
}


def access_for(kind: type) -> Access | None:
    if tables.is_table(kind):
        return Access(lambda table: {"table": table.copy(deep=False)}, lambda table, _, new: tables.become(table, new))
    if mujoco.has_fields(kind):
        return Access(mujoco.read_fields, mujoco.write_field)
    return next((access for base, access in _ACCESS.items() if issubclass(kind, base)), None)

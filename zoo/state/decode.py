"""From a document of `encode` to live values. Nothing is imported, and only the builders in `values` are called."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np

from zoo.state import code, slots, tables
from zoo.state.contents import Content, LostError, Unreadable, digest_of, is_numeric
from zoo.state.encode import CLOCK, SETUP
from zoo.state.packing import Private, loaded
from zoo.state.slots import ABSENT, ORDER, Discard, Items, Nature
from zoo.state.values import BUILDERS, DATA_BUILDERS, call_for_value
from zoo.state.walk import Node, Walk, texts_in

_DATA_MODULES = ("builtins", "collections")


class QuietlyLostError(LostError):
    """Nothing that training depends on is missing for it."""


class Decoder:
    """Each method takes `live`, what stands in the value's place now. It lends whatever the document lacks."""

    def __init__(self, document: dict[str, Any], walk: Walk, *, only_data: bool = False) -> None:
        self.records: list[dict[str, Any]] = document["records"]
        self._document, self._walk, self._only_data = document, walk, only_data
        self._texts = document["texts"].texts if isinstance(document["texts"], Private) else document["texts"]
        self.objects: dict[int, Any] = {}  # by the indices of their records
        self.left_alone: set[tuple[int, int]] = set()  # the slots that keep their live values: record and rank
        self.keeps_setup: Callable[[Any], bool] = lambda _: False  # given the live value
        self.discarded: list[str] = []  # the types of the outputs that this process has not opened
        self.advances = True  # generators, which can't go back
        self.found: dict[int, Node] = {}
        for index, record in enumerate(self.records):
            if "path" in record:
                parent, label = record["path"]
                siblings = walk.roots if parent is None else self.found[parent].children if parent in self.found else {}
                if (node := siblings.get(label)) and type(node.value).__name__ == record["type"]:
                    self.found[index] = node

    def value(self, encoded: Any, live: Any = ABSENT) -> Any:
        match encoded:
            case ["object", int(index)]:
                return self.objects[index] if index in self.objects else self._object(index, live)
            case ["text", int(index)]:
                return self.text(index)
            case ["scalar", str(kind), item] if np.dtype(kind).type in slots.ATOMS:
                return np.dtype(kind).type(item)
            case ["tuple", items]:
                return tuple(self._members(items, live if isinstance(live, tuple) else ()))
            case ["bytes", text]:
                return self.value(text).encode("latin-1")
            case ["numbers", digest]:
                return self._numbers(*self._document["arrays"][digest])
            case ["absent"]:
                return ABSENT
            case list() | dict():
                raise ValueError(f"a value is malformed: {encoded!r:.60}")
        return encoded

    def key(self, encoded: Any) -> Any:
        return encoded if isinstance(encoded, str) else (self.value(encoded[1]),)

    def text(self, index: int) -> str:
        if self._texts is not None:
            return str(self._texts[index])
        match self._document["origins"][index]:
            case [record, label, length] if record in self.found:
                if len(text := dict(texts_in(self.found[record])).get(label, "")) == length:
                    return text
        raise LostError("is text, which stayed on the machine that saved it")

    def _members(self, items: list[Any], live: Any, start: int = 0) -> list[Any]:
        last = len(live) - 1
        return [
            self.value(item, live[min(index, last)] if live else ABSENT) if type(item) is list else item
            for index, item in enumerate(items, start)
        ]

    def _numbers(self, description: Any, shape: list[int], place: Any) -> np.ndarray:
        if not is_numeric(dtype := np.lib.format.descr_to_dtype(description)):
            raise ValueError(f"an array is of {dtype}")
        if place is None:
            return np.zeros(shape, dtype)
        if isinstance(place, int):
            shared = self._document["shared"] = loaded(self._document["shared"])
            place = shared[place : place + math.prod(shape) * dtype.itemsize]
        return np.frombuffer(loaded(place), dtype).reshape(shape)

    def _object(self, index: int, live: Any) -> Any:
        record, before = self.records[index], len(self.objects)
        if "path" in record:
            if index not in self.found:
                raise LostError("is an object that the script no longer has in the same place")
            return self.found[index].value
        is_alike = live is not ABSENT and type(live).__name__ == record["type"]
        is_alike |= record["type"] == "Discard" and slots.nature_of(live) is Nature.OUTPUT
        try:
            made = self._make(record, live if is_alike else ABSENT)
            if index not in self.objects:  # a part of it may have led back to it
                self.objects[index] = made
                like = slots.read(live) if is_alike and record.get("slots") else {}
                for rank in range(0 if type(made) is Discard else len(record.get("slots", ()))):
                    with suppress(LostError) if record.get("borrow") == "output" else nullcontext():
                        self.write_slot(index, rank, made, like, {})
        except LostError:
            while len(self.objects) > before:
                self.objects.popitem()
            raise
        return self.objects[index]

    def _make(self, record: dict[str, Any], alike: Any) -> Any:
        if "name" in record:
            return self._named(*record["name"])
        if "borrow" in record:
            if alike is not ABSENT:
                return alike
            if record["borrow"] == "output":
                self.discarded.append(record["type"])
                return Discard()
            if record["borrow"] == "fixed" and record["type"] not in ("function", "method", "type", "EnumType"):
                return None  # such as the logger of a model's copy
            raise (QuietlyLostError if record["borrow"] == "simulator" else LostError)("can't be saved")
        name, *encoded = record["call"]
        arguments = self._members(encoded, _arguments_of(name, alike))
        if name == "function":
            module, qualified, rank = arguments[0]
            arguments[0] = next(iter(self._walk.codes_named(module, qualified)[rank:]), None)
        builder: Any = (DATA_BUILDERS if self._only_data else BUILDERS)[name]
        try:
            made = builder(*arguments)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise LostError("can't be built again") from error
        if "digest" in record and digest_of(made) != record["digest"]:
            raise LostError("can't be built again")
        return made

    def _named(self, module: str, name: str) -> Any:
        found = code.look_up(module, name)
        is_data = module in _DATA_MODULES or (isinstance(found, type) and slots.is_value_type(found))
        if (
            found is None
            or not code.is_admitted(module, name, self._walk.packages)
            or (self._only_data and not is_data)
        ):
            raise LostError(f"needs {module}.{name}, which the script doesn't have")
        if code.module_name(getattr(found, "__module__", None) or module) != module and module not in (
            "numpy",
            "torch",
        ):
            raise LostError(f"needs {module}.{name}, which is only imported there")
        return found

    def write_slot(self, index: int, rank: int, holder: Any, live: Mapping[Any, Any], built: Mapping[Any, Any]) -> None:
        """`live` has the slots that stand in the holder's place now, and `built` those that the walk found in it."""
        encoded_key, encoded, *marks = self.records[index]["slots"][rank]
        key = self.key(encoded_key)
        now = live.get(key, ABSENT)
        keeps = CLOCK in marks or (SETUP in marks and self.keeps_setup(now))
        if keeps and now is not ABSENT and now is not None:
            self.left_alone.add((index, rank))
            slots.write(holder, key, now)
            return
        match encoded:
            case ["items", int(start), items]:
                if key != ORDER and start > len(built.get(key, ())):
                    raise LostError("has fewer members at the start than it had")
                value = [*built.get(key, ())[:start], *self._members(items, now if type(now) is Items else (), start)]
            case ["unreadable", digest]:
                if type(now) is not Content or now.part != Unreadable(digest) or digest == "unknown":
                    raise LostError("can't be saved")
                return
            case ["numbers", digest] if type(now) is Content and now.digest == digest and live is built:
                return
            case _ if self.records[index]["type"] == "generator" and not self.advances:
                return
            case _:
                try:
                    value = self.value(encoded, now.part if type(now) is Content else now)
                except LostError:
                    if SETUP in marks:  # each start sets it
                        self.left_alone.add((index, rank))
                        return
                    raise
        slots.write(holder, key, value)


def _arguments_of(builder: str, live: Any) -> list[Any]:
    """Those that would make `live`."""
    if live is ABSENT or tables.is_pandas(type(live)):
        return []
    if builder == "function":
        return [ABSENT, *(live.__closure__ or ())]
    if builder in ("instance", "member"):
        return [type(live)]
    call = call_for_value(live) if slots.nature_of(live) is Nature.VALUE else None
    return call[1] if call else []

"""Noticing that something has changed which a decision, or a recorded plan, depends on."""

from collections.abc import Iterable
from itertools import chain, repeat
from operator import contains, getitem, is_
from types import FunctionType
from typing import Any


class Snapshot:
    """Remembers what is read through it. `holds` may run at every step, so none of its loops is Python's."""

    def __init__(self, whole: "Snapshot | None" = None) -> None:
        self.whole = whole or self  # the one that this is a part of
        self._seen: set[tuple[int, object]] = set()
        self._owners: list[object] = []
        self._names: list[str] = []
        self._attributes: list[object] = []
        self._dicts: list[dict[Any, Any]] = []
        self._keys: list[object] = []
        self._entries: list[object] = []
        self._lacking: list[dict[Any, Any]] = []
        self._absent_keys: list[object] = []
        self._collections: list[Iterable[object]] = []
        self._members: list[object] = []

    def _is_new(self, owner: object, key: object) -> bool:
        known = len(self._seen)
        self._seen.add((id(owner), key))
        return len(self._seen) > known

    def attribute(self, owner: object, name: str) -> Any:
        """`owner.name`, or None. It has to stay equal."""
        value = getattr(owner, name, None)
        if self._is_new(owner, name):
            self._owners.append(owner)
            self._names.append(name)
            self._attributes.append(value)
        return value

    def class_attribute(self, kind: type, name: str) -> None:
        definer = next(base for base in kind.__mro__ if name in vars(base))
        if isinstance(vars(definer)[name], FunctionType | staticmethod | property):
            self.attribute(kind, name)
        elif self._is_new(definer, None):  # another descriptor may give something new each time
            self.members(vars(definer).values())

    def entries(self, mapping: dict[Any, Any], keys: Iterable[object]) -> None:
        """Each of these keys has to keep the very same value, or stay absent."""
        for key in keys:
            if not self._is_new(mapping, key):
                continue
            if key in mapping:
                self._dicts.append(mapping)
                self._keys.append(key)
                self._entries.append(mapping[key])
            else:
                self._lacking.append(mapping)
                self._absent_keys.append(key)

    def members(self, collection: Iterable[object]) -> None:
        """A list, a set or a view of a dict has to keep the very same members."""
        self._collections.append(collection)
        self._members += collection

    def holds(self) -> bool:
        members = [*chain.from_iterable(self._collections)]
        try:
            return (
                len(members) == len(self._members)
                and all(map(is_, members, self._members))
                and all(map(is_, map(getitem, self._dicts, self._keys), self._entries))
                and not any(map(contains, self._lacking, self._absent_keys))
                and [*map(getattr, self._owners, self._names, repeat(None))] == self._attributes
            )
        except (KeyError, ValueError, RuntimeError):  # an entry is gone, or an attribute is now an array or a tensor
            return False


class ModelSnapshot(Snapshot):
    """What acting and storing a step depend on goes in `per_step`, which is smaller and is checked more often."""

    def __init__(self) -> None:
        super().__init__()
        self.per_step = Snapshot(whole=self)
        self.derived: dict[object, Any] = {}  # a cache for results that depend on nothing else

    def _is_new(self, owner: object, key: object) -> bool:
        return (id(owner), key) not in self.per_step._seen and super()._is_new(owner, key)

    def holds(self) -> bool:
        return self.per_step.holds() and super().holds()

"""Finding every object that is reachable from some roots, each with a path that another process can follow."""

import functools
import io
import math
import re
import types
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from zoo.envs.layers import base_of
from zoo.state import code, slots
from zoo.state.contents import Content
from zoo.state.slots import ABSENT, ITEMS, ORDER, OWNERS, Items, Nature, Variable, is_atom
from zoo.state.values import call_for_value, is_iterator
from zoo.stock.audit import nested_code

_NAME = re.compile(r"(?!/)([A-Za-z]{0,24}\d{0,3}[._/]){0,12}[A-Za-z]{0,24}\d{0,3}")
_COPIED_BYTES = 2**20  # an array up to this size is copied, so that a replay's change to it can be taken back
_DICTS = (dict, OrderedDict)
_HOLDING_CODE = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, functools.partial, property)


@functools.lru_cache(4096)
def is_name(text: str) -> bool:
    """Whether a dict's key reads like the name of a field, and so is no data of the user's."""
    return bool(_NAME.fullmatch(text))


@dataclass(eq=False, slots=True)
class Node:
    value: Any
    parent: "Node | None"
    label: str  # under which the parent holds it
    nature: Nature
    slots: dict[Any, Any] = field(default_factory=dict)  # as they were when it was found
    children: dict[str, "Node"] = field(default_factory=dict)

    def is_a(self, kinds: Any) -> bool:
        """`isinstance` would ask a proxy for its class."""
        return issubclass(type(self.value), kinds)

    def ancestry(self) -> Iterator["Node"]:
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    def name(self, *labels: str) -> str:
        """As the user would say it: `Walk's config.wind`, or `the global LEVEL`."""
        path = [label for label in labels if label and label[0] not in "=["]
        for node in self.ancestry():
            if node.is_a(Variable | types.CellType):
                kind = "global" if node.is_a(Variable) else "variable"
                return f"the {kind} {'.'.join([node.label, *path[1:]])}"
            if node.is_a((type, *OWNERS)) or node.parent is None:
                owner = getattr(node.value, "__name__", None) if callable(node.value) else None
                owner = owner or type(node.value).__name__
                return f"{owner}'s {'.'.join(path)}" if path else owner
            path.insert(0, node.label)
        raise AssertionError

    @property
    def is_in_env(self) -> bool:
        """Whether an env that trains holds it."""
        nodes = list(self.ancestry())
        return not nodes[-1].label.startswith("callback") and any(_simulates(node.value) for node in nodes)

    def needs_no_note(self, label: str = "") -> bool:
        """A `state_dict()` answers for all of its object, and SB3 fills a callback's `locals` again at each step."""
        if self.is_a(io.IOBase) and label == ITEMS:  # the lines of a log
            return True
        for node in self.ancestry():
            is_owner = node.is_a(OWNERS)
            if slots.is_stateful(node.value) and not type(node.value).state_dict.__module__.startswith("torch."):
                return True
            if is_owner:
                return node.is_a(BaseCallback) and label in ("locals", "globals")
            label = node.label
        return False


def label_of(key: Any, rank: int = 0) -> str:
    """Of a slot. A key that is data goes by its place in the dict."""
    if type(key) is not tuple:
        return str(key)
    return str(key[0]) if type(key[0]) is int or (type(key[0]) is str and is_name(key[0])) else f"#{rank}"


class Walk:
    """`apart` are objects whose state is kept elsewhere: they can be referred to, but are not looked into."""

    def __init__(self, roots: Mapping[str, Any], apart: Collection[Any] = ()) -> None:
        self.nodes: dict[int, Node] = {}
        self.roots: dict[str, Node] = {}
        self.iterators: list[tuple[Node, Any]] = []  # the slots that hold one, which are saved whatever it has done
        self.by_value: set[int] = set()  # those iterators, and the values that hold them
        self._apart = {id(each): each for each in apart}
        self._variables: dict[tuple[int, str], Variable] = {}
        self._room: float = 64 * _COPIED_BYTES
        self.set_roots(roots)

    def set_roots(self, roots: Mapping[str, Any]) -> None:
        """A root that stays keeps what is known of it."""
        self.roots = {label: node for label, node in self.roots.items() if roots.get(label) is node.value}
        if self.nodes:
            kept = set(self.roots.values())
            self.nodes = {key: node for key, node in self.nodes.items() if list(node.ancestry())[-1] in kept}
        for label, root in roots.items():
            waiting = deque[Node]()
            self.roots[label] = self._find(root, None, label, waiting)
            while waiting:
                node = waiting.popleft()
                try:
                    self._look_into(node, waiting)
                except Exception:  # a proxy, or a method of the user's such as __repr__, can raise anything
                    node.nature, node.slots = Nature.OPAQUE, {}
        for node in [node for node in self.nodes.values() if node.is_a(np.ndarray)]:
            if isinstance(base := node.value.base, np.ndarray):  # so that a later view of it can be saved as one
                anchor = Node(base, node, "base", Nature.FIXED)
                node.children["base"] = self.nodes.setdefault(id(base), anchor)

    def _find(self, value: Any, parent: Node | None, label: str, waiting: deque[Node]) -> Node:
        if (node := self.nodes.get(id(value))) is None:
            is_empty = type(value) in _DICTS and not value  # as a dozen are in each of torch's modules
            nature = (
                Nature.FIXED if id(value) in self._apart else Nature.MUTABLE if is_empty else slots.nature_of(value)
            )
            node = self.nodes[id(value)] = Node(value, parent, label, nature)
            if not is_empty and (nature is Nature.MUTABLE or nature is Nature.VALUE):
                waiting.append(node)
        return node

    def _look_into(self, node: Node, waiting: deque[Node]) -> None:
        found: list[tuple[str, Any, Any]] = []
        if node.nature is Nature.MUTABLE:
            node.slots = slots.read(node.value)
        for rank, (key, value) in enumerate(node.slots.items()):
            if type(value) is Content:
                size = value.part.nbytes if isinstance(value.part, np.ndarray) else math.inf
                is_copied = size <= min(_COPIED_BYTES, self._room)
                self._room -= size if is_copied else 0
                node.slots[key] = value.frozen(is_copied)
            elif type(value) is Items:
                if not slots.ATOMS.issuperset(map(type, value)):
                    prefix = "key " * (key == ORDER)
                    found += [(f"{prefix}{index}", key, item) for index, item in enumerate(value) if not is_atom(item)]
            elif not is_atom(value):
                found.append((label_of(key, rank), key, value))
        found += [(label, None, value) for label, value in self._links(node.value) if not is_atom(value)]
        for label, key, value in found:
            child = node.children[label] = self._find(value, node, label, waiting)
            if child.nature is Nature.VALUE and is_iterator(type(value)):
                self._note_iterator(child, node, key)

    def _note_iterator(self, child: Node, holder: Node | None, key: Any) -> None:
        self.by_value.add(id(child.value))
        if holder and key is not None:
            self.iterators.append((holder, key))
        elif holder and holder.parent and holder.nature is Nature.VALUE:
            held = (key for key, value in holder.parent.slots.items() if _holds(value, holder.value))
            self._note_iterator(holder, holder.parent, next(held, None))

    def _links(self, value: Any) -> Iterator[tuple[str, Any]]:
        """What an object leads to for good, beside its slots."""
        kind: Any = type(value)
        if isinstance(value, type):
            yield from ((f"base {base.__name__}", base) for base in value.__bases__)
        elif kind is types.FunctionType:
            yield from zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            if code.is_users_module(code.home_of(value)):
                for label, namespace, name in code.named_globals(value):
                    yield label, self._variables.setdefault((id(namespace), name), Variable(namespace, name))
        elif kind is types.GeneratorType:
            yield from value.gi_frame.f_locals.items() if value.gi_frame else ()
        elif isinstance(value, tuple | frozenset):
            members = value if isinstance(value, tuple) else slots.in_fixed_order(value)
            yield from ((str(index), member) for index, member in enumerate(members))
        elif isinstance(value, (*_HOLDING_CODE, staticmethod, classmethod)) or is_iterator(kind):
            _, arguments = call_for_value(value) or ("", [])
            yield from ((f"part {index}", each) for index, each in enumerate(arguments) if not isinstance(each, str))
        if _is_users_class(kind):
            yield "__class__", kind

    def known(self, value: Any) -> Node | None:
        return None if id(value) in self.by_value else self.nodes.get(id(value))

    def is_apart(self, value: Any) -> bool:
        return id(value) in self._apart

    def set_apart(self, values: Collection[Any]) -> None:
        self._apart |= {id(each): each for each in values}

    def changes(self, *, tensors: bool = True) -> Iterator[tuple[Node, dict[Any, Any], list[Any]]]:
        """For each mutable object: its slots as they are now, and the keys of those that have changed."""
        for node in self.nodes.values():
            value, before = node.value, node.slots
            if node.nature is not Nature.MUTABLE or (type(value) in _DICTS and not (value or before)):
                continue
            if tensors or not isinstance(value, torch.Tensor):
                now = slots.read(value)
                others = (key for key, value in now.items() if before.get(key, ABSENT) is not value)
                changed = [key for key in others if not slots.same(before.get(key, ABSENT), now[key])]
                yield node, now, [key for key in before if key not in now] + changed

    def holds_opaque(self, value: Any) -> bool:
        """Whether a value that is new since the walk holds something whose state can't be read."""
        waiting, seen = [value], {}
        while waiting:
            if is_atom(value := waiting.pop()) or id(value) in self.nodes or id(value) in seen or value is ABSENT:
                continue
            seen[id(value)] = value
            if issubclass(type(value), Items | tuple):
                waiting += value
            elif (nature := slots.nature_of(value)) in (Nature.OPAQUE, Nature.SIMULATOR):
                return True
            elif nature is Nature.MUTABLE and not isinstance(value, type | types.FunctionType):
                waiting += slots.read(value).values()
        return False

    @functools.cached_property
    def packages(self) -> set[str]:
        """The libraries that the script's envs, callbacks and networks come from, bar the frameworks."""
        kinds = {type(node.value) for node in self.nodes.values()}
        return {code.package_of(base) for kind in kinds for base in kind.__mro__ if issubclass(base, OWNERS)} - {
            *code.FRAMEWORKS
        }

    def codes_named(self, module: str, name: str) -> list[tuple[types.CodeType, dict[str, Any]]]:
        """The code that is written under a qualified name, such as a method's lambdas, each with its globals."""
        outer = [node.value for node in self.nodes.values() if type(node.value) is types.FunctionType]
        if code.is_admitted(module, name, self.packages):
            outer.append(code.look_up(module, name.partition(".<locals>")[0]))
        found = {
            part: function.__globals__
            for function in outer
            if type(function) is types.FunctionType
            and name.startswith(function.__code__.co_qualname)
            and code.home_of(function) == module
            for part in nested_code(function.__code__)
            if part.co_qualname == name
        }
        return sorted(found.items(), key=lambda pair: pair[0].co_firstlineno)


def texts_in(node: Node) -> Iterator[tuple[str, str]]:
    """The text that an object held when it was found, or that a function's code spells out, each under a label."""
    found = enumerate(node.slots.items())
    held = [(label_of(key, rank), value) for rank, (key, value) in found if type(value) in (str, tuple, Items)]
    if type(node.value) is types.FunctionType:
        held.append(("code", Items(code.literals(node.value))))
    for label, value in held:
        if type(value) is str:
            yield label, value
        elif type(value) in (Items, tuple) and str in set(map(type, value)):
            yield from ((f"{label} {index}", item) for index, item in enumerate(value) if type(item) is str)


def _simulates(value: Any) -> bool:
    """Whether it is an env, or a vector env that does more than step envs or wrap another."""
    if issubclass(type(value), VecEnv):
        return base_of(value) is value and not isinstance(value, DummyVecEnv | SubprocVecEnv)
    return issubclass(type(value), gym.Env | gym.vector.VectorEnv)


def _holds(slot: Any, value: Any) -> bool:
    return slot is value or (type(slot) is Items and any(item is value for item in slot))


@functools.lru_cache(4096)
def _is_users_class(kind: Any) -> bool:
    return code.is_users_module(kind.__module__) and kind.__module__ != "builtins"

"""All that training changes in the objects that a script has built: saving it, and putting it back in place.

What training leaves alone, such as a setting or a data set, is neither saved nor overwritten.
"""

import io
import os
import time
import types
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.monitor import Monitor, ResultsWriter
from stable_baselines3.common.vec_env import VecMonitor

from zoo.state import slots
from zoo.state.contents import RANDOM_GENERATORS, Content, LostError, Unreadable, digest_of
from zoo.state.decode import Decoder, QuietlyLostError
from zoo.state.encode import CLOCK, Atoms, Encoder
from zoo.state.slots import ABSENT, ITEMS, ORDER, Items, Nature
from zoo.state.walk import Node, Walk, label_of

_MOST_CONSTANTS = 500  # that are compared
_SMALL_NETWORKS = 4_000_000  # weights
Slot = tuple[int, Any]  # an object's id, and a key


@dataclass
class Report:
    """What a restore left other than it was, by name."""

    lost: dict[str, str] = field(default_factory=dict)  # training had changed it; with why it is not back
    edited: list[str] = field(default_factory=list)  # the script builds it differently now
    redrawn: list[str] = field(default_factory=list)  # likewise, and it may be random, as an array may
    discarded: list[str] = field(default_factory=list)  # the types of outputs that training had opened
    emptied: list[str] = field(default_factory=list)  # the logs whose earlier lines are not back

    def __or__(self, other: "Report") -> "Report":
        return Report(
            self.lost | other.lost,
            self.edited + other.edited,
            self.redrawn + other.redrawn,
            self.discarded + other.discarded,
            self.emptied + other.emptied,
        )


@dataclass(frozen=True)
class Circumstances:
    """Of a restore."""

    has_started: bool = False  # the callbacks have, so that what they set up as they did is this process's
    is_extended: bool = False  # the round has another number of steps now
    is_last: bool = True  # no replay follows


class Objects:
    """Follows what is reachable from `roots`, from now on.

    :param apart: Objects whose state is saved elsewhere.
    :param always: Tensors to save even if they never change, since a model without a seed draws them anew each time.
    :param compared: The envs whose settings are compared with those of the run that saved them.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        apart: Collection[Any] = (),
        always: Collection[Any] = (),
        compared: Collection[Any] = (),
        is_first_round: bool = True,
    ) -> None:
        self._walk = Walk(roots, apart)
        self._always, self._compared = set(map(id, always)), _settings_of(self._walk, compared)
        self._is_first_round, self._scratch = is_first_round, _scratch_space(self._walk)
        parameters = [node.value for node in self._walk.nodes.values() if node.is_a(torch.nn.Parameter)]
        others = [each for each in parameters if id(each) not in self._always]
        if is_first_round and sum(each.numel() for each in others) <= _SMALL_NETWORKS:  # such as RND's random target
            self._always.update(map(id, others))
        self._restored: dict[Slot, int] = {}  # these stay saved, a container's members from this index on
        self._spared: set[Slot] | None = None  # a restore doesn't take these back
        self._interrupted: set[Slot] = set()
        self._at_start: Atoms = {}
        self._built_at_start: dict[int, Any] = {}
        self._edits: list[tuple[Node, Any, Any]] = []
        self.unsavable: dict[str, str] = {}  # as of the last capture: names, with their types

    def set_apart(self, values: Collection[Any]) -> None:
        self._walk.set_apart(values)

    def mark_start(self) -> None:
        """The callbacks have started. What they set up then, they set up again in a later process."""
        encoder = Encoder(self._walk)
        for node, now, changed in self._walk.changes(tensors=False):
            for key in changed:
                if not issubclass(type(value := now.get(key)), Content | torch.Tensor):
                    encoder.slot(node, key, value)
        encoder.drain()
        self._at_start, self._built_at_start = encoder.atoms, {id(node.value): node.value for node in encoder.borrowed}

    def mark_interruption(self) -> None:
        """Training has stopped short. Whatever changes from now on is the user's doing."""
        self._interrupted = self._changed_slots() - (self._spared or set())

    def go_on(self, roots: Mapping[str, Any]) -> None:
        """After an interruption, with the same objects or with other callbacks."""
        self._walk.set_roots(roots)
        self._spared = self._changed_slots() - self._interrupted

    def _changed_slots(self) -> set[Slot]:
        return {(id(node.value), key) for node, _, changed in self._walk.changes() for key in changed}

    def capture(self) -> dict[str, Any]:
        encoder = Encoder(self._walk, self._at_start)
        constants = self._encode_changes(encoder)
        monitors = [node for node in self._walk.nodes.values() if node.is_a((Monitor, VecMonitor))]
        ages = [[encoder.index_of(node), time.time() - node.value.t_start] for node in monitors]
        document = encoder.document(constants=constants, monitor_ages=ages)
        unread = [node for node in self._walk.nodes.values() if node.nature in (Nature.OPAQUE, Nature.SIMULATOR)]
        unread += [node for node in encoder.borrowed if self._is_unsavable(node)]
        unread += [node for node in encoder.unreadable if self._walk.known(node.value)]
        unread = [node for node in unread if not (node.parent and node.parent.needs_no_note(node.label))]
        self.unsavable = {
            node.parent.name(node.label): type(node.value).__name__
            for node in unread
            if node.parent and node.nature is not Nature.SIMULATOR
        }
        in_envs = [node for node in (*unread, *encoder.borrowed) if node.nature in (Nature.OPAQUE, Nature.SIMULATOR)]
        hidden = [node.parent.name(node.label) for node in in_envs if node.parent and node.is_in_env]
        return document | {"hidden": hidden[:1]}

    def _is_unsavable(self, node: Node) -> bool:
        if node.nature in (Nature.FIXED, Nature.OUTPUT) or (
            node.is_a(io.IOBase) and "w" in getattr(node.value, "mode", "")
        ):
            return False
        return node.nature in (Nature.OPAQUE, Nature.SIMULATOR) or id(node.value) not in self._built_at_start

    @property
    def has_generators_in_env(self) -> bool:
        return any(type(node.value) is types.GeneratorType and node.is_in_env for node in self._walk.nodes.values())

    def _encode_changes(self, encoder: Encoder) -> list[Any]:
        """Return the constants that are worth comparing."""
        starts = self._restored | {(id(node.value), key): 0 for node, key in self._walk.iterators}
        by_object: dict[int, list[Any]] = {}
        for identity, key in starts:
            by_object.setdefault(identity, []).append(key)
        constants: list[Any] = []
        replaced: set[Node | None] = set()  # an array that training has replaced was state, and no setting
        for node, now, changed in self._walk.changes():
            identity = id(node.value)
            replaced.update(node.children.get(label_of(key)) for key in changed)
            if identity in self._always or node.is_a(RANDOM_GENERATORS):
                changed += [key for key, value in now.items() if type(value) is Content]
            if keys := dict.fromkeys([*changed, *by_object.get(identity, ())]):
                stored = []
                for key in sorted(keys, key=lambda key: key == ORDER):
                    value, start = now.get(key, ABSENT), 0
                    if type(value) is Items and not node.is_a(set):
                        start = slots.common_prefix(node.slots.get(key, ()), value)
                    stored.append(encoder.slot(node, key, value, min(start, starts.get((identity, key), start))))
                encoder.records[encoder.index_of(node)]["slots"] = stored
            is_numbers = self._is_first_round and node.is_a((torch.Tensor, np.ndarray))
            is_numbers = is_numbers and node not in self._scratch and node not in replaced
            if (is_numbers or node in self._compared) and len(constants) < _MOST_CONSTANTS:
                constants += self._constants(encoder, node, [key for key in now if key not in keys])
        return constants

    def _constants(self, encoder: Encoder, node: Node, keys: list[Any]) -> Iterator[list[Any]]:
        """Numbers are stored, so that a replay can try them. Of anything else there is only a digest."""
        for key in keys[:_MOST_CONSTANTS]:
            value = node.slots[key]
            if node.is_a(torch.Tensor) and type(value) is not Content:
                continue
            if type(value) in (bool, int, float) or (type(value) in slots.ATOMS and isinstance(value, np.generic)):
                encoded_key, encoded, *marks = encoder.slot(node, key, value)
                yield from [] if CLOCK in marks else [[encoder.index_of(node), encoded_key, "value", encoded]]
            elif digest := _setting_digest(key, value):
                encoded = digest if type(value) is Content else encoder.private(digest)
                yield [encoder.index_of(node), encoder.slot(node, key, None)[0], "digest", encoded]

    def restore(self, document: dict[str, Any], circumstances: Circumstances) -> Report:
        """Make the objects as they were at `capture`, and then check that they are."""
        decoder, report = Decoder(document, self._walk), Report()
        decoder.advances = circumstances.is_last
        if circumstances.has_started:
            decoder.keeps_setup = lambda live: circumstances.is_extended or _belongs_to_process(live)
        changed = {index: node for index, node in decoder.found.items() if "slots" in decoder.records[index]}
        for index in [index for index, node in changed.items() if type(node.value) is types.GeneratorType]:
            self._write(decoder, index, changed.pop(index), report)  # first, since running one can change anything
        stored = set()
        for index, node in decoder.found.items():
            for encoded_key, encoded, *_ in decoder.records[index].get("slots", ()):
                with suppress(LostError):
                    stored.add(slot := (id(node.value), decoder.key(encoded_key)))
                    self._restored[slot] = encoded[1] if isinstance(encoded, list) and encoded[0] == "items" else 0
        self._take_back(stored, report)
        for index, node in changed.items():
            self._write(decoder, index, node, report)
        if circumstances.is_last:
            self._check(decoder, document, report)
        self._compare_constants(decoder, document["constants"], report)
        for index, age in document["monitor_ages"]:  # SB3 sorts episodes by time, so their clocks run on
            if monitor := decoder.found.get(index):
                monitor.value.t_start = min(monitor.value.t_start, time.time() - age)
        report.discarded += decoder.discarded if circumstances.has_started else []
        return report

    def take_back(self, names: Mapping[int, Collection[str]]) -> None:
        """Make some values as they were built. `names` has their dotted paths, by the id of the object above."""

        def is_named(node: Node, key: Any) -> bool:
            path = [label_of(key)]
            for each in node.ancestry():
                if id(each.value) in names:
                    return any(".".join(path[: end + 1]) in names[id(each.value)] for end in range(len(path)))
                path.insert(0, each.label)
            return False

        changes = [(node, key) for node, _, changed in self._walk.changes() for key in changed]
        self._take_back({(id(node.value), key) for node, key in changes if not is_named(node, key)}, Report())

    def _take_back(self, stored: set[Slot], report: Report) -> None:
        """Undo what a start, a replay or the training after the point has done to slots that were then as built."""
        is_first, spared = self._spared is None, self._spared or set()
        for node, now, changed in list(self._walk.changes()):
            for key in changed:
                slot, built = (id(node.value), key), node.slots.get(key, ABSENT)
                if is_first and built is ABSENT and type(key) is str and slot not in stored:
                    spared.add(slot)  # the script has gained an attribute since
                if slot in stored or slot in spared or self._walk.holds_opaque(now.get(key)):
                    continue
                built = built.part if type(built) is Content else built
                try:
                    if isinstance(built, Unreadable) or type(node.value) is types.GeneratorType:
                        raise LostError
                    slots.write(node.value, key, built)
                except LostError:
                    if not node.needs_no_note(label_of(key)):
                        report.lost[node.name(label_of(key))] = "has changed since the resume point was written"
        self._spared = spared

    def _write(self, decoder: Decoder, index: int, node: Node, report: Report) -> None:
        live = slots.read(node.value)
        for rank, (encoded_key, *_) in enumerate(decoder.records[index]["slots"]):
            try:
                decoder.write_slot(index, rank, node.value, live, node.slots)
            except (LostError, RecursionError) as error:
                decoder.left_alone.add((index, rank))
                label = _label(encoded_key)
                if node.is_a(io.IOBase) and label == ITEMS:
                    report.emptied.append(Path(node.value.name).name)
                elif not (isinstance(error, QuietlyLostError) or node.needs_no_note(label)):
                    report.lost[node.name(label)] = (
                        str(error) if isinstance(error, LostError) else "is nested too deeply"
                    )

    def _check(self, decoder: Decoder, document: dict[str, Any], report: Report) -> None:
        """Read each slot again. It must give what the original run stored, which for an array is a digest."""
        encoder = Encoder(self._walk)
        objects = {index: node.value for index, node in decoder.found.items()} | decoder.objects
        encoder.records = [{} for _ in decoder.records]
        encoder.indices = {id(value): index for index, value in objects.items()}
        for index in range(len(document["origins"])):
            with suppress(LostError):
                encoder.texts[decoder.text(index)] = index
        for index, value in objects.items():
            stored = () if decoder.records[index].get("borrow") == "output" else decoder.records[index].get("slots", ())
            node = decoder.found.get(index) or Node(value, None, "", Nature.MUTABLE)
            now = slots.read(value) if stored else {}
            for rank, (encoded_key, encoded, *_) in enumerate(stored):
                if (index, rank) in decoder.left_alone or encoded_key == ORDER or _is_borrowed(encoded, decoder):
                    continue  # as for the order, a dict may have other keys of the script's now
                key = decoder.key(encoded_key)
                start = encoded[1] if isinstance(encoded, list) and encoded[0] == "items" else 0
                if key == "=table":
                    is_met = now[key].digest == decoder.records[encoded[1]]["digest"]
                else:
                    again = encoder.slot(node, key, now.get(key, ABSENT), start)[1]
                    if key == ITEMS and isinstance(value, set):  # whose objects have no order
                        again[2].sort(key=repr)
                        encoded = ["items", start, sorted(encoded[2], key=repr)]
                    is_met = key == "=state_dict" or again == encoded or _is_equal(again, encoded, objects)
                if not is_met and not node.needs_no_note(label_of(key)):
                    report.lost[node.name(label_of(key))] = "came back with another value"

    def _compare_constants(self, decoder: Decoder, constants: list[Any], report: Report) -> None:
        self._edits = []
        for index, encoded_key, kind, encoded in constants:
            with suppress(LostError):
                node, key, before = decoder.found.get(index), decoder.key(encoded_key), decoder.value(encoded)
                if node is None or (now := node.slots.get(key, ABSENT)) is ABSENT:
                    continue
                if kind == "value" and not slots.same(before, now):
                    self._edits.append((node, key, before))
                elif kind == "value" or _setting_digest(key, now) in (None, before):
                    continue
                is_drawn = key == "=numbers" or (looks_drawn(before) and looks_drawn(now))
                (report.redrawn if is_drawn else report.edited).append(node.name(label_of(key)))

    @contextmanager
    def former_settings(self) -> Iterator[list[str]]:
        """Inside the block, the envs' numbers are those of the saved run. Yield a line for each that differs."""
        edits = [(node, key, before, node.slots[key]) for node, key, before in self._edits]
        for node, key, before, _ in edits:
            slots.write(node.value, key, before)
        try:
            yield [f"{node.name(label_of(key))}: {old} in the folder, {new} now" for node, key, old, new in edits]
        finally:
            for node, key, _, now in edits:
                slots.write(node.value, key, now)


def _settings_of(walk: Walk, envs: Collection[Any]) -> set[Node]:
    """The objects that these envs lead to, bar their spaces, logs and networks, and other envs."""
    found = {node for env in envs if (node := walk.known(env))}
    for node in walk.nodes.values():  # a parent comes before its children
        if node.parent in found and not node.is_a((gym.Env, gym.Space, BaseAlgorithm, torch.nn.Module, ResultsWriter)):
            found.add(node)
    return found


def _scratch_space(walk: Walk) -> set[Node]:
    """SB3's own buffers and spaces, whose arrays are no settings."""
    found = set()
    for node in walk.nodes.values():
        if node.parent in found or node.is_a((BaseBuffer, gym.Space, torch.optim.Optimizer, Distribution)):
            found.add(node)
    return found


def _belongs_to_process(value: Any) -> bool:
    """Of what a callback sets as it starts: a path may have the time in it, and a key may have been replaced."""
    return isinstance(value, str) and (os.sep in value or "/" in value or value in os.environ.values())


def looks_drawn(value: Any) -> bool:
    """Nobody types a number with all of a float's digits."""
    return isinstance(value, float) and float(f"{value:.12g}") != value


def _setting_digest(key: Any, value: Any) -> str | None:
    """None for what is no setting. A path often has the time in it."""
    if type(value) is Content:
        return value.digest if key in ("=numbers", "=table") else None
    if type(value) is str:
        return None if os.sep in value or "/" in value else digest_of(value)
    is_data = type(value) in (tuple, Items) and key != ORDER and slots.ATOMS.issuperset(map(type, value))
    return digest_of(list(value)) if is_data and len(value) <= 1000 else None


def _label(encoded_key: Any) -> str:
    return encoded_key if isinstance(encoded_key, str) else str(encoded_key[1]) * (not isinstance(encoded_key[1], list))


def _is_equal(a: Any, b: Any, objects: dict[int, Any]) -> bool:
    """Of two encoded values. Two records may give one object, as equal dtypes do."""
    match a, b:
        case ["object", int(first)], ["object", int(second)]:
            return objects.get(first, ABSENT) is objects.get(second)
        case list(), list():
            return len(a) == len(b) and all(_is_equal(*pair, objects) for pair in zip(a, b, strict=True))
    return repr(a) == repr(b)


def _is_borrowed(encoded: Any, decoder: Decoder) -> bool:
    match encoded:
        case ["object", int(index)]:
            return "borrow" in decoder.records[index]
        case ["items", _, members] | ["tuple", members]:
            return any(type(member) is list and _is_borrowed(member, decoder) for member in members)
    return False

"""What envs, wrappers and callbacks save by themselves, with `state_dict()` and `load_state_dict()`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from zoo.errors import ZooError
from zoo.state import format1
from zoo.state.contents import LostError
from zoo.state.decode import Decoder
from zoo.state.encode import Encoder
from zoo.state.slots import ABSENT, is_stateful
from zoo.state.values import DATA_BUILDERS
from zoo.state.walk import Walk

_CONTAINERS = ("dict", "OrderedDict", "defaultdict", "Counter", "list", "deque", "set", "bytearray")


class NotDataError(Exception):
    """A value holds an object of the type that this names."""


def encode_data(value: Any, *, is_public: bool = True) -> dict[str, Any]:
    """A document that needs none of the script's objects, and that is safe to read whoever wrote it."""
    encoder = Encoder(Walk({}), is_public=is_public)
    root = encoder.value(value, None, "")
    document = encoder.document(root=root)
    for record in document["records"]:
        builder = record.get("call", [None])[0]
        is_object = builder == "instance" and record["type"] not in _CONTAINERS
        is_code = record["type"] in ("function", "cell", "type", "EnumType")  # such as a defaultdict's factory
        if not is_code and (is_object or "borrow" in record or (builder and builder not in DATA_BUILDERS)):
            raise NotDataError(record["type"])
    return document


def decode_data(document: dict[str, Any], like: Any = ABSENT) -> Any:
    """`like` is a value of the same form, which lends the classes and functions that have no name."""
    if "format1" in document:
        return format1.from_data(document["format1"], None if like is ABSENT else like)
    return Decoder(document, Walk({}), only_data=True).value(document["root"], like)


def state_dicts(holders: Sequence[Any]) -> list[list[Any]]:
    """The class name and the state of each holder that has the two methods."""
    states = []
    for holder in filter(is_stateful, holders):
        try:
            states.append([type(holder).__name__, encode_data(holder.state_dict())])
        except NotDataError as error:
            raise ZooError(
                f"{type(holder).__name__}.state_dict() holds a {error}, which can't be saved as data. Return numbers, "
                "strings, arrays, tensors or random generators, in lists, tuples, sets and dicts."
            ) from None
    return states


def load_state_dicts(holders: Sequence[Any], states: Sequence[Sequence[Any]]) -> None:
    waiting = [list(state) for state in states]
    for holder in filter(is_stateful, holders):
        if state := next((state for state in waiting if state[0] == type(holder).__name__), None):
            waiting = [other for other in waiting if other is not state]
            like = ABSENT
            with suppress(Exception):  # it may have no state to give before its first reset
                like = holder.state_dict()
            try:
                holder.load_state_dict(decode_data(state[1], like))
            except LostError as error:
                raise ZooError(f"What {state[0]}.state_dict() returned {error}. Return plain data from it.") from None

"""The `data` member: JSON whose fields are plain values or base64 pickles."""

import binascii
import codecs
import json
import re
from dataclasses import dataclass, field
from typing import IO, Any

from zoo.checkpoint.formats.damage import (
    MAX_DATA_BYTES,
    MAX_DEPTH,
    MAX_FIELD_BYTES,
    MAX_JSON_VALUES,
    MAX_PICKLE_STEPS,
    MAX_SCHEDULE_DEPTH,
    MAX_SPACE_BYTES,
    LimitError,
    reading,
    size_text,
)
from zoo.checkpoint.formats.inert import Unknown
from zoo.checkpoint.formats.tensors import TENSOR_HOOKS, nested_storage
from zoo.checkpoint.formats.unpickle import unpickle
from zoo.errors import ZooError
from zoo.files import decode_text

_SKIPPED = "skipped bytes: "
_CHUNK = 1 << 20
_IDENTIFYING_KEYS = ("policy_class", "observation_space", "action_space")
_DEEPLY_NESTED = ("clip_range", "clip_range_vf")
_FIRST = (*_IDENTIFYING_KEYS, "policy_kwargs", "learning_rate", "clip_range", "train_freq", "replay_buffer_class")


@dataclass
class Data:
    """Each by field."""

    values: dict[str, Any] = field(default_factory=dict)
    names: dict[str, list[str]] = field(default_factory=dict)  # what its pickle refers to
    sizes: dict[str, int] = field(default_factory=dict)  # of its pickle or its text


def read_data(stream: IO[bytes], origin: object) -> Data:
    """Read every field. One that can't be read becomes `Unknown`, which matters only if something needs it."""
    stored = _parse(decode_text(_without_long_strings(stream)), origin)
    data = Data(values=dict.fromkeys(stored))
    hooks = {**TENSOR_HOOKS, "torch.storage._load_from_bytes": nested_storage}
    steps_left = MAX_PICKLE_STEPS
    for key in sorted(stored, key=lambda key: (key not in _FIRST, len(_pickle_text(stored[key]) or ""))):
        value, text = stored[key], _pickle_text(stored.pop(key))
        whole = text if text is not None else value if isinstance(value, str) else None
        if whole is not None and (skipped := re.fullmatch(_SKIPPED + r"(\d{1,15})", whole)):
            data.sizes[key] = int(skipped[1])
            data.values[key] = Unknown(f"it has {size_text(data.sizes[key])}, too much to read")
        elif text is None:
            _check_depth(value)
            data.values[key], data.sizes[key] = value, len(json.dumps(value))
        else:
            data.sizes[key] = len(text)
            depth = MAX_SCHEDULE_DEPTH if key in _DEEPLY_NESTED else MAX_DEPTH
            try:
                with reading("its pickle"):
                    found = unpickle(binascii.a2b_base64(text), hooks, max(steps_left, 0), depth)
            except ZooError as error:
                data.values[key] = Unknown(str(error).rpartition(". ")[0])
                steps_left -= min(len(text), MAX_PICKLE_STEPS // 2)
            else:
                data.values[key], data.names[key] = found.value, found.names
                steps_left -= found.steps
    return data


def _pickle_text(value: object) -> str | None:
    text = value.get(":serialized:") if isinstance(value, dict) else None
    return text if isinstance(text, str) else None


def _without_long_strings(stream: IO[bytes]) -> bytes:
    """Read JSON, with a mark in place of each oversized string, so that memory doesn't grow with the file."""
    kept = bytearray()
    start = skipped = values = 0  # `start` follows the last quotation mark
    while chunk := stream.read(_CHUNK):
        if skipped:
            passed, quote, rest = chunk.partition(b'"')
            skipped += len(passed)
            if not quote:
                continue
            chunk, skipped = f"{_SKIPPED}{skipped}".encode() + quote + rest, 0
        values += chunk.count(b",") + chunk.count(b"[") + chunk.count(b"{")
        if (last := chunk.rfind(b'"')) >= 0:
            start = len(kept) + last + 1
        kept += chunk
        before = bytes(kept[max(0, start - 300) : start])
        limit = MAX_SPACE_BYTES if b'_space"' in before else MAX_FIELD_BYTES
        if len(kept) - start > limit and re.search(rb'":\s*"$', before):
            skipped = len(kept) - start
            del kept[start:]
        if len(kept) > MAX_DATA_BYTES or values > MAX_JSON_VALUES:
            raise LimitError(f"its `data` has more than {size_text(MAX_DATA_BYTES)} or {MAX_JSON_VALUES:,} values")
    return bytes(kept).removeprefix(codecs.BOM_UTF8)


def _parse(text: str, origin: object) -> dict[str, Any]:
    """Find the document, even among the text of the web page that it was copied from."""
    if '"policy_class"' not in text and '"observation_space"' not in text:
        text = text.replace("\u201c", '"').replace("\u201d", '"')
    text = text.replace("\u00a0", " ").replace("\u200b", "")
    failure = None
    for _, start in zip(range(8), re.finditer(r'\{\s*"', text), strict=False):
        try:
            stored, _ = json.JSONDecoder(strict=False).raw_decode(text, start.start())
        except RecursionError:
            raise LimitError(f"it nests more than {MAX_DEPTH} levels deep") from None
        except json.JSONDecodeError as error:
            failure = failure or error
        else:
            if any(key in stored for key in _IDENTIFYING_KEYS):
                return stored
            if any(key.strip() == ":serialized:" for key in stored):
                break
    if failure and any(key in text for key in _IDENTIFYING_KEYS):
        raise ZooError(
            f"{origin} is cut short or is not valid JSON (line {failure.lineno}: {failure.msg.lower()}). "
            "Download or copy all of it again."
        )
    raise ZooError(f"{origin} is not an SB3 checkpoint: it is neither a zip nor a checkpoint's `data`. Check the path.")


def _check_depth(value: object, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise LimitError(f"it nests more than {MAX_DEPTH} levels deep")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(item, dict | list):
            _check_depth(item, depth + 1)

"""A resume point as it may leave the machine: without the text that was found in a script's objects."""

import json
import shutil
import zipfile
from pathlib import Path
from typing import IO, Any

from zoo.state.packing import DOCUMENT, PRIVATE
from zoo.state.walk import is_name

_STRUCTURE = ("$array", "dtype")  # keys whose text is the format's own
_FORMAT1_STRUCTURE = (*_STRUCTURE, "kind", "enum", "generator", "random_state", "random")


def copy_without_text(source: Path | IO[bytes], target: Path | IO[bytes]) -> None:
    """What a `state_dict()` returned is the user's choice, and stays."""
    with zipfile.ZipFile(source) as archive, zipfile.ZipFile(target, "w") as copy:
        for name in archive.namelist():
            if name == DOCUMENT:
                copy.writestr(zipfile.ZipInfo(name), json.dumps(_public(json.loads(archive.read(name)))))
            elif name != PRIVATE:
                with archive.open(name) as member, copy.open(name, "w", force_zip64=True) as file:
                    shutil.copyfileobj(member, file)


def _public(tree: dict[str, Any]) -> dict[str, Any]:
    if tree["format"] == 1:
        offsets = tree["books"].get("journal", {})
        of_envs = [record["attributes"] for record in tree["episodes"].get("records", ()) if "attributes" in record]
        for attributes in (*(tree.get("script") or {}).get("attributes", {}).values(), *of_envs):
            _drop_format1_text(attributes)
    else:
        offsets = tree["logs"]["offsets"]
    offsets["events"] = None  # TensorBoard's folder, which is on this machine
    if (buffer := tree["buffer"]) and (infos := buffer["rows"].get("infos")):
        buffer["rows"]["infos"] = _blanked(infos)
        if buffer["rows"]["infos"] != infos:
            buffer["lacks_text"] = True
    return tree


def _blanked(value: Any) -> Any:
    """HER keeps each step's `info` for `compute_reward`."""
    if isinstance(value, dict):
        return {
            key: item if key in _STRUCTURE else _blanked(item)
            for key, item in value.items()
            if key.startswith("$") or is_name(key)
        }
    if isinstance(value, list):
        return [_blanked(item) for item in value]
    return "" if isinstance(value, str) else value


def _drop_format1_text(attributes: dict[str, Any]) -> None:
    """Format 1 holds a script's attributes in clear. One that has text is marked as not saved."""
    for entry in list(attributes["changed"]):
        path, key, data, _ = entry
        if _has_text(data):
            attributes["changed"].remove(entry)
            attributes["lost"][f"{path}.{key}".strip(".#")] = "text"


def _has_text(data: Any) -> bool:
    match data:
        case {"dict": pairs}:
            return any(_has_text(item) or (_has_text(key) and not is_name(str(key))) for key, item in pairs)
        case dict():
            return "bytes" in data or any(_has_text(data[key]) for key in data.keys() - _FORMAT1_STRUCTURE)
        case list():
            return any(map(_has_text, data))
    return isinstance(data, str) and bool(data)

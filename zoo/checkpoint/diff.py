"""What differs between two checkpoints."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from zoo.checkpoint.formats.damage import reading
from zoo.checkpoint.formats.statistics import Statistics
from zoo.checkpoint.formats.tensors import Tensor
from zoo.checkpoint.formats.wrapper_statistics import dump_wrapper_statistics
from zoo.checkpoint.read import Checkpoint
from zoo.checkpoint.summary import summarize

_SECTIONS = {
    "agent": ("algorithm", "policy", "env", "env_kwargs", "env_setup", "normalization", "seed"),
    "progress": ("num_timesteps", "total_timesteps", "n_updates", "recent_episodes"),
    "spaces": ("observation_space", "action_space"),
}


def diff_checkpoints(a: Checkpoint, b: Checkpoint) -> dict[str, Any]:
    """Each section maps what differs to its two values. Both are upgraded first, so a migrated copy is the same."""
    first, second = summarize(a, brief=False), summarize(b, brief=False)
    sections = {
        section: _changed({key: first[key] for key in keys}, {key: second[key] for key in keys})
        for section, keys in _SECTIONS.items()
    }
    sections["hyperparameters"] = _changed(first["hyperparameters"], second["hyperparameters"])
    sections["versions"] = _changed(first["system"], second["system"])
    with reading(f"{a.path} or {b.path}"), np.errstate(all="ignore"):
        weights = _weights(a.weights, b.weights) if a.weights and b.weights else None
        same_statistics = _same_moments(a.statistics, b.statistics) if a.statistics and b.statistics else None
        if a.wrapper_statistics or b.wrapper_statistics:
            texts = {dump_wrapper_statistics(each.wrapper_statistics) for each in (a, b)}
            same_statistics = len(texts) == 1 and same_statistics is not False
    return {"a": str(a.path), "b": str(b.path), **sections, "weights": weights, "same_statistics": same_statistics}


def _changed(a: dict[str, Any], b: dict[str, Any]) -> dict[str, dict[str, Any]]:
    first, second = dict(_flat(a)), dict(_flat(b))
    pairs = {key: {"a": first.get(key), "b": second.get(key)} for key in first | second}
    return {key: pair for key, pair in pairs.items() if pair["a"] != pair["b"]}


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _weights(a: dict[str, Tensor], b: dict[str, Tensor]) -> dict[str, Any]:
    common = [name for name in a if name in b]
    reshaped = {name: {"a": a[name].shape, "b": b[name].shape} for name in common if a[name].shape != b[name].shape}
    distances = {name: _distance(a[name], b[name]) for name in common if name not in reshaped}
    changed = {name: distance for name, distance in distances.items() if distance}
    only_a, only_b = [name for name in a if name not in b], [name for name in b if name not in a]
    return {
        "identical": not (changed or reshaped or only_a or only_b),
        "unchanged": len(distances) - len(changed),
        "changed": changed,
        "reshaped": reshaped,
        "only_in_a": only_a,
        "only_in_b": only_b,
    }


def _distance(a: Tensor, b: Tensor) -> dict[str, float] | None:
    """The largest change of a value, and the change's norm over the norm in `a`."""
    first, second = a.array(), b.array()
    if np.array_equal(first, second, equal_nan=True):
        return None
    change, scale = np.subtract(second, first, dtype=np.float64), float(np.linalg.norm(first))
    relative = float(np.linalg.norm(change)) / scale if scale else math.inf
    return {"max_change": float(np.abs(change).max()), "relative_change": relative}


def _same_moments(a: Statistics, b: Statistics) -> bool:
    if a.by_key.keys() != b.by_key.keys():
        return False
    pairs = [(a.ret_rms, b.ret_rms), *((one, b.by_key[key]) for key, one in a.by_key.items())]
    return all(np.array_equal([x.mean, x.var], [y.mean, y.var], equal_nan=True) for x, y in pairs)

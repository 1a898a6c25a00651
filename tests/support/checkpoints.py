"""The old releases' checkpoints, and ways to write changed copies of one."""

import base64
import json
import pickle
import zipfile
from pathlib import Path

import cloudpickle
import numpy as np

OLD = Path(__file__).parent.parent / "fixtures" / "old"
EXPECTED = json.loads((OLD / "expected.json").read_text())


def old(case):
    return OLD / case / "model.zip"


PPO = old("2.6.0-closures")


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_zip(path, members, compression=zipfile.ZIP_STORED):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            if content is not None:
                archive.writestr(name, content)
    return path


def pickled(value):
    """A field of `data` as SB3 writes it. Bytes are taken to be a pickle already."""
    raw = value if isinstance(value, bytes) else cloudpickle.dumps(value)
    return {":type:": str(type(value)), ":serialized:": base64.b64encode(raw).decode()}


def changed(path, source=PPO, members=(), without=(), **fields):
    """Write a copy of `source` with other fields in its `data`, or other members."""
    stored = members_of(source)
    data = {key: value for key, value in json.loads(stored["data"]).items() if key not in without}
    return write_zip(path, {**stored, "data": json.dumps(data | fields, indent=4), **dict(members)})


def call_pickle(function, *args):
    """A pickle that calls `function` when Python loads it."""
    return pickle.dumps(type("Call", (), {"__reduce__": lambda self: (function, args)})())


def observation(values, space):
    if isinstance(values, dict):
        return {key: observation(part, space[key]) for key, part in values.items()}
    return np.array(values, space.dtype).reshape(np.shape(values))


def assert_same_actions(model, expected):
    for values, wanted in zip(expected["observations"], expected["actions"], strict=True):
        action, _ = model.predict(observation(values, model.observation_space), deterministic=True)
        np.testing.assert_allclose(action, wanted, atol=1e-4)

"""Reading what a run left behind, with stock tools."""

import csv
import io
import zipfile

import numpy as np
import torch

USER_CODE = "tests.support.user_code"
MISHAPS = f"{USER_CODE}.Mishaps"


def only_run(logs):
    (folder,) = logs.glob("*/*_*")
    return folder


def final_zip(run):
    return run / f"{run.name.rpartition('_')[0]}.zip"


def tensors(path):
    """Every weight and optimizer moment in a zip, as bytes."""
    found = {}

    def collect(name, value):
        if isinstance(value, torch.Tensor):
            found[name] = value.detach().numpy().tobytes()
        elif isinstance(value, dict):
            for key, item in value.items():
                collect(f"{name}/{key}", item)

    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if member.endswith(".pth"):
                collect(member, torch.load(io.BytesIO(archive.read(member)), weights_only=True))
    assert found
    return found


def differing(a, b):
    a, b = tensors(a), tensors(b)
    return [name for name in a.keys() | b.keys() if a.get(name) != b.get(name)]


def progress(run):
    with (run / "progress.csv").open() as file:
        return list(csv.DictReader(file))


def logs_of(run):
    """A run's logs without what depends on the clock."""
    timeless = [
        {key: value for key, value in row.items() if value and not key.startswith(("time/fps", "time/time"))}
        for row in progress(run)
    ]
    episodes = {
        path.name: [line.split(",")[:2] for line in path.read_text().splitlines()[2:]]
        for path in run.glob("*.monitor.csv")
    }
    with np.load(run / "evaluations.npz") as arrays:
        return timeless, episodes, {name: array.tolist() for name, array in arrays.items()}

"""Where the recipes and agents that ship with `zoo` are."""

from importlib.resources import files
from pathlib import Path


def shipped_folder(name: str) -> Path:
    """The folder `hyperparams` or `checkpoints`: inside the package in a wheel, beside it in a checkout."""
    package = Path(str(files("zoo")))
    return package / name if (package / name).is_dir() else package.parent / name

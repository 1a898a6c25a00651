"""The trained agents that come with the package, named as `zoo:ppo/LunarLander`."""

import re
from pathlib import Path

from zoo.errors import ZooError, did_you_mean
from zoo.recipes.shipped import shipped_folder

PREFIX = "zoo:"


def shipped_agents() -> dict[str, Path]:
    """Each shipped zip by its SOURCE."""
    paths = sorted(shipped_folder("checkpoints").glob("*/*.zip"))
    return {f"{PREFIX}{path.parent.name}/{path.stem}": path for path in paths}


def find_shipped(text: str) -> Path:
    """Look an agent up in any letter case, with or without the env's version."""
    agents = shipped_agents()
    wanted = text.lower().removesuffix(".zip")
    for name, path in agents.items():
        versions_differ = _unversioned(wanted) != wanted and _unversioned(name) != name and name.lower() != wanted
        if _unversioned(name.lower()) == _unversioned(wanted) and not versions_differ:
            return path
    listing = (
        f"Choose from {', '.join(agents)}." if agents else "This installation has none: train one with `zoo train`."
    )
    raise ZooError(f"There is no shipped agent {text}.{did_you_mean(text, agents)} {listing}")


def _unversioned(name: str) -> str:
    return re.sub(r"-v\d+$", "", name)

"""What ships with `zoo`: the trained agents, named as `zoo:ppo/LunarLander`, their records, and the recipes."""

import json
import re
from pathlib import Path
from typing import Any

from zoo.errors import ZooError, did_you_mean
from zoo.notes import note
from zoo.recipes.algorithms import ALGORITHMS
from zoo.recipes.lookup import shipped_entries, shipped_folder, split_version

PREFIX = "zoo:"


def shipped_agents() -> dict[str, Path]:
    """Each shipped zip by its SOURCE."""
    paths = sorted(shipped_folder("checkpoints").glob("*/*.zip"))
    return {f"{PREFIX}{path.parent.name}/{path.stem}": path for path in paths}


def find_shipped(text: str) -> Path:
    """Look an agent up in any letter case, with or without the env's version. `zoo:ENV` is the best for that env."""
    agents = shipped_agents()
    wanted = text.lower().removesuffix(".zip")
    env = _unversioned(wanted.removeprefix(PREFIX))
    if records := [record for record in agent_records() if _unversioned(record["env"].lower()) == env]:
        best = max(records, key=lambda record: (record["success_rate"] or 0, record["mean_reward"]))
        note(f"{text} is {best['source']}, which has the best recorded score on {best['env']}")
        wanted = best["source"].lower()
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


RECORDS = "records.json"


def agent_records() -> list[dict[str, Any]]:
    """Each published agent's source, command, seed and measured score."""
    path = shipped_folder("checkpoints") / RECORDS
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else []


def recipe_records() -> list[dict[str, Any]]:
    """Each shipped recipe. Its `mean_reward` is that of the agent published from it, if there is one."""
    scores = {
        (agent["algorithm"], split_version(agent["env"])[0], agent["preset"]): agent["mean_reward"]
        for agent in agent_records()
    }
    recipes = []
    for algorithm in ALGORITHMS:
        for key in shipped_entries(algorithm):
            env, _, preset = key.partition("@")
            score = scores.get((algorithm, env, preset or None))
            recipes.append({"algorithm": algorithm, "env": env, "preset": preset or None, "mean_reward": score})
    return recipes

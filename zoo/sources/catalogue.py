"""What ships with `zoo`: the published agents with their records, and the recipes."""

import json
from typing import Any

from zoo.recipes.algorithms import ALGORITHMS
from zoo.recipes.lookup import shipped_entries, split_version
from zoo.recipes.shipped import shipped_folder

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

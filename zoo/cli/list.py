"""Show the published agents and the recipes."""

import argparse
from typing import Any

from zoo.cli.layout import fields, headed_table, heading, show
from zoo.cli.options import add_json
from zoo.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--algo", help="only this algorithm")
    parser.add_argument("--env", help="only envs whose name contains this")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from zoo.recipes.algorithms import find_algorithm
    from zoo.recipes.lookup import split_version
    from zoo.sources.shipped import agent_records, recipe_records

    algorithm = args.algo and find_algorithm(args.algo).name
    name = split_version(args.env or "")[0].lower()
    agents, recipes = (
        [row for row in rows if algorithm in (None, row["algorithm"]) and name in row["env"].lower()]
        for rows in (agent_records(), recipe_records())
    )
    if args.json:
        print_json({"agents": agents, "recipes": recipes})
    else:
        _show(agents, recipes)


def _show(agents: list[dict[str, Any]], recipes: list[dict[str, Any]]) -> None:
    rows = []
    for agent in agents:
        success = "" if agent["success_rate"] is None else f"{agent['success_rate']:.0%}"
        reward = f"{agent['mean_reward']:,.1f} +/- {agent['std_reward']:,.1f}"
        rows.append([agent["source"], f"{agent['num_timesteps']:,}", reward, success])

    by_algorithm: dict[str, list[str]] = {}
    for recipe in recipes:
        label = "@".join(filter(None, (recipe["env"], recipe["preset"])))
        by_algorithm.setdefault(recipe["algorithm"], []).append(label + "*" * (recipe["mean_reward"] is not None))
    published = headed_table(["agent", "steps", "reward", "success"], rows, right=(1, 2, 3))
    known = fields((algorithm, " ".join(labels)) for algorithm, labels in by_algorithm.items())
    legend = "* has a measured score, above. ENV@NAME is --preset NAME. Any other env gets defaults."
    show([*published, *heading("recipes"), *known, ("", ""), ("", legend)])

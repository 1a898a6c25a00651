"""Show the published agents and the recipes."""

import argparse
from typing import Any

from zoo.cli.options import add_json
from zoo.cli.output import console, print_json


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
    from rich.table import Column, Table

    numbers = [Column(title, justify="right") for title in ("steps", "reward", "success")]
    published = Table("agent", *numbers, box=None, pad_edge=False)
    for agent in agents:
        success = "" if agent["success_rate"] is None else f"{agent['success_rate']:.0%}"
        reward = f"{agent['mean_reward']:,.1f} +/- {agent['std_reward']:,.1f}"
        published.add_row(agent["source"], f"{agent['num_timesteps']:,}", reward, success)

    by_algorithm: dict[str, list[str]] = {}
    for recipe in recipes:
        label = "@".join(filter(None, (recipe["env"], recipe["preset"])))
        by_algorithm.setdefault(recipe["algorithm"], []).append(label + "*" * (recipe["mean_reward"] is not None))
    known = Table(Column("algorithm", no_wrap=True), "recipes", box=None, pad_edge=False)
    for algorithm, labels in by_algorithm.items():
        known.add_row(algorithm, " ".join(labels))

    out = console()
    out.print(published, "", known, "", sep="\n")
    out.print("* has a measured score, above. ENV@NAME is --preset NAME. Any other env gets defaults.")

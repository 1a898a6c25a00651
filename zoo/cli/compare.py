"""Tell which agent is better, on the same episodes, with intervals."""

import argparse
from typing import Any

from zoo.cli import options
from zoo.cli.output import print_json
from zoo.cli.text import headed_table, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="the first is the baseline; one run folder means its checkpoints")
    add("--load-best", action="store_true", help="take each run's best model instead of its last")
    options.add_statistics_of_each(parser)
    options.add_env(parser)
    add("--episodes", type=options.whole_number, default=50, metavar="N", help="for each agent (default: 50)")
    add("--seed", type=options.whole_number, default=0, help="of the first episode; the others count up (default: 0)")
    add("--stochastic", action="store_true", help="sample actions instead of taking the likeliest")
    add("-o", "--output", metavar="FILE", help="also draw the comparison, as a .png, .pdf or .svg")
    for add_shared in (options.add_device, options.add_trust, options.add_force, options.add_json):
        add_shared(parser)


def run(args: argparse.Namespace) -> None:
    from zoo.evaluation.compare import compare

    names = "env env_kwargs gym_packages episodes seed trust device load_best statistics force"
    result = compare(*args.sources, deterministic=not args.stochastic, out=args.output, **options.picked(args, names))
    if args.json:
        print_json(result)
        return
    agents = [agent for agent in result["agents"] if not agent["error"]]
    differences = [agent["difference"] for agent in agents[1:]]
    columns = {
        "agent": [agent["source"] for agent in agents],
        "mean reward": [_interval(agent["mean_reward"], agent["ci_low"], agent["ci_high"], ",.2f") for agent in agents],
        "success": [
            _interval(agent["success_rate"], agent["success_ci_low"], agent["success_ci_high"], ".0%")
            for agent in agents
        ],
        "difference": ["", *(_interval(d["mean"], d["ci_low"], d["ci_high"], "+,.2f") for d in differences)],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    arguments = "".join(f", {key}={value}" for key, value in result["env_kwargs"].items())
    title = f"{result['env']}{arguments}: the same {result['episodes']:,} episodes each, with 95% intervals"
    table = headed_table(list(columns), list(zip(*columns.values(), strict=True)), right=range(1, len(columns)))
    verdicts = [("", _verdict(agent, agents[0]["source"])) for agent in agents[1:]]
    verdicts += [("", f"{agent['source']} has no score.") for agent in result["agents"] if agent["error"]]
    show([("title", title), *table, ("", ""), *verdicts, *([("", f"Figure: {args.output}")] if args.output else [])])


def _interval(value: float | None, low: float, high: float, style: str) -> str:
    return "" if value is None else f"{value:{style}} [{low:{style}}, {high:{style}}]"


def _verdict(agent: dict[str, Any], baseline: str) -> str:
    source, verdict, needed = agent["source"], agent["verdict"], agent["episodes_needed"]
    if verdict == "same":
        return f"{source} scores the same as {baseline} in every episode."
    if verdict != "undecided":
        return f"{source} is {verdict} than {baseline}."
    more = f"about {needed:,} episodes would, if the difference stays this size" if needed else "their means are equal"
    return f"{source} against {baseline}: can't tell yet; {more}."

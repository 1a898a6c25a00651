"""Show what a checkpoint is, how it was trained, how well it did and what is wrong with it.

Nothing in it is run. Several sources, or a folder of many, give a table.
"""

import argparse
from typing import Any

from zoo.cli.options import add_json, add_statistics
from zoo.cli.output import print_json
from zoo.errors import ZooError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a zip, a bare data or config.json, a run folder, a folder of many, a Hub repo or zoo:[ALGO/]ENV",
    )
    parser.add_argument("--load-best", action="store_true", help="take a run's best model instead of its last")
    add_statistics(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from zoo.sources.damaged import damaged_zips
    from zoo.sources.resolve import describe, find_folder, inspect

    sources = [found for source in args.sources for found in _expand(source)]
    if len(sources) == 1:
        summary = inspect(sources[0], load_best=args.load_best, statistics=args.statistics)
        print_json(summary) if args.json else _show([summary])
        return
    if args.statistics:
        raise ZooError(f"--statistics is for one agent, and there are {len(sources)}. Name one of them.")
    summaries: list[dict[str, Any]] = []
    for source in sources:
        try:
            summaries.append(describe(source, load_best=args.load_best))
        except ZooError as error:
            summaries.append({"source": source, "error": str(error)})
    for folder in filter(None, map(find_folder, args.sources)):
        damaged = damaged_zips(folder, known={summary["source"] for summary in summaries})
        summaries += [{"source": each.file, "error": each.message} for each in damaged]
    print_json(summaries) if args.json else _show(summaries)
    if all("error" in summary for summary in summaries):
        raise ZooError(f"None of the {len(sources)} sources could be read. Each one's cause is listed with it.")


def _show(summaries: list[dict[str, Any]]) -> None:
    from zoo.cli.inspect_view import overview_table, report  # --json is spared rich's import
    from zoo.cli.text import show

    show(overview_table(summaries) if len(summaries) > 1 else report(summaries[0]))


def _expand(source: str) -> list[str]:
    from zoo.sources.local import find_sources
    from zoo.sources.resolve import find_folder

    found = find_sources(folder) if (folder := find_folder(source)) else []
    return [str(each) for each in found] if len(found) > 1 else [source]

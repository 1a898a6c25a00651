"""Show what is running, stopped or finished in a folder, and how well each run did."""

import argparse
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from zoo.cli.options import add_json
from zoo.cli.output import print_json, print_text
from zoo.errors import ZooError
from zoo.files import user_path
from zoo.notes import say

_NUMBERS = ("steps", "done", "best eval", "last eval", "seed", "age", "disk")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", default="logs", metavar="FOLDER", help="a run, or a folder of runs (default: logs)")
    columns = "name, state, algorithm, env, steps, progress, best, last, seed, age, disk, or a setting that differs"
    add("--sort", metavar="COLUMN", help=columns)
    add("--reverse", action="store_true", help="turn the order around")
    add("--clean", action="store_true", help="list the resume points and buffers of finished runs; ask to delete them")
    add("-y", "--yes", "--force", action="store_true", help="with --clean, delete them without asking")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from zoo.run_folder.overview import runs

    if args.yes and not args.clean:
        raise ZooError("--yes only answers the question of --clean. Add --clean, or leave it out.")
    rows = runs(args.folder, sort=args.sort, reverse=args.reverse)
    if args.clean:
        _clean(user_path(args.folder), rows, args)
    elif args.json:
        print_json(rows)
    elif rows:
        _show(rows, user_path(args.folder))
    else:
        print_text(f"There are no runs in {args.folder}.")


def _show(rows: list[dict[str, Any]], top: Path) -> None:
    from zoo.checkpoint.formats.damage import size_text
    from zoo.cli.text import headed_table, show, text_of

    columns = {
        "run": [os.path.relpath(row["run"], top) if Path(row["run"]) != top else row["run"] for row in rows],
        "name": [row["name"] or "" for row in rows],
        **{key: [row[key] or "" for row in rows] for key in ("algorithm", "env") if not _in_paths(rows, key)},
        "state": [row["state"] for row in rows],
        "steps": [f"{row['num_timesteps']:,}" for row in rows],
        "done": ["" if row["progress"] is None else f"{int(100 * row['progress'] + 1e-9)}%" for row in rows],
        "best eval": [_score(row["best_evaluation"]) for row in rows],
        "last eval": [_score(row["last_evaluation"]) for row in rows],
        "seed": ["" if row["seed"] is None else str(row["seed"]) for row in rows],
        "age": [_age(row["age_seconds"]) for row in rows],
        "disk": [size_text(row["disk_bytes"]) for row in rows],
        "settings that differ": [
            " ".join(f"{key}:{text_of(value)}" for key, value in row["settings"].items() if value is not None)
            for row in rows
        ],
    }
    columns = {title: cells for title, cells in columns.items() if any(cells)}
    right = [at for at, title in enumerate(columns) if title in _NUMBERS]
    show(headed_table(list(columns), zip(*columns.values(), strict=True), right))
    states = ", ".join(f"{count} {state}" for state, count in Counter(row["state"] for row in rows).most_common())
    print_text(f"\n{states}; {size_text(sum(row['disk_bytes'] for row in rows))} in all")
    for row in rows:
        if row["state"] == "failed" and row["message"]:
            print_text(f"{row['run']} failed: {row['message'].splitlines()[0][:300]}")


def _in_paths(rows: list[dict[str, Any]], key: str) -> bool:
    """Whether each run's folder shows this already, as logs/ppo/CartPole-v1_1 does."""
    return all(any(f"{part}_".startswith(f"{row[key]}_") for part in Path(row["run"]).parts[-2:]) for row in rows)


def _score(evaluation: dict[str, Any] | None) -> str:
    if evaluation is None:
        return ""
    success = "" if evaluation["success_rate"] is None else f" ({evaluation['success_rate']:.0%})"
    return f"{evaluation['mean_reward']:,.2f}{success}"


def _age(seconds: float) -> str:
    size, unit = next((pair for pair in ((86400, "d"), (3600, "h"), (60, "min")) if seconds >= pair[0]), (1, "s"))
    return f"{seconds // size:.0f} {unit}"


def _clean(top: Path, rows: list[dict[str, Any]], args: argparse.Namespace) -> None:
    from zoo.checkpoint.formats.damage import size_text
    from zoo.cli.text import headed_table, show
    from zoo.run_folder.overview import deletable_files, remove

    spare = deletable_files(top, rows)
    sizes = {str(path): path.stat().st_size for paths in spare.values() for path in paths}
    total = sum(sizes.values())
    if args.json:
        freed = remove(spare) if args.yes else 0
        print_json({"files": [{"path": path, "bytes": size} for path, size in sizes.items()], "freed_bytes": freed})
    elif not sizes:
        print_text(f"No finished run in {top} has a resume point or a replay buffer.")
    else:
        show(headed_table(["file", "size"], ([path, size_text(size)] for path, size in sizes.items()), right=[1]))
        say("Without these, the runs still load and train on, but not exactly, and with a refilled replay buffer.")
        if args.yes or _confirmed(f"Delete {len(sizes)} file{'s' * (len(sizes) > 1)}, {size_text(total)}?"):
            print_text(f"Freed {size_text(remove(spare))}.")
        else:
            print_text("Nothing was deleted. To delete them without being asked, add --yes.")


def _confirmed(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    try:
        return input().strip().lower() in ("y", "yes")
    except (EOFError, OSError, RuntimeError):  # there is nobody to ask
        say("")
        return False

"""Draw learning curves from our runs and RL Zoo's.

Each env gets a panel. Runs that differ only in their seed become one line with a band.
"""

import argparse
from pathlib import Path

from zoo.cli import options
from zoo.cli.output import print_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder, or a folder of runs")
    parser.add_argument(
        "-o",
        "--out",
        type=Path,
        default="curves.png",
        metavar="FILE",
        help="a .png, .pdf or .svg (default: curves.png)",
    )
    parser.add_argument("--metric", type=str.lower, choices=("reward", "success"), default="reward", help="the y axis")
    parser.add_argument("--x", type=str.lower, choices=("steps", "time"), default="steps", help="the x axis")
    options.add_force(parser)


def run(args: argparse.Namespace) -> None:
    from zoo.evaluation.plot import draw_curves

    draw_curves(args.runs, args.out, metric=args.metric, x=args.x, force=args.force)
    print_text(str(args.out))

"""Start a new run from an agent's weights, with its own counters, schedules and optimizer.

The env may have other spaces: new inputs enter with weights of zero, and new actions get fresh outputs.
"""

import argparse

from zoo.cli.options import add_source
from zoo.cli.train_options import add_run_arguments, run_and_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_run_arguments(parser, "steps to train")
    parser.add_argument(
        "--freeze",
        nargs="+",
        action="extend",
        metavar="LAYER",
        help="keep these as they are, such as policy_net.0; `none` thaws the source's",
    )
    parser.set_defaults(finetune=True)


def run(args: argparse.Namespace) -> None:
    run_and_report(args)

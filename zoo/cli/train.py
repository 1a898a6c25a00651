"""Train an agent from a recipe."""

import argparse

from zoo.cli.train_options import add_run_arguments, run_and_report
from zoo.errors import ZooError
from zoo.recipes.algorithms import ALGORITHMS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--algo", help=", ".join(ALGORITHMS))
    add_run_arguments(parser, "steps to train (default: the recipe's)")
    recipe = parser.add_argument_group("where the recipe comes from").add_argument
    recipe("-c", "-conf", "--conf-file", metavar="FILE", help="your own YAML, in RL Zoo's format")
    recipe("--conf", "-yaml", "--yaml-file", dest="conf_file", help=argparse.SUPPRESS)  # as RL Zoo's users write it
    recipe("--preset", metavar="NAME", help="a named variant of the env's recipe, such as envpool")
    recipe("--like", metavar="SOURCE", help="start afresh with another checkpoint's algorithm and hyperparameters")
    recipe(
        "-i", "--trained-agent", dest="source", metavar="SOURCE", help="go on from a checkpoint, as `zoo resume` does"
    )
    recipe("--load-best", action="store_true", help="with -i, take the run's best model instead of its last")


def run(args: argparse.Namespace) -> None:
    if args.source and (args.conf_file or args.preset or args.like):
        raise ZooError(
            "-i keeps the checkpoint's recipe. Change it with --hyperparams, not --conf-file, --preset or --like."
        )
    run_and_report(args)

"""Finish a run's planned steps, or train N more.

An unfinished local run goes on exactly, in its own folder. Anything else starts a new run that records its parent.
"""

import argparse

from zoo.cli.options import add_source
from zoo.cli.train_options import add_run_arguments, run_and_report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    add_run_arguments(parser, "steps to train from here (default: those that the run has left)")


def run(args: argparse.Namespace) -> None:
    run_and_report(args)

"""Rewrite a checkpoint so that today's stock SB3 loads it whole, without gym or bytecode.

The source is left alone. Normalisation statistics go inside the new zip, and beside it for stock SB3.
"""

import argparse

from zoo.cli.options import add_force, add_hyperparams, add_json, add_source, add_trust, picked
from zoo.cli.output import print_json
from zoo.cli.text import fields, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("-o", "--output", required=True, metavar="OUT.zip", help="the zip to write")
    parser.add_argument("--env", help="the env id to record, for a source that has none")
    add_hyperparams(parser)
    add_trust(parser)
    add_force(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from zoo.agents.migrate import migrate

    done = migrate(args.source, args.output, **picked(args, "hyperparams env trust force load_best statistics"))
    if args.json:
        print_json(done)
        return
    version = f" (SB3 {done['sb3_version']})" if done["sb3_version"] else ""
    facts = [
        ("from", done["source"] + version),
        ("agent", done["algorithm"] + (f" on {done['env']}" if done["env"] else "")),
        ("statistics", done["statistics"]),
        ("changes", f"{len(done['changes'])}, noted above and recorded in the zip" if done["changes"] else "none"),
        ("weights", "read back and verified"),
    ]
    show([("title", f"Wrote {done['out']}"), *fields(facts)])

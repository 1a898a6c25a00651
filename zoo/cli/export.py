"""Write an agent as one ONNX graph or one C header, from raw observation to env action.

It is checked against the agent's own predict before it is written.
"""

import argparse
from pathlib import Path

from zoo.cli.options import add_env, add_force, add_json, add_source, add_trust, picked
from zoo.cli.output import print_json, print_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    kinds = "a .onnx, or a .h for C (default: policy.onnx)"
    parser.add_argument("-o", "--out", type=Path, default="policy.onnx", metavar="FILE", help=kinds)
    parser.add_argument("--prefix", metavar="NAME", help="what a C header's names begin with (default: the file's)")
    for add in (add_env, add_trust, add_force, add_json):
        add(parser)


def run(args: argparse.Namespace) -> None:
    from zoo.exporting.export import export

    names = "prefix env env_kwargs gym_packages trust load_best statistics force"
    result = export(args.source, args.out, **picked(args, names))
    if args.json:
        print_json(result)
        return
    print_text(f"Wrote {result['path']}{', with its normalisation statistics' * result['normalized']}")
    if "function" in result:
        print_text(f"  {result['function']}")
    else:
        for side in ("input", "output"):
            for tensor in result[f"{side}s"]:
                print_text(f"  {side:<6}  {tensor['name']}: {tensor['dtype']}[{', '.join(map(str, tensor['shape']))}]")
    if check := result["check"]:
        nearness = f"to within {check['max_error']:.1e}" if check["max_error"] else "exactly"
        matched = check["observations"] - check["different_actions"]
        print_text(f"It matches predict {nearness} on {matched} observations.")
    if result["wrappers"]:
        print_text("\n  ".join(["The caller must still apply these wrappers, innermost first:", *result["wrappers"]]))

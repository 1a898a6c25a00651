"""Download an agent from the Hugging Face Hub into a folder."""

import argparse

from zoo.cli import options, rl_zoo_flags
from zoo.cli.output import print_json, print_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repo_id", metavar="REPO_ID", help="owner/repo, hf://owner/repo[@revision][/file] or a URL")
    parser.add_argument("-o", "--output", metavar="DIR", help="default: the repo's name, in the current folder")
    options.add_statistics(parser)
    options.add_force(parser)
    options.add_json(parser)
    rl_zoo = rl_zoo_flags.add_naming(parser, repo=True)
    rl_zoo.add_argument("--env", help="the repo is sb3/ALGO-ENV, unless -orga or -name says otherwise")
    rl_zoo.add_argument("--verbose", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> None:
    from zoo.sources.pull import pull
    from zoo.sources.source import read_origin

    repo_id = rl_zoo_flags.repo_of(args, default_owner="sb3")
    out = args.output or (rl_zoo_flags.new_run_folder(args) if args.folder else None)
    folder = pull(repo_id, out, statistics=args.statistics, force=args.force)
    if args.json and (origin := read_origin(folder)):
        print_json({"repo": origin.repo_id, "commit": origin.commit, "folder": folder, "files": sorted(origin.files)})
    else:
        print_text(str(folder))

"""Download an agent from the Hugging Face Hub into a folder."""

import argparse

from zoo.cli import options
from zoo.cli.output import print_json, print_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repo_id", metavar="REPO_ID", help="owner/repo, hf://owner/repo[@revision][/file] or a URL")
    parser.add_argument("-o", "--output", metavar="DIR", help="default: the repo's name, in the current folder")
    options.add_force(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from zoo.sources.pull import pull
    from zoo.sources.source import read_origin

    folder = pull(args.repo_id, args.output, force=args.force)
    if args.json and (origin := read_origin(folder)):
        print_json({"repo": origin.repo_id, "commit": origin.commit, "folder": folder, "files": sorted(origin.files)})
    else:
        print_text(str(folder))

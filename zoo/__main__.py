import os
import sys


def run(arguments: list[str]) -> int:
    """`python -m` puts the current folder, a download maybe, first on the path. It goes before anything is imported."""
    home = os.path.dirname(os.path.dirname(__file__))  # noqa: PTH120 (pathlib is not imported yet)
    if not sys.flags.safe_path and sys.path[0] != home:
        del sys.path[0]
    from zoo.cli.main import main

    return main(arguments)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))

"""`from zoo.train import train`, and `python -m zoo.train` for `zoo train`."""

import sys

if __name__ == "__main__":
    from zoo.__main__ import run

    sys.exit(run(["train", *sys.argv[1:]]))

from zoo.api import train

__all__ = ["train"]

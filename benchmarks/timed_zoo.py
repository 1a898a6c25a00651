"""The `zoo` command with a clock in it: `python -m benchmarks.timed_zoo CALLBACK train ...`.

The clock is not named in the recipe, since a run with a user's callback keeps all its envs in one process.
"""

import sys
from unittest.mock import patch

from benchmarks import clock
from zoo.cli.main import main

if __name__ == "__main__":
    with patch("zoo.training.prepare.fresh.recipe_callbacks", return_value=[getattr(clock, sys.argv[1])()]):
        sys.exit(main(sys.argv[2:]))

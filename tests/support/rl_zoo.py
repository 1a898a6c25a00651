"""The real RL Zoo and `huggingface_sb3`, which have an environment of their own."""

import os
import subprocess
from pathlib import Path

import pytest

PYTHON = Path(__file__).parents[2] / "build/rl-zoo/bin/python"
needs_rl_zoo = pytest.mark.skipif(not PYTHON.exists(), reason="`make test-slow` installs RL Zoo")


def theirs(*arguments, succeeds=True):
    env = os.environ | {"TRUST_REMOTE_CODE": "True", "SDL_VIDEODRIVER": "dummy"}
    done = subprocess.run([PYTHON, *arguments], capture_output=True, text=True, env=env, timeout=600)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr * (not succeeds)

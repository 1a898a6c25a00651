import subprocess
import sys

import pytest

import zoo
from zoo.cli.main import COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(zoo_cli, command):
    assert command in zoo_cli().stdout
    assert zoo_cli(command, "--help").stdout.startswith(f"usage: zoo {command}")


def test_a_misspelt_command_gets_a_suggestion(zoo_cli):
    outcome = zoo_cli("inpsect", "x")
    assert outcome.status == 2
    assert "Did you mean inspect" in outcome.stderr


def test_help_imports_no_torch():
    code = (
        "import sys; from zoo.cli.main import main\ntry: main(['--help'])\nfinally: assert 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


def test_the_public_names_are_all_there():
    assert all(callable(getattr(zoo, name)) for name in zoo.__all__)

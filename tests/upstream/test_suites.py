"""SB3's and sb3-contrib's own tests pass with every `learn` sent through `zoo.learn`."""

import subprocess
import sys
import tarfile
from importlib.metadata import version
from pathlib import Path

import pytest

DOWNLOADS = Path(__file__).parents[2] / "build/upstream"


@pytest.mark.slow
@pytest.mark.parametrize("package", ["stable_baselines3", "sb3_contrib"])
def test_their_tests_pass_through_zoo(package, tmp_path):
    name = f"{package}-{version(package)}"
    source = DOWNLOADS / f"{name}.tar.gz"
    if not source.exists():
        pytest.skip(f"{source.name} is absent; `make test-slow` downloads it")
    with tarfile.open(source) as archive:  # without the package itself, so that the installed one is tested
        wanted = [each for each in archive if each.name.startswith((f"{name}/tests/", f"{name}/pyproject.toml"))]
        archive.extractall(tmp_path, wanted, filter="data")
    files = [path for path in sorted((tmp_path / name).glob("tests/test_*.py")) if ".learn(" in path.read_text()]
    assert files
    command = [sys.executable, "-m", "pytest", "-p", "tests.upstream.through_zoo", "--quiet", "--tb=short", *files]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr

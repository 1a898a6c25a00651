import importlib.util
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.mishaps import mishap
from tests.support.sweeps import QUICK, TINY, weights

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra `ray`")
# Ray probes outside addresses, so it only ever runs where there is no outside.
SEALED = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def can_seal():
    check = [*SEALED, "ip", "link", "set", "lo", "up"]
    return shutil.which("unshare") and subprocess.run(check, capture_output=True).returncode == 0


def test_an_address_where_nothing_listens_is_refused_without_starting_ray(zoo_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("Ray was started"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        outcome = zoo_cli("sweep", "--algo", "a2c", "--env", "CartPole", "-f", tmp_path, "--ray", address)
    assert outcome.status == 2
    assert f"Can't join the Ray cluster at {address}" in outcome.stderr


@pytest.mark.slow
def test_a_cluster_that_loses_a_node_gives_the_local_results(zoo_cli, tmp_path):
    if not can_seal():
        pytest.skip("no network namespace can be made here")
    what = ["--algo", "ppo", "--env", "CartPole", "--seeds", "4", "-n", "2048", "--save-freq", "512", *QUICK]
    sweep = ["sweep", *what, "--hyperparams", *TINY, mishap(tmp_path, at=600), "--json"]
    with tempfile.TemporaryDirectory() as disk:  # shorter than tmp_path, which Ray's socket names need
        cluster = [sys.executable, "-m", "tests.support.ray_cluster", disk, tmp_path, *sweep, "-f", f"{disk}/sweep"]
        subprocess.run([*SEALED, *cluster], env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, timeout=1200)
        shutil.move(f"{disk}/sweep", tmp_path / "ray")

    processes, importing = zip(*json.loads((tmp_path / "gpu.json").read_text()), strict=True)
    assert len(set(processes)) == 2
    assert not any(importing)
    interrupted, bereaved = ((tmp_path / f"{name}.err").read_text() for name in ("interrupted", "bereaved"))
    assert json.loads((tmp_path / "statuses.json").read_text()) == [130, 0], interrupted + bereaved
    assert "run the same command again" in interrupted
    assert "Traceback" not in interrupted + bereaved
    (lost,) = re.findall(r"(\S+): its worker was lost", bereaved)
    assert "from step" in (tmp_path / "ray" / lost / "worker.log").read_text()

    local = zoo_cli(*sweep, "-f", tmp_path / "local").json
    assert json.loads((tmp_path / "bereaved.out").read_text())["results"] == local["results"]
    for run in local["runs"]:
        assert weights(tmp_path / "ray/ppo" / Path(run["run"]).name) == weights(run["run"])

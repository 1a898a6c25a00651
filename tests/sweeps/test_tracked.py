import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from importlib.util import find_spec

import pytest

from tests.support.sweeps import QUICK, TINY
from zoo.evaluation.plot import read_groups


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("trackio"), reason="needs the trackio extra")
def test_each_run_is_tracked_under_its_path_and_the_seeds_still_share_a_line(zoo_cli, tmp_path):
    what = ["--algo", "ppo", "--env", "CartPole", "--seeds", "2", "-n", "128", "--hyperparams", *TINY, *QUICK]
    sweep = ["sweep", *what, "-f", str(tmp_path / "poles")]
    local = {"TRACKIO_DIR": str(tmp_path / "store"), "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    # In this process, the workers would have the environment of the first sweep that it ran.
    subprocess.run([sys.executable, "-m", "zoo", *sweep, "--track", "trackio"], env=os.environ | local, check=True)
    with closing(sqlite3.connect(tmp_path / "store/sb3.db")) as store:
        names = sorted(name for (name,) in store.execute("select distinct run_name from metrics"))
        assert all("poles" in str(config) for (config,) in store.execute("select config from configs"))
    assert [name.rpartition("-")[0] for name in names] == ["ppo/CartPole-v1_seed1", "ppo/CartPole-v1_seed2"]
    assert [group.seeds for group in read_groups(tmp_path / "poles")] == [2]
    assert zoo_cli(*sweep).status == 0

"""The example of self-play, whose callback fills a pool of opponents that its envs draw from."""

import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import zoo
from tests.support.runs import differing

EXAMPLE = Path(__file__).parents[2] / "examples/self_play.py"


def run_example(monkeypatch, *args):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *map(str, args)])
    return runpy.run_path(str(EXAMPLE), run_name="__main__")


def test_it_is_killed_in_its_second_round_and_run_again(tmp_path, monkeypatch, capsys):
    args, whole, killed = ["--rounds", "3", "--steps", "1024", "--folder"], tmp_path / "whole", tmp_path / "killed"
    run_example(monkeypatch, *args, whole)
    scores = capsys.readouterr().out

    with subprocess.Popen([sys.executable, EXAMPLE, *args, killed], stderr=subprocess.DEVNULL) as process:
        while not any(int(point.stem) > 1024 for point in killed.glob("resume/0*.zip")):
            assert process.poll() is None
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL

    run_example(monkeypatch, *args, killed)
    again = capsys.readouterr()
    assert "is at step 1,024 already" in again.err
    assert "exact" not in again.err
    assert again.out == scores
    assert differing(killed / "TicTacToe.zip", whole / "TicTacToe.zip") == []


@pytest.mark.slow
def test_it_learns_to_beat_a_random_player(tmp_path, monkeypatch):
    example = run_example(monkeypatch, "--folder", tmp_path)
    result = zoo.evaluate(tmp_path, env=example["TicTacToe"], episodes=2000, seed=1000)
    assert result["success_rate"] > 0.8  # a random player wins 44% of these games

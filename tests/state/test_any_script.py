"""The rule of `zoo.learn`: the bits of `model.learn`, and killed anywhere a script ends as if it had not been."""

import contextlib
import functools
import importlib.util
import random
import sys
from pathlib import Path

import pytest

import zoo

PARTS = Path(__file__).parents[1] / "support/script_parts.py"


def fresh_parts():
    spec = importlib.util.spec_from_file_location("script_parts", PARTS)
    sys.modules[spec.name] = parts = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(parts)
    return parts


def run(learn, choices, kill_at=None):
    parts, calls = fresh_parts(), iter(range(1, 10**9))
    # The kill comes from outside the script, so it is a library's function, which no resume point looks into.
    is_due = eval("lambda: next(calls) == at", {"__name__": "math", "calls": calls, "at": kill_at})
    with contextlib.suppress(parts.Killed):
        return parts.script(learn, is_due, **choices)


def stock(model, *args, **kwargs):
    model.learn(*args, **kwargs)


def assert_rule(choices, folder, capsys, engine, kills):
    learn = functools.partial(zoo.learn, engine=engine, save_freq=14, num_threads=1, progress_bar=False)
    expected = run(stock if engine == "sb3" else functools.partial(learn, folder=folder / "whole"), choices)
    learn = functools.partial(learn, folder=folder / "killed")
    for at in kills:
        run(learn, choices, at)
    assert run(learn, choices) == expected, choices
    assert run(learn, choices) == expected, choices  # now that every round is finished
    said = capsys.readouterr().err
    assert "not exact" not in said, (choices, said)
    assert "can't hold" not in said, (choices, said)


def assert_rule_for_seed(seed, folder, capsys):
    rng = random.Random(seed)
    choices = fresh_parts().choose(rng)
    steps = sum(steps for steps, _ in choices["rounds"]) // choices["n_envs"]
    kills = [rng.randint(1, steps) for _ in range(rng.choice([1, 2]))]
    assert_rule(choices, folder, capsys, rng.choice(["sb3", "auto"]), kills)


@pytest.mark.parametrize("seed", range(8))
def test_a_random_script(seed, tmp_path, capsys):
    assert_rule_for_seed(seed, tmp_path, capsys)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8, 300))
def test_many_more_random_scripts(seed, tmp_path, capsys):
    assert_rule_for_seed(seed, tmp_path, capsys)


def test_a_simulator_under_a_wrapper_with_state(tmp_path, capsys):
    choices = {"env": "box2d", "holder": "env", "rounds": [(32, True), (32, False)]}
    assert_rule(choices, tmp_path, capsys, "sb3", [60])


@pytest.mark.parametrize("state", fresh_parts().STATES)
def test_each_kind_of_state(state, tmp_path, capsys):
    assert_rule({"state": state, "holder": "later", "rounds": [(40, True)]}, tmp_path, capsys, "sb3", [35])

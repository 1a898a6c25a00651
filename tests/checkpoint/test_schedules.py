"""A schedule is recovered exactly or not at all. The old releases' fixtures cover each Python's bytecode."""

import base64
import functools
import json
import math
import warnings
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import utils

import zoo
from tests.support.checkpoints import changed, old, pickled
from zoo.agents.schedules import sb3_schedule
from zoo.checkpoint.formats.inert import Unknown
from zoo.checkpoint.formats.schedules import read_schedule
from zoo.checkpoint.formats.unpickle import unpickle
from zoo.recipes.schedules import parse_schedule
from zoo.recipes.values import Linear


def recover(source, **scope):
    """Pickle an expression's function by value, as a training script's is, and read it back."""
    with warnings.catch_warnings(action="ignore"):
        function = eval(
            source, {"__name__": "__main__", "math": math, "partial": functools.partial, **vars(utils), **scope}
        )
    return function, read_schedule(unpickle(cloudpickle.dumps(function)).value)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("lambda _: 3e-4", 3e-4),
        ("lambda p: p * 2.5e-4", Linear(2.5e-4)),
        ("lambda p, start=0.5: start * p", Linear(0.5)),
        ("(lambda a, b: lambda p: b + p * (a - b))(1e-3, 1e-5)", Linear(1e-3, 1e-5)),
        ("lambda p: max(0.25, p)", Linear(1.0, 0.25, 0.75)),
        ("partial(lambda rate, p: rate * p, 0.01)", Linear(0.01)),
        ("constant_fn(0.2)", 0.2),
        ("get_linear_fn(1.0, 0.05, 0.1)", Linear(1.0, 0.05, 0.1)),
        ("get_schedule_fn(get_schedule_fn(get_linear_fn(0.3, 0.1, 1.0)))", Linear(0.3, 0.1)),
        ("FloatSchedule(get_schedule_fn(0.2))", 0.2),
        ("FloatSchedule(LinearSchedule(1e-3, 1e-4, 0.5))", Linear(1e-3, 1e-4, 0.5)),
    ],
)
def test_constant_and_linear_forms_are_recovered(source, expected):
    assert recover(source)[1] == expected


@pytest.mark.parametrize(
    "source",
    [
        "lambda p: p * p",
        "lambda p: 1e-3 * p ** 2",
        "lambda p: 1 / (2 - p)",
        "lambda p: math.cos(p)",
        "lambda p: 1e-3 if p > 0.5 else 1e-4",
        "lambda p: 1e-3 if p == 0.5 else 1e-4",
        "lambda p: min(0.5, p)",
        "lambda p: round(p)",
        "(lambda f: lambda p: f(1 - p))(get_linear_fn(1.0, 0.0, 0.5))",
        "(lambda float: lambda p: float(p))(math.sqrt)",
        "(lambda rates: lambda p: rates[0] * p)([0.1])",
    ],
)
def test_other_functions_are_never_guessed(source):
    assert isinstance(recover(source)[1], Unknown)


def test_a_global_that_hides_a_builtin_is_not_taken_for_it():
    assert isinstance(recover("lambda p: max(0.25, p)", max=min)[1], Unknown)


TERMS = st.recursive(
    st.sampled_from(["p", "p", "0.5", "2", "0.1", "rate"]),
    lambda terms: st.builds(
        str.format,
        st.sampled_from(
            [
                "({} + {})",
                "({} - {})",
                "({} * {})",
                "({} / {})",
                "max({}, {})",
                "min({}, {})",
                "({} if p > 0.5 else {})",
                "(-{} + float({}))",
            ]
        ),
        terms,
        terms,
    ),
    max_leaves=5,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(TERMS)
def test_whatever_is_recovered_equals_the_function(term):
    function, schedule = recover(f"lambda p: {term}", rate=3e-4)
    for progress in () if isinstance(schedule, Unknown) else (1.0, 0.9, 0.6, 0.5, 0.31, 0.07, 0.0):
        assert (schedule(progress) if callable(schedule) else schedule) == pytest.approx(function(progress), abs=1e-9)


def test_rl_zoos_schedule_class_needs_no_rl_zoo(tmp_path):
    stored = b"\x80\x02crl_zoo3.utils\nSimpleLinearSchedule\n)\x81}Vinitial_value\nF0.002\nsb."
    model = zoo.load(changed(tmp_path / "m.zip", learning_rate=pickled(stored))).model
    assert model.lr_schedule(0.5) == pytest.approx(0.001)


def test_an_agent_with_an_unknown_schedule_predicts_but_does_not_train():
    model = zoo.load(old("2.5.0-schedule-nonlinear")).model
    assert model.predict([0, 0, 0, 0])[0] in (0, 1)
    with pytest.raises(zoo.ZooError, match="learning_rate is unknown"):
        model.lr_schedule(1.0)


@pytest.mark.parametrize("command", ["migrate", "resume"])
def test_an_unknown_schedule_is_asked_for(command, zoo_cli, tmp_path):
    flags = ["-o", tmp_path / "new.zip"] if command == "migrate" else ["-f", tmp_path, "-n", 16, "--env", "CartPole"]
    outcome = zoo_cli(command, old("2.5.0-schedule-nonlinear"), *flags)
    assert outcome.status == 2
    assert "--hyperparams learning_rate:VALUE clip_range:VALUE" in outcome.stderr
    assert not list(tmp_path.rglob("*.zip"))


def test_config_yml_supplies_an_unknown_schedule(tmp_path):
    path = changed(tmp_path / "m.zip", old("2.5.0-schedule-nonlinear"))
    (tmp_path / "config.yml").write_text("n_timesteps: 32\nlearning_rate: lin_1e-3\nclip_range: 0.1\n")
    done = zoo.migrate(path, tmp_path / "out" / "new.zip")
    stored = zoo.inspect(done["out"])["hyperparameters"]
    assert stored["learning_rate"] == "lin_0.001"
    assert stored["clip_range"] == 0.1
    assert any("taken from config.yml" in change for change in done["changes"])


def test_a_label_that_the_values_do_not_bear_out_is_ignored():
    stored = sb3_schedule(parse_schedule("step_1_0.5@0.5"))
    stored.schedule = "cos_1e-3"
    read = read_schedule(unpickle(cloudpickle.dumps(stored)).value)
    assert read.shape == "table"
    assert read(0.75) == 1
    assert read(0.5) == 0.5


def test_a_users_own_numpy_table_is_read():
    function, read = recover("partial(np.interp, xp=[0, 0.5], fp=[0, 0.25])", np=np)
    assert [read(p) for p in (1, 0.5, 0.25, 0)] == [function(p) for p in (1, 0.5, 0.25, 0)]
    assert isinstance(recover("partial(np.interp, xp=[1, 0], fp=[0, 1])", np=np)[1], Unknown)


def test_schedules_saved_by_python_3_14_are_recovered():
    stored = json.loads((Path(__file__).parent.parent / "fixtures" / "schedules_3_14.json").read_text())
    assert [read_schedule(unpickle(base64.b64decode(text)).value) for text in stored.values()] == [
        0.2,
        Linear(2.5e-4),
        Linear(1.0, 0.25, 0.75),
        Linear(1.0, 0.05, 0.1),
        Linear(0.0, 2.0),
        Unknown("the stored function <lambda> is not provably constant or linear"),
    ]

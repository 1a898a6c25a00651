"""Every form of schedule: its values, its spelling, and what a zip makes of it."""

import math
import pickle

import pytest
from stable_baselines3 import PPO

import zoo
from zoo.agents.schedules import sb3_schedule
from zoo.api import train
from zoo.checkpoint.formats.schedules import read_schedule
from zoo.checkpoint.formats.unpickle import unpickle
from zoo.checkpoint.read import read_checkpoint
from zoo.recipes.checks import check_values
from zoo.recipes.parse import parse_recipe
from zoo.recipes.serialize import serialize_recipe
from zoo.recipes.tabulate import tabulate
from zoo.recipes.values import Linear, Name

FORMS = {  # the value by the share of the run that is done
    "cos_1e-3": lambda x: 5e-4 * (1 + math.cos(math.pi * x)),
    "COS_0.2_0.1_0.5": lambda x: 0.1 + 0.05 * (1 + math.cos(math.pi * min(2 * x, 1))),
    "exp_1e-3_1e-5": lambda x: 1e-3 * 0.01**x,
    "step_1e-3_1e-4@0.3_1e-5@0.8": lambda x: 1e-3 if x < 0.3 else 1e-4 if x < 0.8 else 1e-5,
    "piecewise_1_3@0.25_0@1": lambda x: min(1 + 8 * x, 4 - 4 * x),
    "warmup_0.1_3e-4": lambda x: 3e-4 * min(10 * x, 1),
    "warmup_0.2_lin_1": lambda x: min(5 * x, (1 - x) / 0.8),
    "warmup_0.2_cos_1_0.5": lambda x: 5 * x if x < 0.2 else 0.75 + 0.25 * math.cos(math.pi * (x - 0.2) / 0.8),
    "warmup_0.1_step_1_0.5@0.5": lambda x: min(10 * x, 1) if x < 0.5 else 0.5,
}
SHARES = [0, 0.0004, 0.1, 0.2999, 0.3, 1 / 3, 0.5, 0.77777, 0.8, 0.97, 1]


def parsed(value):
    return parse_recipe({"learning_rate": value}, "test")["learning_rate"]


def assert_survives(schedule):
    assert parsed(serialize_recipe({"learning_rate": schedule})["learning_rate"]) == schedule
    stored = pickle.dumps(sb3_schedule(schedule))
    assert b"zoo" not in stored
    assert read_schedule(unpickle(stored).value) == schedule
    assert [pickle.loads(stored)(1 - x) for x in SHARES] == [schedule(1 - x) for x in SHARES]


@pytest.mark.parametrize("text", FORMS)
def test_a_form_has_its_values_wherever_it_is_stored(text):
    schedule = parsed(text)
    assert [schedule(1 - x) for x in SHARES] == pytest.approx([FORMS[text](x) for x in SHARES], rel=1e-5, abs=1e-9)
    assert schedule(-0.1) == schedule.end
    assert_survives(schedule)
    halved = schedule.ending_at(schedule.end_fraction / 2)
    assert halved(1 - 0.07) == pytest.approx(schedule(1 - 0.14))
    assert_survives(halved)


@pytest.mark.parametrize(
    "text",
    [
        *("cos_", "cos_a", "cos_1_2_3_4", "cos_1_0_0", "cos_nan", "cos_-1", "exp_1e-3", "exp_1_0", "lin_1_0_-1"),
        *("step_1", "step_1_2", "step_1_2@0.5_3@0.4", "warmup_0.1", "warmup_500_3e-4", "warmup_0.5_cos_1_0_0.4"),
        "cosine",
    ],
)
def test_a_misspelt_schedule_is_refused(text):
    with pytest.raises(zoo.ZooError, match="schedule"):
        check_values({"learning_rate": parsed(text)}, {})


def test_a_dotted_name_is_a_function():
    assert [parsed(text) for text in ("rates.cosine", "rates:cosine", "cos_rates.slow")] == [
        Name("rates.cosine"),
        Name("rates.cosine"),
        Name("cos_rates.slow"),
    ]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda _: 3e-4, 3e-4),
        (lambda p: 1e-3 * p, Linear(1e-3)),
        (lambda p: max(1 / 3, p), Linear(1, 1 / 3, 0.6666666666667)),
    ],
)
def test_constant_and_linear_functions_are_recognised(function, expected):
    assert tabulate(function, "learning_rate") == expected


@pytest.mark.parametrize("formula", [*FORMS.values(), lambda x: min(x / 1e-5, 1), lambda x: 1 if x < 1 / 3 else 2])
def test_a_table_follows_its_function(formula):
    def function(progress):
        return formula(1 - progress)

    table = tabulate(function, "learning_rate")
    for progress in (1 - x for x in (*SHARES, 3e-6, 1 / 3 - 1e-9)):
        assert table(progress) == pytest.approx(function(progress), rel=2e-4, abs=1e-10)
    if not isinstance(table, Linear):
        assert_survives(table)
        assert_survives(table.ending_at(0.07))
        assert_survives(table.ending_at(3.3))


def test_a_function_may_fail_at_an_end_but_not_everywhere():
    assert tabulate(lambda p: 1 / math.sqrt(1 - p), "learning_rate")(0.75) == 2
    with pytest.raises(zoo.ZooError, match="clip_range schedule, which fails when it is called: division by zero"):
        tabulate(lambda p: 1 / 0, "clip_range")


def test_a_run_trains_with_its_forms_and_stock_sb3_gets_them_back(tmp_path):
    hyperparams = {"learning_rate": "warmup_0.25_cos_1e-3", "clip_range": lambda p: 0.2 * p * p, "n_epochs": 1}
    hyperparams |= {"n_envs": 1, "n_steps": 16, "batch_size": 16}
    options = {"log_folder": tmp_path, "engine": "sb3", "eval_freq": -1, "eval_episodes": 1}
    run = train("ppo", "CartPole", n_timesteps=32, hyperparams=hyperparams, **options)
    stock = PPO.load(run / "CartPole-v1.zip")
    assert [stock.lr_schedule(p) for p in (0.875, 0.375)] == pytest.approx([5e-4, 5e-4])
    assert stock.clip_range(0.5) == pytest.approx(0.05)
    stored = read_checkpoint(run / "CartPole-v1.zip")
    assert stored.hyperparameters["learning_rate"] == parsed("warmup_0.25_cos_1e-3")
    assert stored.hyperparameters["clip_range"] == stored.manifest.recipe["clip_range"]
    assert zoo.inspect(zoo.resume(run, 16, **options))["num_timesteps"] == 48

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo import ZooError
from zoo.agents.build import check_recipe
from zoo.recipes.algorithms import ALGORITHMS
from zoo.recipes.allow_list import is_allowed
from zoo.recipes.lookup import file_recipe, shipped_entries
from zoo.recipes.parse import names_in, parse_literal, parse_recipe
from zoo.recipes.serialize import serialize_recipe
from zoo.recipes.values import Linear, Name
from zoo.recipes.yaml_files import dump_yaml, parse_yaml


@pytest.fixture
def read(tmp_path):
    def read(text, env="CartPole-v1"):
        (tmp_path / "r.yml").write_text(text)
        return file_recipe(tmp_path / "r.yml", env)

    return read


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_shipped_recipe_is_valid_and_survives_a_config_file(algorithm):
    entries = shipped_entries(algorithm)
    assert entries
    for env, entry in entries.items():
        recipe = parse_recipe(entry, env)
        check_recipe(ALGORITHMS[algorithm], recipe)
        assert all(map(is_allowed, names_in(recipe)))
        assert parse_recipe(parse_yaml(dump_yaml(serialize_recipe(recipe)), env), env) == recipe


@pytest.mark.parametrize(
    ("line", "recipe"),
    [
        *[(f"n_timesteps: {n}", {"n_timesteps": 10**6}) for n in ("1e6", "1.0E6", "1,000,000", "'1e6'", "10**6")],
        ("Learning_Rate: LIN_1e-3", {"learning_rate": Linear(0.001)}),
        ("clip_range: lin_0.2_0.1_0.5", {"clip_range": Linear(0.2, 0.1, 0.5)}),
        ("policy_kwargs: {net_arch: ['64']}", {"policy_kwargs": {"net_arch": [64]}}),
        ("policy_kwargs.net_arch: {pi: [64]}", {"policy_kwargs": {"net_arch": {"pi": [64]}}}),
        ("normalize: 'True'", {"normalize": True}),
        ("policy_kwargs: {activation_fn: nn.ReLU}", {"policy_kwargs": {"activation_fn": Name("torch.nn.ReLU")}}),
        ("train_freq: (1, 'episode')", {"train_freq": (1, "episode")}),
    ],
)
def test_values_as_people_type_them(read, line, recipe):
    assert repr(read(f"cartpole:\n\t{line}\n")) == repr(read(line)) == repr(recipe)


def test_the_nearest_entry_wins(read):
    text = "default: {gamma: 0.1}\nCartPole-v0: {gamma: 0.2}\nCartPole-v1: {gamma: 0.3}\n"
    envs = ("Acrobot-v1", "CartPole-v0", "CartPole-v1", "CartPole-v2")
    assert [read(text, env)["gamma"] for env in envs] == [0.1, 0.2, 0.3, 0.3]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no recipe"),
        ("CartPoll-v1:\n  gamma: 1", "Did you mean CartPoll-v1"),
        ("CartPole-v1:\ngamma: 1", "Indent"),
        ("gamma: 0.9\ngamma: 0.8", "line 2 gives 'gamma' a second value"),
        ("gamma: [1\nn_envs: 2", "line 2 is not valid YAML"),
        ("gamma: !!python/object/apply:os.getcwd []", "nothing in a recipe is run"),
        ("policy_kwargs: __import__('os')", "would run code"),
        ("gamma: 9**9**9**9", "can't read gamma"),
        ("policy_kwargs: small\npolicy_kwargs.net_arch: [8]", "policy_kwargs is small, not a mapping"),
        ("CartPole:\n\tgamma: 1\n  n_envs: 2", "line 3 .* not tabs"),
        (BOMB, "expands to more than"),
        ("gamma: " + "[" * 50_000, "levels deep"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_names_its_fault(read, text, message):
    with pytest.raises(ZooError, match=message):
        read(text)


def test_env_arguments_keep_their_text():
    typed = ["dense", "a/b.xml", "2024-01", "1e-3", "-5", "true", "None", "[1, 2]", "'7'"]
    assert [parse_literal(text) for text in typed] == ["dense", "a/b.xml", "2024-01", 1e-3, -5, True, None, [1, 2], "7"]


PIECES = [
    "dict(",
    ")",
    "[",
    "]",
    "{",
    "}",
    ",",
    "=",
    ":",
    " ",
    "'",
    "*",
    "-",
    ".",
    "1",
    "e9",
    "lin_",
    "nn.",
    "a",
    "!!",
    "\n",
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from(["gamma", "policy_kwargs", "env_wrapper", "train_freq"]), st.lists(st.sampled_from(PIECES)))
def test_any_text_gives_a_recipe_or_a_zoo_error(key, pieces):
    try:
        recipe = parse_recipe(parse_yaml(f"{key}: {''.join(pieces)}", "text"), "text")
        check_recipe(ALGORITHMS["sac"], recipe)
    except ZooError:
        return
    assert key in serialize_recipe(recipe)

"""Whatever the env's spaces and mistakes, a run trains or is refused with a remedy."""

import json
import random
import sys
import types
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import zoo
from zoo.agents.checks import check_model
from zoo.recipes.algorithms import ALGORITHMS

VECTOR = Box(-1, 1, (3,))
OBSERVATIONS = [
    VECTOR,
    Box(-np.inf, np.inf, (2, 2), np.float64),
    Box(-1, 1, ()),
    Box(0, 9, (2,), np.int64),
    Box(0, 255, (8, 8, 3), np.uint8),
    Box(0, 255, (36, 36, 1), np.uint8),
    Discrete(4),
    Discrete(4, start=2),
    MultiDiscrete([2, 3], start=[1, -1]),
    MultiDiscrete([[2, 3], [2, 2]]),
    MultiBinary(3),
    MultiBinary([2, 2]),
    Text(4),
    Sequence(Discrete(2)),
    Tuple([Discrete(3, start=1), VECTOR]),
    Dict(a=VECTOR, b=Box(0, 1, (1,))),
    Dict(a=VECTOR, b=Discrete(3, start=1)),
    Dict(a=Dict(b=VECTOR), c=Tuple([Discrete(2), VECTOR])),
    Dict(a=VECTOR, b=Text(4)),
    Dict(a=VECTOR, b=Box(0, 255, (8, 8, 3), np.uint8)),
    Dict({"a.b": VECTOR}),
    Dict(a=Box(-1, 1, ())),
]
ACTIONS = [
    Box(-1, 1, (2,)),
    Discrete(3),
    Box(-2, 2, (2, 2), np.float64),
    Box(-1, 1, ()),
    Box(-np.inf, np.inf, (1,)),
    Box(0, 5, (2,), np.int64),
    Box(np.float32([0, 1]), np.float32([1, 1])),
    Discrete(3, start=1),
    MultiDiscrete([2, 3]),
    MultiDiscrete([2, 3], start=[1, -1]),
    MultiDiscrete([[2, 2], [2, 2]]),
    MultiBinary(2),
    MultiBinary([2, 2]),
    Dict(a=Discrete(2)),
    Tuple([Discrete(2), Discrete(2)]),
]
WRAPPERS = [
    "normalize:true",
    "frame_stack:2",
    "normalize:true frame_stack:2",
    "normalize:true frame_stack:2 stack_before_normalize:true",
    "env_wrapper:gymnasium.wrappers.FlattenObservation",
    "env_wrapper:gymnasium.wrappers.ClipAction",
    "env_wrapper:gymnasium.wrappers.TimeAwareObservation",
    "env_wrapper:gymnasium.wrappers.RecordEpisodeStatistics",
    "env_wrapper:sb3_contrib.common.wrappers.TimeFeatureWrapper",
    "env_wrapper:stable_baselines3.common.atari_wrappers.AtariWrapper",
    "vec_env_wrapper:stable_baselines3.common.vec_env.VecTransposeImage",
    "policy:MlpPolicy",
    "policy:CnnPolicy",
    "policy:MultiInputPolicy",
    "use_sde:true",
    "n_envs:2",
]


def toy(observations=VECTOR, actions=ACTIONS[1], **methods):
    """An env class of random observations, which rejects an action outside its space."""

    class Toy(gym.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.steps = 0
            observations.seed(0)
            return observations.sample(), {}

        def step(self, action):
            assert isinstance(actions, Box) or actions.contains(np.asarray(action).astype(actions.dtype)[()]), action
            self.steps += 1
            return observations.sample(), 1.0, self.steps == 4, False, {}

    return type("Toy", (Toy,), methods)


@pytest.fixture
def train(zoo_cli, tmp_path, monkeypatch):
    """Train for a few steps on an env id or class."""

    def run(env, algo="ppo", settings="", engine="sb3"):
        if not isinstance(env, str):
            monkeypatch.setitem(sys.modules, "toys", types.SimpleNamespace(Toy=env))
            env = "toys:Toy"
        small = "learning_starts:4 buffer_size:50 batch_size:4" if ALGORITHMS[algo].off_policy else "n_steps:8"
        small = {"ars": "n_delta:2", "ppo": "n_steps:8 batch_size:8 n_epochs:1"}.get(algo, small)
        tiny = "policy_kwargs:dict(net_arch=[4])"
        common = ["-n", 8, "--seed", 0, "-f", tmp_path, "--engine", engine, "--eval-episodes", 1, "--json"]
        return zoo_cli("train", "--algo", algo, "--env", env, *common, "-params", tiny, *f"{small} {settings}".split())

    return run


def walk(train, seed, count):
    rng, trained = random.Random(seed), 0
    for _ in range(count):
        algo = rng.choice(sorted(ALGORITHMS))
        suited = [space for space in ACTIONS if type(space).__name__ in ALGORITHMS[algo].actions]
        actions = rng.choice(rng.choice([ACTIONS, suited, suited[:1], suited[:1]]))
        case = rng.choice(OBSERVATIONS), actions, algo, rng.choice([*WRAPPERS, *[""] * 8])
        try:
            outcome = train(toy(*case[:2]), *case[2:], engine=rng.choice(["sb3", "auto"]))
        except Exception as error:
            error.add_note(str(case))
            raise
        assert outcome.status in (0, 2), (case, outcome.stderr)
        assert outcome.status == 0 or "Training " not in outcome.stderr, (case, outcome.stderr)
        trained += outcome.status == 0
    assert count / 5 < trained < count


def test_any_spaces_algorithm_and_wrappers_train_or_are_refused(train):
    walk(train, 0, 25)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 7))
def test_many_more_spaces_algorithms_and_wrappers(train, seed):
    walk(train, seed, 100)


def manifest(outcome):
    with zipfile.ZipFile(Path(outcome.json["run"]) / "best_model.zip") as archive:
        return json.loads(archive.read("zoo.json"))


@pytest.mark.parametrize(
    ("observations", "actions", "wrappers"),
    [
        (Discrete(4, start=2), MultiDiscrete([2, 3], start=[5, -1]), ["StartAtZero"]),
        (Tuple([Discrete(3), VECTOR]), Discrete(2), ["FlattenObservation"]),
        (Dict(a=Dict(b=Discrete(2, start=7)), c=VECTOR), Discrete(2, start=9), ["FlattenNested", "StartAtZero"]),
    ],
)
def test_the_wrappers_that_a_space_needs_are_recorded(train, observations, actions, wrappers):
    outcome = train(toy(observations, actions))
    assert [name.rpartition(".")[2] for name in manifest(outcome)["recipe"]["env_wrapper"]] == wrappers
    agent = zoo.load(outcome.json["run"], trust=["toys.Toy"])
    env = agent.make_env()
    observation, _ = env.reset()
    assert agent.model.observation_space.contains(observation)
    assert env.step(agent.predict(observation)[0])[1] == 1


@pytest.mark.parametrize(
    ("env", "settings", "remedy"),
    [
        (toy(Dict(a=VECTOR)), "policy:MlpPolicy", "policy:MultiInputPolicy"),
        (toy(), "policy:MultiInputPolicy", "policy:MlpPolicy"),
        (toy(Dict(a=VECTOR, b=Text(3))), "", "FilterObservation"),
        (toy(actions=Box(-np.inf, np.inf, (1,))), "", "finite bounds"),
        (toy(reset=lambda self: np.zeros(3)), "", "def reset(self, *, seed=None, options=None)"),
        (toy(reset=lambda self, **_: np.zeros(3)), "", "must return `observation, info`"),
        (toy(reset=lambda self, **_: (0.0, {})), "", "returned shape ()"),
        (toy(Discrete(3), reset=lambda self, **_: (3, {})), "", "returned 3"),
        (toy(Box(0, 255, (2,), np.uint8), reset=lambda self, **_: (np.full(2, 0.5), {})), "", "fractions"),
        (toy(Dict(a=VECTOR), reset=lambda self, **_: ({}, {})), "", "returned no 'a'"),
        (toy(step=lambda self, _: (np.zeros(3), 0.0, False, {})), "", "terminated, truncated"),
        (toy(step=lambda self, _: (np.zeros(3), None, False, False, {})), "", "None as its reward"),
        (toy(step=lambda self, _: 1 / 0), "", "test_checks.py:"),
        (toy(action_space=None), "", "has no action_space"),
        (toy(), "monitor_kwargs:dict(info_keywords=['won'])", "monitor_kwargs"),
        (type("Toy", (), {"reset": None, "step": None}), "", "Derive it from gymnasium.Env"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(train, tmp_path, env, settings, remedy):
    outcome = train(env, settings=settings)
    assert outcome.status == 2, outcome.stderr
    assert remedy in outcome.stderr
    assert list(tmp_path.iterdir()) == [], outcome.stderr


@pytest.mark.parametrize(
    ("algorithm", "actions", "remedy"),
    [(PPO, Discrete(3, start=1), "StartAtZero"), (PPO, ACTIONS[5], "MultiDiscrete"), (SAC, ACTIONS[6], "equal bounds")],
)
def test_a_live_model_that_sb3_would_mistrain_is_refused(algorithm, actions, remedy):
    model = algorithm("MlpPolicy", toy(actions=actions)(), policy_kwargs={"net_arch": [4]})
    with pytest.raises(zoo.ZooError, match=remedy):
        check_model(model)


@pytest.mark.parametrize("engine", ["sb3", "fast"])
@pytest.mark.parametrize("in_a_dict", [False, True])
def test_normalised_integers_are_learnt_from_as_they_were_seen(tmp_path, engine, in_a_dict):
    grid = Box(0, 9, (3,), np.uint8)
    venv = VecNormalize(DummyVecEnv([toy(Dict(grid=grid, place=VECTOR) if in_a_dict else grid)]))
    policy = "MultiInputPolicy" if in_a_dict else "MlpPolicy"
    model = PPO(policy, venv, n_steps=16, batch_size=16, n_epochs=1, seed=0)
    run = zoo.learn(model, 32, folder=tmp_path, engine=engine, eval_freq=-1)
    stored = model.rollout_buffer.observations["grid"] if in_a_dict else model.rollout_buffer.observations
    assert -3 < stored.min() < 0 < stored.max() < 3
    assert zoo.load(run).model.observation_space == venv.observation_space


def test_minigrid_trains_as_it_comes(train):
    pytest.importorskip("minigrid")
    assert manifest(train("MiniGrid-Empty-5x5"))["recipe"]["env_wrapper"] == ["minigrid.wrappers.FlatObsWrapper"]


def test_atari_without_opencv_names_the_extra(train, monkeypatch):
    pytest.importorskip("ale_py")
    monkeypatch.setitem(sys.modules, "cv2", None)
    outcome = train("ALE/Pong-v5", settings="n_envs:1")
    assert outcome.status == 2
    assert "pip install '.[atari]'" in outcome.stderr


def test_atari_v5_skips_four_frames_an_action(train):
    pytest.importorskip("ale_py")
    outcome = train("ALE/Pong-v5", settings="n_envs:1 env_kwargs:dict(max_episode_steps=60)")
    assert manifest(outcome)["env_kwargs"]["frameskip"] == 1
    env = zoo.load(outcome.json["run"]).make_env(env_kwargs={"max_episode_steps": 1000})
    env.reset(seed=0)
    first, second = (env.step(0)[4]["episode_frame_number"] for _ in range(2))
    assert second - first == 4

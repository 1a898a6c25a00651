import sys
import tomllib
from contextlib import closing

import pytest

from zoo import ZooError
from zoo.envs.build.vectorize import build_env
from zoo.envs.ids import resolve_env_id
from zoo.envs.spaces import shape_of
from zoo.envs.spec import EnvSpec
from zoo.recipes.known_envs import PROVIDERS, SPACES, matching_envs


@pytest.mark.parametrize(
    ("typed", "resolved", "retired"),
    [
        ("lunarlander", "LunarLander-v3", False),
        ("CARTPOLE-V0", "CartPole-v0", False),
        ("FetchReach", "FetchReach-v4", False),
        ("FetchReach-v1", "FetchReach-v4", True),
        ("HalfCheetah", "HalfCheetah-v5", False),
        ("HalfCheetah-v3", "HalfCheetah-v4", True),
        ("LunarLander-v2", "LunarLander-v3", True),
        ("Pendulum-v0", "Pendulum-v1", True),
    ],
)
def test_an_id_resolves_to_one_that_runs(typed, resolved, retired, capsys):
    assert resolve_env_id(typed) == resolved
    assert ("is retired" in capsys.readouterr().err) == retired


@pytest.mark.parametrize(
    ("env_id", "module", "extra"),
    [
        ("PandaUnregistered", "panda_gym", "panda"),
        ("ALE/Unregistered", "ale_py", "atari"),
        ("MiniGrid-Unregistered", "minigrid", "minigrid"),
        ("parking-unregistered", "highway_env", "highway"),
    ],
)
def test_a_missing_package_names_its_extra(monkeypatch, env_id, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ZooError, match=rf"pip install '\.\[{extra}\]'"):
        resolve_env_id(env_id)


def test_an_extra_holds_the_packages_that_it_is_named_for(pytestconfig):
    extras = tomllib.loads(pytestconfig.inipath.read_text())["project"]["optional-dependencies"]
    for provider in filter(lambda provider: provider.extra, PROVIDERS):
        assert tuple(requirement.partition(">")[0] for requirement in extras[provider.extra]) == provider.pip


@pytest.mark.parametrize("env_id", SPACES)
def test_the_table_of_spaces_is_true(env_id):
    if env_id not in matching_envs(*SPACES[env_id]):
        pytest.skip("its package isn't installed")
    with closing(build_env(EnvSpec(resolve_env_id(env_id)))) as venv:
        assert (shape_of(venv.observation_space), shape_of(venv.action_space)) == SPACES[env_id]


def test_a_missing_box2d_has_a_remedy_without_its_wheel(monkeypatch):
    monkeypatch.setitem(sys.modules, "Box2D", None)
    for module in [name for name in sys.modules if name.startswith("gymnasium.envs.box2d")]:
        monkeypatch.delitem(sys.modules, module)
    with pytest.raises(ZooError, match="pip install --no-build-isolation box2d-py"):
        build_env(EnvSpec("LunarLander-v3"))

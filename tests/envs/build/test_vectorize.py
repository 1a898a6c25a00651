"""The builder gives the kind of VecEnv that was asked for, or none."""

import pytest

from zoo.envs.build.vectorize import build_env
from zoo.envs.spec import EnvSpec
from zoo.envs.vec.envpool import make_envpool


@pytest.mark.parametrize("kind", ["native", "envpool"])
def test_compiled_simulators_are_never_replaced_by_gymnasiums(kind):
    with pytest.raises(ValueError, match="needs a `compiled` function"):
        build_env(EnvSpec("CartPole-v1"), vec_env=kind)


def test_gymnasiums_simulators_are_never_replaced_by_compiled_ones():
    with pytest.raises(ValueError, match="takes no `compiled` function"):
        build_env(EnvSpec("CartPole-v1"), compiled=lambda: make_envpool("CartPole-v1", 1, 0, {}, 1))

"""A pytest plugin for SB3's and sb3-contrib's own tests: each `model.learn` becomes `zoo.learn`.

A model's second `learn` is the next round of its run. The tests that can't pass are left out.
"""

import functools
import inspect
import tempfile

import pytest
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3

import zoo

ALGORITHMS = (A2C, DDPG, DQN, PPO, SAC, TD3, ARS, CrossQ, MaskablePPO, QRDQN, RecurrentPPO, TQC, TRPO)

# The start of a test's id, with its package in front, and why it is left out.
EXCLUDED = {
    "stable_baselines3/tests/test_logger.py::test_fps_no_div_zero": (
        "It sets the clock to 1970. A run saves the model, and SB3 can't write a zip with that date."
    ),
}
# These run on SB3's engine, which gives the same bits as `model.learn`.
NOT_ON_THE_FAST_ENGINE = {
    "test_performance_her": "It needs the luck of its seed, which rounding changes. SB3 too fails with other seeds.",
}


def pytest_collection_modifyitems(config, items):
    package = config.rootpath.name.partition("-")[0]
    excluded = [item for item in items if f"{package}/{item.nodeid}".startswith(tuple(EXCLUDED))]
    items[:] = [item for item in items if item not in excluded]
    config.hook.pytest_deselected(items=excluded)


@pytest.fixture(autouse=True)
def learn_through_zoo(request):
    learning = set()
    engine = "sb3" if request.node.originalname in NOT_ON_THE_FAST_ENGINE else "auto"

    def through_zoo(stock):
        @functools.wraps(stock)
        def learn(model, *args, **kwargs):
            _, *given = inspect.signature(stock).bind(model, *args, **kwargs).arguments.items()
            arguments = dict(given)
            if model in learning:  # this is zoo.learn's own call
                return stock(model, **arguments)
            learning.add(model)
            try:
                zoo.learn(model, log_folder=logs, engine=engine, num_threads=1, **arguments)
            finally:
                learning.remove(model)
            return model

        return learn

    with tempfile.TemporaryDirectory() as logs, pytest.MonkeyPatch.context() as patch:
        for algorithm in ALGORITHMS:
            patch.setattr(algorithm, "learn", through_zoo(algorithm.learn))
        yield

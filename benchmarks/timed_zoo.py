"""`zoo` with a clock in it: `python -m benchmarks.timed_zoo CALLBACK WITHOUT train ...`, or `... learn WORKLOAD`.

The clock is not passed as a callback, since a user's callback is shown every step, and most runs have none.
"""

import sys
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from stable_baselines3.common.vec_env import DummyVecEnv

import zoo
from benchmarks import clock
from zoo.cli.main import main
from zoo.training.callback import RunCallback

ON_ROLLOUT_START = RunCallback.on_rollout_start
WITHOUT = {  # what to replace in order to take an optimisation away
    "whole_rollouts": ("zoo.fast.on_policy.runs_compiled", lambda *_: False),
    "lean_step": ("zoo.envs.vec.serial.step_serially", DummyVecEnv.step_wait),
    # The same, in the envs that `zoo train` builds.
    "own_lean_step": ("zoo.envs.vec.serial.SerialVecEnv.step_wait", DummyVecEnv.step_wait),
}


def learn(work: str) -> None:
    from benchmarks.stock import make_callbacks, make_model
    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS[work]
    options = {"callback": make_callbacks(workload) or None, "eval_freq": -1, "engine": "fast"}
    zoo.learn(make_model(workload, 0), workload.steps, folder="run", **options)


def on_rollout_start(callback: Any) -> None:
    clock.turns().reached(callback.model.num_timesteps)
    ON_ROLLOUT_START(callback)


if __name__ == "__main__":
    timer, without, *arguments = sys.argv[1:]
    with ExitStack() as patches:
        if timer == "Clock":
            patches.enter_context(patch.object(RunCallback, "on_rollout_start", on_rollout_start))
        else:
            arguments += ["--hyperparams", f"callback:benchmarks.clock.{timer}"]
        if without == "own_product":
            from benchmarks.blas import blas_products

            patches.enter_context(blas_products())
        elif without:
            patches.enter_context(patch(*WITHOUT[without]))
        sys.exit(learn(arguments[1]) if arguments[0] == "learn" else main(arguments))

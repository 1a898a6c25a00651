"""Runs a peer as its own users would: `python -m benchmarks.peers PEER WORKLOAD THREADS CALLBACK`."""

import itertools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import clock
from benchmarks.stock import make_callbacks, make_env, make_model
from benchmarks.workloads import WORKLOADS, Workload


def run_library(name: str, workload: Workload, callback: str) -> None:
    model = make_model(workload, 0, sbx=name == "sbx")
    model.learn(workload.steps, [getattr(clock, callback)(), *make_callbacks(workload)]).save("model")


def run_rl_games(threads: int, compiled: bool) -> None:
    import rl_games
    import yaml
    from rl_games.common.algo_observer import AlgoObserver
    from rl_games.torch_runner import Runner

    class Clock(AlgoObserver):
        def after_init(self, algo: Any) -> None:
            self._turns = clock.Turns()

        def after_print_stats(self, frame: int, epoch_num: int, total_time: float) -> None:
            self._turns.reached(epoch_num * WORKLOADS["cheetah"].turn)

    recipe = yaml.safe_load((Path(rl_games.__path__[0]) / "configs/mujoco/halfcheetah_envpool.yaml").read_text())
    recipe["params"]["torch_threads"] = threads
    recipe["params"]["config"] |= {"device": "cpu", "torch_compile": compiled, "reward_shaper": {"scale_value": 0.1}}
    runner = Runner(Clock())
    runner.load(recipe)
    runner.run({"train": True})


def run_gymnasium(workload: Workload) -> None:
    """The simulator alone, on random actions."""
    env = make_env(workload)
    env.reset(seed=0)
    actions = itertools.cycle([env.action_space.sample() for _ in range(4096)])
    turns = clock.Turns()
    for steps, action in enumerate(actions, 1):
        if any(env.step(action)[2:4]):
            env.reset()
        turns.reached(steps)


def run_envpool(workload: Workload, threads: int) -> None:
    """EnvPool alone, on random actions, and without the Python of its `step`."""
    import envpool

    pool = envpool.make_gymnasium(workload.env, num_envs=workload.n_envs, num_threads=threads, thread_affinity_offset=0)
    pool.reset()
    ids, kind = np.arange(workload.n_envs, dtype=np.int32), pool._spec._action_spec[-1][0]
    actions = [np.array([pool.action_space.sample() for _ in ids], kind) for _ in range(256)]
    turns = clock.Turns()
    for steps, action in enumerate(itertools.cycle(actions), 1):
        pool._send([ids, ids, action])
        pool._recv()
        turns.reached(steps * workload.n_envs)


def main(peer: str, work: str, threads: str, callback: str) -> None:
    torch.set_num_threads(int(threads))
    if peer == "gymnasium":
        run_gymnasium(WORKLOADS[work])
    elif peer == "envpool":
        run_envpool(WORKLOADS[work], int(threads))
    elif peer.startswith("rl_games"):
        run_rl_games(int(threads), compiled=peer.endswith("compiled"))
    else:
        run_library(peer, WORKLOADS[work], callback)


if __name__ == "__main__":
    main(*sys.argv[1:])

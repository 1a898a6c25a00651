"""Final scores over several seeds, for stock SB3 and for the fast engine: `python -m benchmarks.seeds`.

Each run leaves one result file and is skipped once that exists, so the comparison can be stopped and taken up again.
"""

import argparse
import json
import statistics
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

from benchmarks.stock import make_envs, make_model
from benchmarks.workloads import FETCH_REACH, LUNAR_LANDER, Workload

WORKLOADS = {"lunar": LUNAR_LANDER, "fetch": replace(FETCH_REACH, steps=10_000)}
ENGINES = ("sb3", "fast", "envpool")
EPISODES = 100


def train(workload: Workload, engine: str, seed: int, threads: int) -> Any:
    env = None
    if engine == "envpool":
        from zoo.envs.vec.envpool import make_envpool

        env = make_envpool(workload.env, workload.n_envs, seed, {}, threads)
    model = make_model(workload, seed, env=env)
    context: AbstractContextManager[Any] = nullcontext()
    if engine != "sb3":
        from zoo.fast.engine import use_engine

        context = use_engine(model, "fast", threads)
    with context:
        return model.learn(workload.steps)


def score(model: Any, workload: Workload) -> dict[str, float | None]:
    """Deterministic episodes on the Gymnasium env, from seeds that training did not use."""
    env = make_envs(workload, 10, seed=10_000)
    if workload.normalize is not None:
        env = VecNormalize(env, training=False, norm_reward=False)
        sync_envs_normalization(model.get_env(), env)
    successes = []

    def note_success(step: dict[str, Any], _: dict[str, Any]) -> None:
        if step["done"] and "is_success" in step["info"]:
            successes.append(step["info"]["is_success"])

    reward, _ = evaluate_policy(model, env, EPISODES, callback=note_success)
    return {"reward": float(np.mean(reward)), "success": float(np.mean(successes)) if successes else None}


def report(folder: Path) -> None:
    for name, workload in WORKLOADS.items():
        for engine in ENGINES:
            runs = [json.loads(path.read_text()) for path in sorted(folder.glob(f"{name}-{engine}-*.json"))]
            if len(runs) > 1:
                rewards = [run["reward"] for run in runs]
                line = f"{statistics.mean(rewards):.2f} ± {statistics.stdev(rewards):.2f}"
                line += f" ({', '.join(f'{reward:.1f}' for reward in rewards)})"
                if runs[0]["success"] is not None:
                    line += f", success {statistics.mean(run['success'] for run in runs):.1%}"
                print(f"{workload.env:16}{engine:9}{line}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--engines", nargs="*", choices=ENGINES, default=["sb3", "fast"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path("logs/benchmarks/seeds"))
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    args.folder.mkdir(parents=True, exist_ok=True)
    for seed in range(args.seeds):
        for name in args.work:
            for engine in args.engines:
                path = args.folder / f"{name}-{engine}-{seed}.json"
                if not path.exists():
                    model = train(WORKLOADS[name], engine, seed, args.threads)
                    path.write_text(json.dumps(score(model, WORKLOADS[name])))
    report(args.folder)


if __name__ == "__main__":
    main()

"""Every algorithm on every env with every seed, and the summary of how they did."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from zoo.errors import ZooError
from zoo.notes import say
from zoo.recipes.algorithms import find_algorithm
from zoo.runs.folder import env_name
from zoo.sweeps.aggregate import CONFIDENCE, across_envs, draw_summary, estimate
from zoo.sweeps.jobs import Job, opened, require_same, stored_score, write_record
from zoo.sweeps.plans import Settings, resolve_envs
from zoo.sweeps.pools import Outcome, open_pool, run_jobs

RECORD, SUMMARY, PLOT = "sweep.json", "summary.json", "summary.png"

Pair = tuple[str, str]  # an algorithm and an env


def sweep(
    algos: Sequence[str],
    envs: Sequence[str],
    seeds: Sequence[int],
    folder: Path,
    settings: Settings,
    *,
    workers: int | None = None,
    ray: str | None = None,
) -> dict[str, Any]:
    """Carry out the runs that `folder` still lacks, and return what `zoo sweep --json` prints."""
    envs, settings = resolve_envs(envs, settings)
    pairs = list(dict.fromkeys(itertools.product([find_algorithm(name).name for name in algos], envs)))
    with opened(folder / RECORD, {"experiments": {}}, owns=(SUMMARY, PLOT, "*/*_seed*")) as record:
        experiments, refused = _experiments(record["experiments"], pairs, settings, folder)
        jobs = [
            settings.job(f"{algorithm}/{env_name(env)}_seed{seed}", algorithm, env, seed, experiment)
            for seed in seeds
            for (algorithm, env), experiment in experiments.items()
        ]
        with open_pool(folder, workers, ray, settings.threads) as pool:
            write_record(folder / RECORD, record)
            finished = sum(stored_score(folder / job.name, job.stop) is not None for job in jobs)
            say(f"Sweep in {folder}: {len(jobs) - finished} of {len(jobs)} runs to do")
            runs = [_run(job, outcome, folder) for job, outcome in zip(jobs, run_jobs(pool, jobs), strict=True)]
        summary = _summary(pairs, runs, refused, folder)
        write_record(folder / SUMMARY, summary)
        if summary["plot"]:
            draw_summary(summary, folder / PLOT)
    return summary


def _experiments(
    stored: dict[str, Any], pairs: list[Pair], settings: Settings, folder: Path
) -> tuple[dict[Pair, Any], dict[Pair, str]]:
    """Each pair's recipe, which `stored` gains if it is new, and the reason for each pair that can't be trained."""
    experiments, refused = {}, {}
    for algorithm, env in pairs:
        key, asked = f"{algorithm}/{env}", settings.asked(env)
        if key in stored and any(folder.glob(f"{algorithm}/{env_name(env)}_seed*/*.csv")):
            require_same(stored[key]["asked"], asked, f"{algorithm} on {env} in {folder}")
        else:
            try:
                stored[key] = {"asked": asked, **settings.settle(algorithm, env)}
            except ZooError as error:
                refused[algorithm, env] = str(error)
                continue
        experiments[algorithm, env] = stored[key]
    if not experiments:
        raise ZooError(refused[pairs[0]])
    for (algorithm, env), reason in refused.items():
        say(f"{algorithm} on {env} can't be trained: {reason}")
    return experiments, refused


def _run(job: Job, outcome: Outcome, folder: Path) -> dict[str, Any]:
    score = outcome.score or dict.fromkeys(("num_timesteps", "mean_reward", "success_rate"))
    about = {"algorithm": job.algorithm, "env": job.env, "seed": job.seed, "run": str(folder / job.name)}
    return {**about, **score, "error": outcome.error}


def _summary(pairs: list[Pair], runs: list[dict[str, Any]], refused: dict[Pair, str], folder: Path) -> dict[str, Any]:
    results = []
    for algorithm, env in pairs:
        own = [run for run in runs if (run["algorithm"], run["env"]) == (algorithm, env)]
        scored = [run for run in own if not run["error"]]
        scores = [run["mean_reward"] for run in scored]
        successes = [run["success_rate"] for run in scored if run["success_rate"] is not None]
        results.append(
            {
                "algorithm": algorithm,
                "env": env,
                "seeds": [run["seed"] for run in scored],
                "scores": scores,
                **estimate(scores),
                "success_rate": fmean(successes) if successes else None,
                "error": refused.get((algorithm, env)) or next((run["error"] for run in own if run["error"]), None),
            }
        )
    return {
        "folder": str(folder),
        "plot": str(folder / PLOT) if any(result["scores"] for result in results) else None,
        "confidence": CONFIDENCE,
        "results": results,
        "aggregate": across_envs({(result["algorithm"], result["env"]): result["scores"] for result in results}),
        "runs": runs,
    }

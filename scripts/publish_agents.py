"""Publish finished runs as shipped agents, and write the table in docs/agents.md from the records.

    python scripts/publish_agents.py [--preset NAME] [RUN ...]

Each run must have been trained from the shipped recipe, unchanged, so that its recorded command is true.
"""

import argparse
import json
import re
import shutil
from pathlib import Path
from typing import Any

import zoo
from zoo.files import atomic, write_text
from zoo.recipes.lookup import shipped_recipe, split_version
from zoo.recipes.serialize import plain
from zoo.recipes.yaml_files import read_yaml
from zoo.sources.resolve import resolve
from zoo.sources.shipped import RECORDS, agent_records

FOLDER = Path(__file__).parent.parent / "checkpoints"
DOC = FOLDER.parent / "docs/agents.md"
EPISODES = 100
SEED = 1_000_000  # training seeds here are small, and a run's own evaluations use seeds from 2**31 up


def publish(run: str, preset: str | None) -> dict[str, Any]:
    checkpoint = resolve(run).read()
    manifest = checkpoint.manifest
    assert manifest and manifest.env_id
    recipe = shipped_recipe(manifest.algorithm, manifest.env_id, preset) or {}
    extra = manifest.recipe.keys() - recipe.keys() - {"policy", "n_envs"}
    changed = {key for key in recipe if plain(manifest.recipe.get(key)) != plain(recipe[key])}
    if extra or changed or manifest.parents:
        raise SystemExit(f"{run} is not the shipped recipe trained from scratch: {sorted(extra | changed)}")
    if (checkpoint.num_timesteps or 0) < recipe["n_timesteps"]:
        raise SystemExit(f"{run} is unfinished")

    command = f"zoo train --algo {manifest.algorithm} --env {manifest.env_id} --seed {manifest.seed}"
    assert checkpoint.companions.args
    flags = read_yaml(checkpoint.companions.args)
    if flags["num_threads"]:
        command += f" --num-threads {flags['num_threads']}"
    if flags["vec_env"] != recipe.get("vec_env", "dummy"):
        command += f" --vec-env {flags['vec_env']}"
    if preset:
        command += f" --preset {preset}"
    name = split_version(manifest.env_id)[0]
    path = FOLDER / manifest.algorithm / f"{name}.zip"
    with atomic(path) as partial:
        shutil.copyfile(checkpoint.path, partial)
    score = zoo.evaluate(path, episodes=EPISODES, seed=SEED)
    return {
        "source": f"zoo:{manifest.algorithm}/{name}",
        "algorithm": manifest.algorithm,
        "env": manifest.env_id,
        "preset": preset,
        "command": command,
        "seed": manifest.seed,
        "num_timesteps": checkpoint.num_timesteps,
        "episodes": EPISODES,
        "eval_seed": SEED,
        "mean_reward": round(score["mean_reward"], 2),
        "std_reward": round(score["std_reward"], 2),
        "success_rate": score["success_rate"],
    }


def table(records: list[dict[str, Any]]) -> str:
    lines = ["| agent | steps | reward | success | command |", "|---|--:|--:|--:|---|"]
    for r in records:
        success = "" if r["success_rate"] is None else f"{r['success_rate']:.0%}"
        reward = f"{r['mean_reward']:,.1f} ± {r['std_reward']:,.1f}"
        lines.append(f"| `{r['source']}` | {r['num_timesteps']:,} | {reward} | {success} | `{r['command']}` |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN")
    parser.add_argument("--preset")
    args = parser.parse_args()
    for run in args.runs:
        record = publish(run, args.preset)
        write([record])
        print(record)
    write([])


def write(new: list[dict[str, Any]]) -> None:
    by_source = {record["source"]: record for record in (*agent_records(), *new)}
    records = sorted(by_source.values(), key=lambda record: (record["env"], record["algorithm"]))
    write_text(FOLDER / RECORDS, json.dumps(records, indent=2) + "\n")
    write_text(DOC, re.sub(r"(?m)^\| agent \| steps .*\n(\|.*\n)*", table(records), DOC.read_text(encoding="utf-8")))


if __name__ == "__main__":
    main()

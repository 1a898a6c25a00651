"""A change of settings in the form that the run's user can paste: a command, a script's code or RL Zoo's YAML."""

import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from zoo.diagnosis.evidence import Evidence
from zoo.recipes.algorithms import ALGORITHMS

TIME_LIMIT, STEPS = "max_episode_steps", "n_timesteps"


def train_again(run: Evidence, advice: str, changes: dict[str, Any]) -> str:
    """`advice` is a sentence without its full stop. `changes` has a recipe's keys, and `TIME_LIMIT`."""
    args, values = run.about.args, {key: _spelt(value) for key, value in changes.items()}
    if args.get("vec_env") and "engine" in args:  # `zoo.learn` takes the script's envs, and RL Zoo has no engines
        return f"{advice}{_from_where(run, changes)}: `{_train_command(run, values)}`"
    if args and "engine" not in args:
        if limit := values.get(TIME_LIMIT):  # an `env_wrapper` goes outside the Monitor, which would see no end
            flag = f"`--env-kwargs {TIME_LIMIT}:{limit}`"
            return f"{advice}. Run RL Zoo again with {flag}, followed by any other arguments of the env."
        lines = ", ".join(f"`{key}: {value}`" for key, value in values.items())
        where = f"the env's entry of RL Zoo's {run.checkpoint.algorithm}.yml"
        return f"{advice}. In {where}, set {lines}, and train again.{_kept(run, values)}"
    edits = "; ".join(_edits(run, values))
    return f"{advice}. In the script, {edits}.{_kept(run, values)} Then train again, in another folder."


def command(*words: str | Path) -> str:
    """For a shell. A path must not look like a flag."""
    texts = ("./" * (isinstance(word, Path) and str(word).startswith("-")) + str(word) for word in words)
    return shlex.join(["zoo", *texts])


def _from_where(run: Evidence, changes: dict[str, Any]) -> str:
    """`--like` takes no weights. A trained agent keeps its layers, and the way its observations are scaled."""
    if not run.is_continued:
        return ""
    is_normalized = run.normalizes("norm_obs")
    if "policy_kwargs" in changes or changes.get("normalize", {}).get("norm_obs", is_normalized) != is_normalized:
        return ". That takes a new agent"
    return ". Add the changes below to the `finetune` or `resume` command that began this run, or train a new agent"


def _kept(run: Evidence, values: dict[str, str]) -> str:
    """Unlike `--hyperparams`, a line of code or YAML replaces all that the key held."""
    keys = [key for key in values if isinstance(run.recipe.get(key), dict | list)]
    return "".join(f" Keep what else you have in `{key}`." for key in keys if run.recipe.get(key))


def _train_command(run: Evidence, values: dict[str, str]) -> str:
    words = ["-n", values.pop(STEPS)] if STEPS in values else []
    words += ["--vec-env", str(kind)] if (kind := run.about.args["vec_env"]) != "dummy" else []
    words += ["--env-kwargs", f"{TIME_LIMIT}:{values.pop(TIME_LIMIT)}"] if TIME_LIMIT in values else []
    words += ["--hyperparams", *(f"{key}:{value}" for key, value in values.items())] if values else []
    return command("train", "--like", run.about.folder, *words)


def _edits(run: Evidence, values: dict[str, str]) -> list[str]:
    edits = []
    if limit := values.pop(TIME_LIMIT, None):
        edits.append(f"wrap the env as `gymnasium.wrappers.TimeLimit(env, {limit})`, inside any Monitor")
    if switches := values.pop("normalize", "")[len("dict(") : -1]:
        new = f"the model `VecNormalize(venv, {switches})`, where `venv = make_vec_env(make_env)` or is your own VecEnv"
        new += f", and give any EvalCallback `VecNormalize(eval_venv, training=False, {switches})`"
        edits.append(f"give your VecNormalize `{switches}`" if run.recipe.get("normalize") else f"give {new}")
    if steps := values.pop(STEPS, None):
        edits.append(f"train for {int(steps):_} steps")
    if values:
        arguments = ", ".join(f"{key}={value}" for key, value in values.items())
        edits.append(f"build the model as `{ALGORITHMS[str(run.checkpoint.algorithm)].class_name}(..., {arguments})`")
    return edits


def normalizing(run: Evidence, **switches: bool) -> dict[str, Any]:
    """The change that turns these of VecNormalize's switches on, and leaves the others as they are."""
    settings: dict[str, Any] = {key: run.normalizes(key) for key in ("norm_obs", "norm_reward")} | switches
    space = run.checkpoint.observation_space
    parts = {} if space is None else space.spaces or {"": space}
    images = [key for key, part in parts.items() if len(part.shape) == 3 and part.high.dtype == np.uint8]
    boxes = [key for key, part in parts.items() if part.kind == "Box" and key not in images]
    if not run.normalizes("norm_obs"):
        settings["norm_obs"] &= bool(boxes)
    if settings["norm_obs"] and 0 < len(boxes) < len(parts):
        settings["norm_obs_keys"] = boxes
    return {"normalize": settings}


def _spelt(value: Any) -> str:
    """In a way that Python, YAML and `--hyperparams` all read alike."""
    if isinstance(value, dict):
        return f"dict({', '.join(f'{key}={_spelt(item)}' for key, item in value.items())})"
    if isinstance(value, list | str):
        return json.dumps(value)
    return np.format_float_positional(value, 3, fractional=False, trim="0") if isinstance(value, float) else repr(value)

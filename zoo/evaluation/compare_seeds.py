"""The methods in a folder of seeds: which of its agents are separate training runs with the same settings."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from zoo.checkpoint.diff import flattened
from zoo.checkpoint.summary import summarize
from zoo.errors import ZooError
from zoo.notes import note, withheld
from zoo.recipes.known_envs import is_same_env
from zoo.run_folder import layout, overview, peek
from zoo.run_folder.history import describe_run, differing
from zoo.run_folder.listing import folders
from zoo.sources.local import find_sources, is_collection
from zoo.sources.resolve import resolve

_SEED = re.compile(r"(seed[-_= ]?)(\d+)", re.IGNORECASE)
_LAST_NUMBER = re.compile(r"\d+(?=\D*$)")
_LONGEST_LABEL = 60
_NO_BEST = "It has no best_model.zip in a folder of its own. Leave out --load-best to take its last model."


@dataclass(frozen=True, eq=False)
class Method:
    name: str
    folder: Path
    env_id: str | None
    runs: list[Path]


@dataclass(frozen=True)
class _Run:
    path: Path
    family: str  # its path in the folder, with a `*` for the seed that it names, or else for its last number
    names_seed: bool
    in_sweep: bool  # which has checked that the runs of one name are seeds of one method
    seed: int | None  # the one in its name, or else the recorded one
    settings: dict[str, Any]  # what makes it one method's and not another's, by dotted keys
    weights: str | None  # a digest
    started: float  # the time at which `learn` was called, or 0
    first_step: float  # of that call
    steps: int
    updates: float  # in all calls
    is_short: bool  # of its planned steps


def holds_seeds(folder: Path) -> bool:
    """Whether a folder stands for methods, and not for one agent. That of a sweep with a single seed does."""
    found = find_sources(folder)
    is_seed = len(found) == 1 and found[0].is_dir() and _SEED.search(found[0].relative_to(folder).as_posix())
    return bool(is_seed) or is_collection(folder)


def methods_in(folder: Path, load_best: bool = False) -> tuple[list[Method], dict[str, str]]:
    """The folder's methods, and why each run that belongs to none is left out."""
    found, runs = find_sources(folder), []
    left_out = _without_agent(folder, found) | _unfinished(folder)
    if (winner := _winner(folder)) is not None:
        note(f"{folder} is a study, and counts as the runs that confirmed its winner, trial {winner}")
        start = str(folder / "confirmations" / f"{winner}_")
        found = [path for path in found if str(path).startswith(start)]
        left_out = {run: reason for run, reason in left_out.items() if run.startswith(start)}
    for path in found:
        is_earlier = layout.is_snapshot(path) and path not in layout.candidates(path.parent, depth=0)
        if not is_earlier and not any(str(place) in left_out for place in (path, *path.parents)):
            try:
                runs.append(_read(path, folder))
            except ZooError as error:
                left_out[str(path)] = str(error)
    groups = []
    for group in _by_settings(_last_of_loops(_last_of_each(runs), folder)):
        firsts: dict[object, _Run] = {}
        for run in group:
            if layout.is_snapshot(run.path) and run.is_short and not all(layout.is_snapshot(it.path) for it in group):
                left_out[str(run.path)] = f"It has not finished training: it was saved at step {run.steps:,}."
            elif (first := firsts.setdefault(run.weights or run.path, run)) is not run:
                left_out[str(run.path)] = f"It has the same weights as {first.path}."
            elif run.is_short and run.path.is_file() and not layout.is_snapshot(run.path):
                note(f"{run.path} counts as a run that stopped early, at step {run.steps:,}")
        groups += _by_name(list(firsts.values()), folder)
    names = _names(groups, folder)
    paths = [run.path for group in groups for run in group]
    sources = {path: _home_of_best(path, paths, folder) if load_best and path.is_file() else path for path in paths}
    left_out |= {str(path): _NO_BEST for path, source in sources.items() if source is None}
    methods = [
        Method(name, folder, group[0].settings["env"], [source for run in group if (source := sources[run.path])])
        for name, group in zip(names, groups, strict=True)
    ]
    return [method for method in methods if method.runs], left_out


def on_env(methods: list[Method], env_id: str) -> list[Method]:
    """Of a folder that has runs on several envs, those on this one."""
    here = [method for method in methods if not method.env_id or is_same_env(method.env_id, env_id)]
    if here and len(here) < len(methods):
        note(f"{here[0].folder} has runs on several envs, and those on {env_id} are compared; --env chooses")
    return here or methods


def _winner(folder: Path) -> int | None:
    """The number of a finished study's best trial."""
    best = peek.json_object(folder / overview.SUMMARY, overview.MAX_RECORD).get("best")
    is_study = (folder / overview.STUDY).is_file() and isinstance(best, dict) and isinstance(best.get("trial"), int)
    return best["trial"] if best and is_study else None


def _without_agent(folder: Path, found: list[Path]) -> dict[str, str]:
    """A seed that failed before it trained has left only its folder, beside those of the others."""
    held = {place for path in found for place in (path, *path.parents) if folder in place.parents}
    homes = {place.parent for place in held if _SEED.search(place.name) and place.is_dir()}
    empty = (each for home in sorted(homes) for each in folders(home) if each not in held)
    return {str(each): "It holds no agent." for each in empty if _SEED.sub("*", each.name).endswith("*")}


def _unfinished(folder: Path) -> dict[str, str]:
    """A folder that doesn't say how long its run was to be may just keep the logs of a zip elsewhere."""
    with withheld():
        rows = overview.runs(folder)
    return {
        row["run"]: f"Its training failed: {row['message']}"
        if row["state"] == "failed"
        else f"It has not finished training: {row['state']} at step {row['num_timesteps']:,}."
        for row in rows
        if row["state"] == "failed" or (row["state"] != "finished" and row["total_timesteps"])
    }


def _read(path: Path, folder: Path) -> _Run:
    with withheld():  # its notes come when it plays
        checkpoint = resolve(path, to_describe=True).read()
        summary = summarize(checkpoint)
        code = describe_run(path).env_code if path.is_dir() else None
    manifest, parents = checkpoint.manifest, [parent for parent in summary["parents"] if not parent.get("copied")]
    settings = {
        **{key: summary[key] for key in ("algorithm", "env", "policy", "env_kwargs", "env_setup", "parameters")},
        **summary["hyperparameters"],
        "n_timesteps": summary["total_timesteps"],
        "frozen": list(manifest.frozen or ()) if manifest else [],
        "parent": str(parents[0].get("sha256"))[:7] if parents else None,
        "env code": code or None,
    }
    name = path.relative_to(folder).as_posix()
    in_sweep = path.name.rpartition("_seed")[2].isdigit() and (path.absolute().parent.parent / "sweep.json").is_file()
    named = None if in_sweep else _SEED.search(name)  # a cell's name may have a seed of its own
    return _Run(
        path,
        _SEED.sub(r"\1*", name) if named else _LAST_NUMBER.sub("*", name),
        bool(named),
        in_sweep,
        int(named[2]) if named else summary["seed"],
        {key: value for key, value in flattened(settings) if "seed" not in key.lower()},
        summary["weights_sha256"],
        checkpoint.number("start_time"),
        checkpoint.number("_num_timesteps_at_start"),
        checkpoint.num_timesteps or 0,
        checkpoint.number("_n_updates"),
        (checkpoint.num_timesteps or 0) < (checkpoint.total_timesteps or 0),
    )


def _last_of_each(runs: list[_Run]) -> list[_Run]:
    """Checkpoints that one call of `learn` saved are one run, wherever they lie and whatever they are called."""

    def progress(run: _Run) -> tuple[bool, int]:
        return not layout.is_snapshot(run.path), run.steps

    def is_earlier(run: _Run, other: _Run) -> bool:
        return 0 < run.started == other.started and progress(run) < progress(other)

    return [run for run in runs if not any(is_earlier(run, other) for other in runs)]


def _last_of_loops(runs: list[_Run], folder: Path) -> list[_Run]:
    """The numbered saves of a loop of `learn` calls are one run: each has the updates of the one before, and more."""
    series = defaultdict[tuple[Any, ...], list[_Run]](list)
    for run in sorted(runs, key=lambda run: run.started):
        name = _SEED.sub(r"\1#", run.path.relative_to(folder).as_posix())
        settings = sorted((key, repr(value)) for key, value in run.settings.items() if key != "n_timesteps")
        series[_LAST_NUMBER.sub("*", name), run.seed, *settings].append(run)
    earlier = set()
    for (name, *_), saves in series.items():
        pairs = list(pairwise(saves))
        counts_on = all(0 < a.steps <= b.first_step for a, b in pairs)
        # Separate runs differ a little in their updates too, as with `target_kl`.
        starts_over = all(a.steps == b.steps for a, b in pairs) and saves[-1].updates >= 1.5 * saves[0].updates
        if pairs and all(a.updates < b.updates for a, b in pairs) and (counts_on or starts_over):
            note(f"the files {folder / name} are saves of one model as it trained, so only the last one counts")
            earlier |= {run.path for run in saves[:-1]}
    return [run for run in runs if run.path not in earlier]


def _home_of_best(run: Path, runs: list[Path], folder: Path) -> Path | None:
    """The nearest folder above a run's zip that has a best model, unless other runs share it."""
    own = (place for place in run.parents if place.is_relative_to(folder))
    alone = (place for place in own if not any(other != run and other.is_relative_to(place) for other in runs))
    return next((place for place in alone if layout.candidates(place, best=True)), None)


def _by_settings(runs: list[_Run]) -> list[list[_Run]]:
    """A `key=value` in a name, as a grid writes it, is a setting even if no checkpoint records it."""
    parents = Counter(run.settings["parent"] for run in runs)
    for run in runs:
        if run.settings["parent"] and parents[run.settings["parent"]] == 1:
            run.settings["parent"] = "its own"
    groups = defaultdict(list)
    for run in runs:
        peers = [other.settings for other in runs if other.family == run.family and other.names_seed]
        # A value that is different for each of the seeds of one name was drawn or adapted by the run itself.
        own = [key for key in differing(peers) if len({repr(each.get(key)) for each in peers}) == len(peers) > 2]
        if own:
            note(f"the runs {run.family} count as seeds of one method, although each has its own {', '.join(own)}")
        is_cell = "=" in run.family.replace("=*", "")
        shared = sorted((key, repr(value)) for key, value in run.settings.items() if key not in own)
        groups[run.family if run.in_sweep else (is_cell and run.family, *shared)].append(run)
    return list(groups.values())


def _by_name(runs: list[_Run], folder: Path) -> list[list[_Run]]:
    """A seed that comes twice shows a setting that no checkpoint records. Then the runs' names part the methods."""

    def repeats_a_seed(group: list[_Run]) -> bool:
        seeds = [run.seed for run in group if run.seed is not None]
        return len(set(seeds)) < len(seeds)

    if not repeats_a_seed(runs):
        return [runs]
    groups = defaultdict(list)
    for run in runs:
        groups[run.family].append(run)
    for group in filter(repeats_a_seed, groups.values()):
        note(f"some of the runs {folder / group[0].family} have the same seed; they count as separate runs")
    return list(groups.values())


def _names(groups: list[list[_Run]], folder: Path) -> list[str]:
    """The folder's, for its only method. Else what the names of a method's runs share, or what sets it apart."""
    if len(groups) == 1:
        return [str(folder)]
    families = [{str(folder / run.family) for run in group} for group in groups]
    names = []
    for place, (group, own) in enumerate(zip(groups, families, strict=True), start=1):
        peers = [other[0].settings for other in groups if other[0].settings["env"] == group[0].settings["env"]]
        keys = differing(peers)
        keys = ["algorithm"] if len({each["algorithm"] for each in peers}) == len(peers) > 1 else keys
        label = ", ".join(f"{key} {group[0].settings.get(key)}" for key in keys)
        if len(own) == 1 and sum(bool(own & other) for other in families) == 1:
            names.append(str(group[0].path) if len(group) == 1 else min(own))
        else:
            names.append(f"{folder} ({label})" if 0 < len(label) <= _LONGEST_LABEL else f"{folder} #{place}")
    return [f"{name} #{place}" if names.count(name) > 1 else name for place, name in enumerate(names, start=1)]

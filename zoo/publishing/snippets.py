"""The code on a card. Every value enters it as a literal or a checked name, since readers will run it."""

import ast
import keyword
import shlex
from collections.abc import Collection
from typing import Any

import gymnasium

from zoo.checkpoint.read import Checkpoint, manifest_of
from zoo.envs.ids import module_of
from zoo.errors import ZooError
from zoo.publishing.names import STATISTICS
from zoo.recipes.algorithms import find_algorithm
from zoo.recipes.allow_list import current_arguments
from zoo.recipes.env_settings import ATTRIBUTES, END_EPISODES, class_name
from zoo.recipes.known_envs import split_module
from zoo.recipes.trust import package_of
from zoo.recipes.values import Name, uses_her


class _NotWritable(Exception):
    """The env needs something that can't be spelt for Stable-Baselines3 alone."""


def shell_lines(repo_id: str, playing: Collection[str], training: Collection[str] | None, flags: str) -> list[str]:
    """`playing` and `training` are the names that each command has to trust. None leaves training out."""

    def line(command: str, names: Collection[str]) -> str:
        return f"zoo {command} {repo_id}" + "".join(f" --trust {shlex.quote(name)}" for name in names)

    return [line("eval", playing) + flags, *([] if training is None else [line("resume", training) + " -n 100000"])]


def zoo_lines(repo_id: str, names: Collection[str]) -> list[str]:
    arguments = _literal(repo_id) + (f", trust={_literal(list(names))}" if names else "")
    return [
        "import zoo",
        "",
        f"agent = zoo.load({arguments})  # agent.predict takes the observations of agent.make_env()",
        'print(zoo.evaluate(agent, episodes=3)["mean_reward"])',
    ]


def stock_lines(repo_id: str, file: str, checkpoint: Checkpoint) -> list[str] | None:
    """A script that needs no `zoo`; None when the env can't be rebuilt without it."""
    try:
        return _stock_lines(repo_id, file, checkpoint)
    except (_NotWritable, ZooError):
        return None


def _stock_lines(repo_id: str, file: str, checkpoint: Checkpoint) -> list[str]:
    manifest = manifest_of(checkpoint)
    if manifest.wrapper_statistics:
        raise _NotWritable
    if ATTRIBUTES in manifest.env_kwargs:
        raise _NotWritable
    imports: dict[str, set[str]] = {}
    algorithm, recipe, env_id = find_algorithm(manifest.algorithm), manifest.recipe, manifest.env_id or ""

    def imported(path: str) -> str:
        module, _, name = _dotted(path).rpartition(".")
        imports.setdefault(module, set()).add(name)
        return name

    def wrapped(name: Name, arguments: dict[str, Any]) -> str:
        wrapper = checkpoint.trust.import_name(name.path)
        keywords = _keywords(current_arguments(name, arguments))
        return f"env = {imported(f'{wrapper.__module__}.{wrapper.__qualname__}')}(env{keywords})"

    def from_vec_env(name: str) -> str:
        return imported(f"stable_baselines3.common.vec_env.{name}")

    download = imported("huggingface_hub.hf_hub_download")
    body = [f"repo = {_literal(repo_id)}"]
    module, creator = split_module(env_id)
    if module and "-" not in creator:  # a class or a function, not a registered id
        arguments = dict(manifest.env_kwargs)
        limit = arguments.pop("max_episode_steps", -1)
        body += [f"env = {imported(f'{module}.{creator}')}({_keywords(arguments).removeprefix(', ')})"]
        body += [f"env = gym.wrappers.TimeLimit(env, {_literal(limit)})"] * (limit not in (-1, None))
    else:
        body += [f"env = gym.make({_literal(env_id)}{_keywords(manifest.env_kwargs)})"]
    # The monitor goes under the wrappers, to see the env's own rewards, but over those that end episodes.
    wrappers = list(recipe.get("env_wrapper") or ())
    under = max((rank + 1 for rank, (name, _) in enumerate(wrappers) if class_name(name) in END_EPISODES), default=0)
    body += [wrapped(*wrapper) for wrapper in wrappers[:under]]
    body += [f"env = {imported('stable_baselines3.common.monitor.Monitor')}(env)"]
    body += [wrapped(*wrapper) for wrapper in wrappers[under:]]
    body += [f"env = {from_vec_env('DummyVecEnv')}([lambda: env])"]
    body += [wrapped(*wrapper) for wrapper in recipe.get("vec_env_wrapper") or ()]
    normalize, stack = [], []
    if checkpoint.statistics is not None:
        normalize += [f"env = {from_vec_env('VecNormalize')}.load({download}(repo, {_literal(STATISTICS)}), env)"]
        normalize += ["env.training = env.norm_reward = False"]
    if (frames := recipe.get("frame_stack") or 1) != 1:
        stack += [f"env = {from_vec_env('VecFrameStack')}(env, {_literal(frames)})"]
    body += [*stack, *normalize] if recipe.get("stack_before_normalize") else [*normalize, *stack]
    body += ["", f"path = {download}(repo, {_literal(file)})"]
    # Only HER needs an env to load. SB3 then compares bounds too, which change between an env's versions.
    her = (
        ', env=env, custom_objects={"observation_space": env.observation_space}'
        if uses_her(checkpoint.hyperparameters)
        else ""
    )
    body += [f"model = {imported(algorithm.stock_path)}.load(path{her})"]
    package, masking = "stable_baselines3.common", ""
    if algorithm.masked:
        package = "sb3_contrib.common.maskable"
        masking = f", use_masking={imported(f'{package}.utils.is_masking_supported')}(env)"
    body += [f"print({imported(f'{package}.evaluation.evaluate_policy')}(model, env, n_eval_episodes=3{masking}))"]
    registering = [f"import {_dotted(name)}  # registers the env" for name in _packages(env_id, manifest.gym_packages)]
    head = [f"from {module} import {', '.join(sorted(imports[module]))}" for module in sorted(imports)]
    return ["import gymnasium as gym", *registering, *head, "", *body]


def _packages(env_id: str, recorded: Collection[str]) -> list[str]:
    spec = gymnasium.registry.get(split_module(env_id)[1])
    if recorded or ":" in env_id or spec is None:
        return list(recorded)
    package = package_of(module_of(spec.entry_point))
    return [] if package == "gymnasium" else [package]


def _is_name(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isidentifier() and not keyword.iskeyword(text)


def _dotted(path: str) -> str:
    parts = path.split(".")
    if parts[0] in ("zoo", "__main__") or not all(map(_is_name, parts)):
        raise _NotWritable
    return path


def _keywords(arguments: dict[str, Any]) -> str:
    if not all(map(_is_name, arguments)):
        raise _NotWritable
    return "".join(f", {key}={_literal(value)}" for key, value in arguments.items())


def _literal(value: object) -> str:
    text = ascii(value).replace("`", r"\x60").replace("<", r"\x3c")
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError) as error:
        raise _NotWritable from error
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in text else text

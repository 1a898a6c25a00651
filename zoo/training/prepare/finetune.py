"""Preparing a new run that starts from a trained agent's weights and statistics, and from nothing else of its run."""

import itertools
from contextlib import ExitStack
from dataclasses import replace

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from zoo.agents.buffers import refill
from zoo.agents.global_state import fork_generators
from zoo.agents.load import load_model
from zoo.agents.transfer import Transfer, transfer_statistics, transfer_weights
from zoo.checkpoint.findings import missing_statistics
from zoo.checkpoint.read import Checkpoint
from zoo.envs.layers import seed_envs
from zoo.errors import ZooError
from zoo.evaluation.play import play
from zoo.notes import note, say
from zoo.recipes.values import Recipe
from zoo.sources.source import Source
from zoo.training.options import Options, Request
from zoo.training.prepare.fresh import prepare_fresh
from zoo.training.prepare.from_checkpoint import parent_record
from zoo.training.run import Run

_MEASURING_STEPS = 1000  # in all envs together, for the statistics of new inputs


def prepare_finetune(stack: ExitStack, source: Source, parent: Checkpoint, request: Request, options: Options) -> Run:
    assert parent.manifest is not None
    if parent.lacks_statistics and "normalize" not in request.overrides():
        raise ZooError(f"{missing_statistics(parent)}, or start new ones with --hyperparams normalize:true.")
    trained = load_model(parent, device="cpu")
    run = prepare_fresh(stack, request, options, like=parent)
    model, recipes = run.model, (parent.manifest.recipe, run.manifest.recipe)
    _report(transfer_weights(trained, model, _frames(*recipes)), source.name)
    if trained.observation_space.shape != model.observation_space.shape and model.observation_space.shape:
        note("the observations have another shape, and are taken to have gained or lost values at their end")
    _transfer_statistics(parent, run, changed=trained.observation_space != model.observation_space)
    recipe = run.manifest.recipe
    if isinstance(model, OffPolicyAlgorithm) and parent.num_timesteps:
        refill(model, min(parent.num_timesteps, run.horizon))
        if "learning_starts" not in request.overrides():  # those steps stand in for the random ones of a new agent
            model.learning_starts, recipe = 0, recipe | {"learning_starts": 0}
    parents = (parent_record(source, parent), *parent.manifest.parents)
    return replace(run, manifest=replace(run.manifest, recipe=recipe, parents=parents))


def _frames(old: Recipe, new: Recipe) -> tuple[int, int]:
    return old.get("frame_stack") or 1, new.get("frame_stack") or 1


def _transfer_statistics(parent: Checkpoint, run: Run, changed: bool) -> None:
    assert parent.manifest is not None
    old, new = parent.statistics, run.model.get_vec_normalize_env()
    if bool(old and old.norm_obs) != bool(new and new.norm_obs):
        note("only one of the two agents normalises its observations, so the kept weights see other values than before")
    if old is None or new is None:
        return
    if changed:
        seed = run.manifest.seed or 0
        with fork_generators(seed):
            for _ in itertools.islice(
                play(run.model, run.venv, seed, False), _MEASURING_STEPS // run.venv.num_envs + 1
            ):
                pass
        seed_envs(run.venv, seed)
    recipes = (parent.manifest.recipe, run.manifest.recipe)
    stacked = [recipe if recipe.get("stack_before_normalize") else {} for recipe in recipes]
    transfer_statistics(old, new, _frames(*stacked))


def _report(transfer: Transfer, name: str) -> None:
    if not transfer.kept and not transfer.adapted:
        raise ZooError(f"No tensor of {name} fits the new model. Keep its layers, or start afresh with `zoo train`.")
    total = len(transfer.kept) + len(transfer.adapted) + len(transfer.fresh)
    say(f"Kept {len(transfer.kept)} of {total} tensors from {name} whole.")
    for tensor, how in transfer.adapted.items():
        note(f"{tensor}: {how}")
    if transfer.fresh:
        note(f"these start afresh, since nothing fits them: {', '.join(transfer.fresh)}")

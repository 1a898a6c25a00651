"""`zoo export`: load an agent, trace it, check the graph, and only then write it."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from zoo.agents.agent import Agent
from zoo.agents.load import load_model
from zoo.checkpoint.read import Checkpoint
from zoo.envs.build import build_env
from zoo.envs.setup import missing_statistics, setup_for
from zoo.envs.spaces import check_fit
from zoo.errors import FailureError, ZooError
from zoo.export.inputs import has_images, observation_inputs
from zoo.files import atomic, refuse_overwrite
from zoo.notes import note
from zoo.recipes.serialize import serialize_recipe
from zoo.recipes.trust import Trust
from zoo.recipes.values import Recipe
from zoo.sources.resolve import resolve

try:
    import onnx

    from zoo.export.graph import OPSET, Graph, check, to_onnx
except ImportError:
    raise ZooError("zoo export needs ONNX and its runtime. In zoo's checkout, run: pip install '.[onnx]'") from None


def export(
    source: str | os.PathLike[str],
    out: Path,
    *,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    gym_packages: Sequence[str] = (),
    trust: Collection[str] = (),
    load_best: bool = False,
    force: bool = False,
) -> dict[str, Any]:
    """Write the agent's deterministic policy to `out`, and return what `zoo export --json` prints."""
    refuse_overwrite(out, force)
    if out.suffix.lower() != ".onnx":
        raise ZooError(f"{out} is not the name of an ONNX file. End it in .onnx.")
    checkpoint = resolve(source, load_best=load_best).read(Trust.of(trust))
    model = load_model(checkpoint, device="cpu")
    manifest = checkpoint.manifest
    assert manifest is not None
    if checkpoint.lacks_statistics:
        if not force:
            raise ZooError(f"{missing_statistics(checkpoint)}, or pass --force for a graph that doesn't normalise.")
        note("the agent was trained with VecNormalize, but the graph doesn't normalise: the statistics are missing")
    if not all(parameter.isfinite().all() for parameter in model.policy.parameters()):
        raise ZooError(f"{source} has NaN or infinite weights. Export an earlier checkpoint, such as with --load-best.")

    env_space = None
    if env or has_images(model.observation_space):
        env_space = _env_space(checkpoint, model, env, env_kwargs=env_kwargs, gym_packages=gym_packages)
    inputs = observation_inputs(model.observation_space, checkpoint.statistics, env_space)
    graph = Graph(model.policy, inputs, checkpoint.statistics)
    about = {"algorithm": manifest.algorithm, "env": env or manifest.env_id, "wrappers": _wrappers(manifest.recipe)}
    try:
        metadata = {
            key: value if isinstance(value, str) else json.dumps(value) for key, value in about.items() if value
        }
        traced = to_onnx(graph, metadata)
        serialized = traced.SerializeToString()
        agreement = check(serialized, graph, Agent(model, checkpoint.statistics))
    except ZooError:
        raise
    except Exception as error:  # torch, ONNX and its runtime share no narrower class
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
        raise FailureError(f"This policy can't be put into ONNX: {cause}. Run it with zoo.load instead.") from error
    with atomic(out) as partial:
        partial.write_bytes(serialized)
    return {
        "path": str(out),
        **about,
        "opset": OPSET,
        "normalized": any(given.moments for given in inputs),
        "inputs": [_described(value) for value in traced.graph.input],
        "outputs": [_described(value) for value in traced.graph.output],
        "check": agreement,
    }


def _env_space(checkpoint: Checkpoint, model: BaseAlgorithm, env: str | None, **how: Any) -> spaces.Space | None:
    """The env's observation space. A checkpoint doesn't say where its images' channels were before SB3 moved them."""
    try:
        setup = setup_for(checkpoint, env=env, **how)
        with closing(build_env(setup, statistics=checkpoint.statistics)) as venv:
            check_fit(model, venv, setup.id)
            return venv.observation_space
    except ZooError:
        if env:
            raise
        note("the env can't be made here, so the graph takes images with their channels last; --env would settle it")
        return None


def _wrappers(recipe: Recipe) -> list[str]:
    """What stood between the env and the agent and is not in the graph, innermost first."""
    wrappers = [
        f"{name}({', '.join(f'{key}={value!r}' for key, value in serialize_recipe(arguments).items())})"
        for name, arguments in (*(recipe.get("env_wrapper") or ()), *(recipe.get("vec_env_wrapper") or ()))
    ]
    if (recipe.get("frame_stack") or 0) > 1:
        wrappers.append(f"stable_baselines3.common.vec_env.VecFrameStack(n_stack={recipe['frame_stack']})")
    return wrappers


def _described(value: onnx.ValueInfoProto) -> dict[str, Any]:
    tensor = value.type.tensor_type
    shape = [size.dim_param or size.dim_value for size in tensor.shape.dim]
    return {"name": value.name, "dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, "shape": shape}

"""Running an exported graph in onnxruntime beside the agent's own `predict`."""

from typing import Any

import numpy as np
import onnxruntime
from gymnasium import spaces

from zoo.agents.agent import Agent
from zoo.errors import FailureError
from zoo.export.graph import Graph

BATCHES = (1, 7, 120)  # none is the size that was traced
TOLERANCE = 1e-3  # of a value's size, or of 1 for small ones
TIES = 1  # discrete actions that may differ, since rounding can tip two equal logits either way


def check(serialized: bytes, graph: Graph, agent: Agent) -> dict[str, Any]:
    """Stop unless the two agree. Return how near they are."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    generator = np.random.default_rng(1)
    continuous = isinstance(agent.model.action_space, spaces.Box)
    largest, differing = 0.0, 0
    for count in BATCHES:
        feed = graph.sample(count, generator)
        got = session.run(None, {given.name: feed[given.name] for given in session.get_inputs()})
        for name, ours, theirs in zip(graph.outputs, got, _predicted(agent, graph, feed), strict=True):
            if ours.shape != theirs.shape:
                raise _mismatch(f"its {name} has shape {ours.shape}, not {theirs.shape}")
            if name == "action" and not continuous:
                differing += int((ours != theirs).reshape(count, -1).any(axis=1).sum())
            elif np.allclose(ours, theirs, rtol=TOLERANCE, atol=TOLERANCE):
                largest = max(largest, float(np.abs(ours - theirs).max()))
            else:
                raise _mismatch(f"its {name} is off by up to {np.abs(ours - theirs).max():.3g}")
    if differing > TIES:
        raise _mismatch(f"{differing} of {sum(BATCHES)} actions differ")
    return {"observations": sum(BATCHES), "max_error": largest, "different_actions": differing}


def _predicted(agent: Agent, graph: Graph, feed: dict[str, np.ndarray]) -> tuple[np.ndarray, ...]:
    parts = {given.key: feed[given.name] for given in graph.inputs}
    state = (feed["state_h"], feed["state_c"]) if graph.recurrent else None
    starts = feed["episode_start"] if graph.recurrent else None
    masks = {"action_masks": feed["action_masks"]} if graph.masked else {}
    action, after = agent.predict(parts.get(None, parts), state, starts, deterministic=True, **masks)
    return action, *(after or ())


def _mismatch(how: str) -> FailureError:
    return FailureError(
        f"The graph doesn't act as the agent does: {how}. Nothing was written. A policy that branches on its "
        "input or draws random numbers can't be traced; run it with zoo.load instead."
    )

"""All that `predict` does around the policy, as one torch module, and that module as checked ONNX."""

import io
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.policies import BasePolicy

from zoo.agents.agent import Agent
from zoo.checkpoint.formats.statistics import Statistics
from zoo.errors import FailureError
from zoo.export.inputs import Input

OPSET = 17
BATCHES = (1, 7, 120)  # none is the size that was traced
TOLERANCE = 1e-3  # of a value's size, or of 1 for small ones
TIES = 1  # discrete actions that may differ, since rounding can tip two equal logits either way


class Graph(torch.nn.Module):
    """The deterministic policy. It takes the tensors of `sample`, in that order."""

    def __init__(self, policy: BasePolicy, inputs: list[Input], statistics: Statistics | None) -> None:
        super().__init__()
        self.policy: Any = policy
        self.inputs, self.statistics = inputs, statistics
        self.recurrent = isinstance(policy, RecurrentActorCriticPolicy)
        self.masked = isinstance(policy, MaskableActorCriticPolicy)
        self.outputs = ["action", "next_state_h", "next_state_c"] if self.recurrent else ["action"]
        policy.set_training_mode(False)
        self.eval()

    def sample(self, count: int, generator: np.random.Generator) -> dict[str, np.ndarray]:
        """A made-up batch of every input."""
        feed = {given.name: given.sample(count, generator) for given in self.inputs}
        if self.recurrent:
            layers, _, width = self.policy.lstm_hidden_state_shape
            for name in ("state_h", "state_c"):
                feed[name] = generator.uniform(-1, 1, (layers, count, width)).astype(np.float32)
            feed["episode_start"] = generator.random(count) < 0.3
        if self.masked:
            feed["action_masks"] = generator.random((count, self.policy.action_net.out_features)) < 0.6
        return feed

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        parts = {given.key: self._prepared(given, raw) for given, raw in zip(self.inputs, tensors, strict=False)}
        observation, rest = parts.get(None, parts), tensors[len(self.inputs) :]
        if self.recurrent:
            # sb3-contrib branches on the episode starts, which a trace can't follow. So it is shown none.
            kept = (~rest[2]).float()
            state = rest[0] * kept[None, :, None], rest[1] * kept[None, :, None]
            action, state = self.policy._predict(observation, state, torch.zeros_like(kept), deterministic=True)
            return self._for_env(action), *state
        masks = {"action_masks": rest[0]} if self.masked else {}
        return (self._for_env(self.policy._predict(observation, deterministic=True, **masks)),)

    def _prepared(self, given: Input, raw: torch.Tensor) -> torch.Tensor:
        if given.moments and self.statistics:
            mean, deviation = given.moments.mean, np.sqrt(given.moments.var + self.statistics.epsilon)
            mean, deviation = (np.tile(values, given.frames) for values in (mean, deviation))
            scaled = (raw - _constant(mean)) / _constant(deviation)
            scaled = scaled.clamp(-self.statistics.clip_obs, self.statistics.clip_obs)
            raw = scaled if given.frames == 1 else _keeping_empty_frames(scaled, raw, given)
        return raw.permute(0, 3, 1, 2) if given.channels_last else raw

    def _for_env(self, action: torch.Tensor) -> torch.Tensor:
        space = self.policy.action_space
        action = action.reshape(-1, *space.shape)
        if not isinstance(space, spaces.Box):
            return action
        low, high = _constant(space.low), _constant(space.high)
        if self.policy.squash_output:
            return low + 0.5 * (action + 1.0) * (high - low)
        return torch.minimum(torch.maximum(action, low), high)


def to_onnx(graph: Graph, metadata: Mapping[str, str]) -> onnx.ModelProto:
    feed = graph.sample(2, np.random.default_rng(0))
    # torch refuses some names that a Dict's keys may have, and renames an input whose name a parameter has too.
    stand_ins = {f"zoo_input_{place}": name for place, name in enumerate(feed)}
    axes = {name: {int(_is_state(stand_ins.get(name, name))): "batch"} for name in (*stand_ins, *graph.outputs)}
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # the check that follows is the judge of the trace
        torch.onnx.export(
            graph,
            tuple(map(torch.from_numpy, feed.values())),
            file,
            input_names=list(stand_ins),
            output_names=graph.outputs,
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,  # tracing needs no further package, and takes a fraction of a second
        )
    model = onnx.load_from_string(file.getvalue())
    for value in model.graph.input:
        value.name = stand_ins[value.name]
    _rename_uses(model.graph, stand_ins)
    # Only the batch is free, but tracing loses track of the outputs' other sizes.
    state_shape = feed["state_h"].shape if graph.recurrent else ()
    for value in model.graph.output:
        shape = (
            [state_shape[0], "batch", state_shape[2]]
            if _is_state(value.name)
            else ["batch", *graph.policy.action_space.shape]
        )
        value.CopyFrom(onnx.helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, shape))
    onnx.helper.set_model_props(model, dict(metadata))
    onnx.checker.check_model(model)
    return model


def _rename_uses(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for attribute in node.attribute:
            _rename_uses(attribute.g, names)  # the branches of an If


def _is_state(name: str) -> bool:
    """LSTM states have the batch second, as SB3's do."""
    return name in ("state_h", "state_c", "next_state_h", "next_state_c")


def _constant(values: np.ndarray) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32)


def _keeping_empty_frames(scaled: torch.Tensor, raw: torch.Tensor, given: Input) -> torch.Tensor:
    """An episode's first stacks are padded with zeros, which training added after it had normalised."""
    by_frame = (-1, int(np.prod(given.shape[:-1])), given.frames, given.shape[-1] // given.frames)
    filled = raw.reshape(by_frame).abs().sum(dim=(1, 3), keepdim=True) > 0
    return (scaled.reshape(by_frame) * filled.float()).reshape(-1, *given.shape)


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

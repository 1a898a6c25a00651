"""All that `predict` does around the policy, as one torch module, and that module as checked ONNX."""

import io
import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from gymnasium import spaces

from zoo.errors import FailureError, ZooError
from zoo.exporting.interface import Input, Interface, check

OPSET = 17


class Graph(torch.nn.Module):
    """The deterministic policy. It takes the tensors of `Interface.sample`, in that order."""

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self.interface, self.policy = interface, interface.policy
        self.eval()

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = self.interface.inputs
        parts = {given.key: self._prepared(given, raw) for given, raw in zip(inputs, tensors, strict=False)}
        observation, rest = parts.get(None, parts), tensors[len(inputs) :]
        if self.interface.recurrent:
            # sb3-contrib branches on the episode starts, which a trace can't follow. So it is shown none.
            kept = (~rest[2]).float()
            state = rest[0] * kept[None, :, None], rest[1] * kept[None, :, None]
            action, state = self.policy._predict(observation, state, torch.zeros_like(kept), deterministic=True)
            return self._for_env(action), *state
        masks = {"action_masks": rest[0]} if self.interface.masked else {}
        return (self._for_env(self.policy._predict(observation, deterministic=True, **masks)),)

    def _prepared(self, given: Input, raw: torch.Tensor) -> torch.Tensor:
        if given.moments:
            mean, deviation, limit = self.interface.normalization(given)
            scaled = ((raw - _constant(mean)) / _constant(deviation)).clamp(-limit, limit)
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


def to_onnx(interface: Interface, about: Mapping[str, Any]) -> tuple[bytes, dict[str, Any]]:
    """The checked graph, and what `zoo export --json` says of it."""
    metadata = {key: value if isinstance(value, str) else json.dumps(value) for key, value in about.items() if value}
    try:
        model = _traced(interface, metadata)
        serialized = model.SerializeToString()
        agreement = _check(serialized, interface)
    except ZooError:
        raise
    except Exception as error:  # torch, ONNX and its runtime share no narrower class
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
        raise FailureError(f"This policy can't be put into ONNX: {cause}. Run it with zoo.load instead.") from error
    return serialized, {
        "opset": OPSET,
        "inputs": [_described(value) for value in model.graph.input],
        "outputs": [_described(value) for value in model.graph.output],
        "check": agreement,
    }


def _check(serialized: bytes, interface: Interface) -> dict[str, Any]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]
    remedy = "A policy that branches on its input or draws random numbers can't be traced; use zoo.load instead."
    return check(interface, lambda feed: session.run(None, {name: feed[name] for name in names}), "graph", remedy)


def _described(value: onnx.ValueInfoProto) -> dict[str, Any]:
    tensor = value.type.tensor_type
    shape = [size.dim_param or size.dim_value for size in tensor.shape.dim]
    return {"name": value.name, "dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name, "shape": shape}


def _traced(interface: Interface, metadata: Mapping[str, str]) -> onnx.ModelProto:
    feed = interface.sample(2, np.random.default_rng(0))
    # torch refuses some names that a Dict's keys may have, and renames an input whose name a parameter has too.
    stand_ins = {f"zoo_input_{place}": name for place, name in enumerate(feed)}
    axes = {name: {int(_is_state(stand_ins.get(name, name))): "batch"} for name in (*stand_ins, *interface.outputs)}
    file: Any = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # the check that follows is the judge of the trace
        torch.onnx.export(
            Graph(interface),
            tuple(map(torch.from_numpy, feed.values())),
            file,
            input_names=list(stand_ins),
            output_names=interface.outputs,
            dynamic_axes=axes,
            opset_version=OPSET,
            dynamo=False,  # tracing needs no further package, and takes a fraction of a second
        )
    model = onnx.load_from_string(file.getvalue())
    for value in model.graph.input:
        value.name = stand_ins[value.name]
    _rename_uses(model.graph, stand_ins)
    # Only the batch is free, but tracing loses track of the outputs' other sizes.
    state_shape = feed["state_h"].shape if interface.recurrent else ()
    for value in model.graph.output:
        shape = (
            [state_shape[0], "batch", state_shape[2]]
            if _is_state(value.name)
            else ["batch", *interface.policy.action_space.shape]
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
    filled = filled | (torch.arange(given.frames) == given.frames - 1)[:, None]  # the newest is never padding
    return (scaled.reshape(by_frame) * filled.float()).reshape(-1, *given.shape)

"""All that `predict` does around the policy, as one torch module, and that module as checked ONNX."""

import io
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from gymnasium import spaces

from zoo.errors import FailureError, ZooError
from zoo.exporting.check import Feed, agreement, check, predicted
from zoo.exporting.interface import Input, Interface
from zoo.patching import set_until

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
            scaled = ((raw - _constant(mean, raw.dtype)) / _constant(deviation, raw.dtype)).float().clamp(-limit, limit)
            raw = scaled if given.frames == 1 else _keeping_empty_frames(scaled, raw.float(), given)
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
    predicted(interface, interface.sample(2, np.random.default_rng(0)))  # so that ONNX isn't blamed if this fails
    try:
        with _traceable(interface.policy) as warned:
            model = _traced(interface, metadata)
        serialized = model.SerializeToString()
        found = _check(serialized, interface, warned)
    except ZooError:
        raise
    except Exception as error:  # torch, ONNX and its runtime share no narrower class
        cause = _first_line(error)
        raise FailureError(f"This policy can't be put into ONNX: {cause}. Run it with zoo.load instead.") from error
    return serialized, {
        "opset": OPSET,
        "inputs": [_described(value) for value in model.graph.input],
        "outputs": [_described(value) for value in model.graph.output],
        "check": found,
    }


@contextmanager
def _traceable(policy: torch.nn.Module) -> Iterator[list[warnings.WarningMessage]]:
    """Have torch run only what ONNX has, and print nothing. Yield its warnings, which may explain a failed check."""
    with ExitStack() as undo, warnings.catch_warnings(record=True, action="always") as warned:
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)  # ONNX lacks the fused kernels of attention
        torch._C._jit_set_onnx_log_enabled(False)  # a failure would print the graph
        set_until(undo, torch._C, "_jit_set_onnx_log_enabled", lambda _: None)  # each export turns it on
        for encoder in policy.modules():
            if isinstance(encoder, torch.nn.TransformerEncoder) and encoder.use_nested_tensor:
                undo.enter_context(encoder.layers[-1].register_forward_hook(_zero_padding, with_kwargs=True))
        yield warned


def _zero_padding(_layer: torch.nn.Module, _args: Any, masks: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
    """If all padding comes last, a fused encoder skips it and gives zeros there, which the agent has learnt with."""
    if masks["src_key_padding_mask"] is None or masks["src_mask"] is not None:
        return output
    padded = (masks["src_key_padding_mask"] != 0).float()
    comes_last = (padded[:, 1:] >= padded[:, :-1]).all()
    return output * (1 - padded * comes_last.float())[..., None]


def _check(serialized: bytes, interface: Interface, warned: list[warnings.WarningMessage]) -> dict[str, Any]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]

    def run(feed: Feed) -> list[np.ndarray]:
        try:
            return session.run(None, {name: feed[name] for name in names})
        except Exception as error:  # onnxruntime's have no common class
            count = len(feed[interface.inputs[0].name])
            raise FailureError(
                f"The graph fails on a batch of {count}: {_first_line(error)}. Nothing was written. "
                + _cause(interface, warned)
            ) from error

    return check(interface, run, "graph", lambda: _cause(interface, warned))


def _cause(interface: Interface, warned: list[warnings.WarningMessage]) -> str:
    """Where the graph parts from the agent: before the trace, in it or after it."""

    def untraced(feed: Feed) -> list[np.ndarray]:
        with torch.no_grad():
            return [output.numpy() for output in Graph(interface)(*map(torch.from_numpy, feed.values()))]

    if agreement(interface, untraced).mismatch:
        return "Its predict has code of its own around the policy's _predict. Move that into _predict, or use zoo.load."
    libraries = {"torch", "stable_baselines3", "sb3_contrib"}
    for each in warned:
        file = Path(each.filename)
        is_users = libraries.isdisjoint(file.parts) and file != Path(__file__)
        if is_users and each.category is torch.jit.TracerWarning and "torch.tensor results" not in str(each.message):
            return (
                f"The policy branches on its input, or takes a Python value from it, at {file}:{each.lineno}, and a "
                "trace keeps only what it saw there. Write that line with torch.where and .shape, or use zoo.load."
            )
    return "torch's exporter translates one of its operators wrongly. Run it with zoo.load instead."


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".")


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
    with torch.no_grad():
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


def _constant(values: np.ndarray, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype)


def _keeping_empty_frames(scaled: torch.Tensor, raw: torch.Tensor, given: Input) -> torch.Tensor:
    """An episode's first stacks are padded with zeros, which training added after it had normalised."""
    by_frame = (-1, int(np.prod(given.shape[:-1])), given.frames, given.shape[-1] // given.frames)
    filled = raw.reshape(by_frame).abs().sum(dim=(1, 3), keepdim=True) > 0
    filled = filled | (torch.arange(given.frames) == given.frames - 1)[:, None]  # the newest is never padding
    return (scaled.reshape(by_frame) * filled.float()).reshape(-1, *given.shape)

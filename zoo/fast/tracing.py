"""The layers of a features extractor. A user's own is traced with `torch.fx`, and taken if each step is known."""

import copy
import operator
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import fx, nn
from torch.nn import functional

from zoo.agents.global_state import capture_generators, fork_generators
from zoo.fast.features import Features
from zoo.fast.free_variables import fixed_variables
from zoo.fast.layers import (
    LINEAR,
    Columns,
    Concatenation,
    Layers,
    UnsupportedError,
    chain,
    followed_by,
    output_size,
)
from zoo.stock.audit import is_library_class
from zoo.stock.snapshot import ModelSnapshot

_ACTIVATIONS: dict[Any, Callable[..., nn.Module]] = {
    **dict.fromkeys((functional.relu, torch.relu, "relu"), nn.ReLU),
    **dict.fromkeys((torch.tanh, "tanh"), nn.Tanh),
    **dict.fromkeys((torch.sigmoid, "sigmoid"), nn.Sigmoid),
    functional.elu: nn.ELU,
    functional.leaky_relu: nn.LeakyReLU,
}
_MOST_NODES, _MOST_PATHS = 1000, 100
_BATCH_SIZE, _SHAPE = object(), object()


@dataclass(frozen=True)
class _Value:
    """A tensor of the traced code, as the layers that compute it from the input."""

    layers: Layers
    flat: bool = True  # whether each sample is a vector
    paths: int = 1  # from the input. A tensor that is used twice is computed twice


class _Root(nn.Module):
    def __init__(self, module: nn.Module, call: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, x: Any) -> Any:
        return self.call(self.module, x)


class _Tracer(fx.Tracer):
    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        if not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):  # neither shows in the graph
            raise UnsupportedError("uses no_grad or autocast")
        if len(self.graph.nodes) > _MOST_NODES:
            raise UnsupportedError(f"takes over {_MOST_NODES} steps")
        return super().create_node(*args, **kwargs)


def _state(module: nn.Module) -> list[Any]:
    """What a forward pass with side effects would change."""
    values = [value for part in module.modules() for value in vars(part).values()]
    sizes = [len(value) for value in values if hasattr(value, "append") or isinstance(value, dict)]
    buffers = [tensor._version for tensor in module.buffers()]
    return [list(map(id, values)), sizes, buffers, pickle.dumps(capture_generators())]


def _graph(module: nn.Module, call: Callable[[Any, Any], Any], training: bool) -> fx.Graph:
    """A copy is traced, so that the module stays as it was."""
    root = _Root(copy.deepcopy(module, {id(tensor): tensor for tensor in module.parameters()}), call).train(training)
    with torch.enable_grad(), fork_generators(0):
        before = _state(root.module)
        graph = _Tracer().trace(root)
        if _state(root.module) != before:
            raise UnsupportedError("keeps state or draws random numbers")
    return graph


def _join(parts: list[_Value], size: int) -> _Value:
    branches, paths = tuple(part.layers for part in parts), sum(part.paths for part in parts)
    if paths > _MOST_PATHS:
        raise UnsupportedError(f"has over {_MOST_PATHS} paths from its input to its output")
    spans = [branch[0] for branch in branches if len(branch) == 1]
    edges = [edge for s in spans if isinstance(s, Columns) and s.activation == LINEAR for edge in (s.start, s.stop)]
    whole_input = len(edges) == 2 * len(parts) and [0, *edges[1::2]] == [*edges[::2], size]
    return _Value(() if whole_input else (Concatenation(branches),), paths=paths)


def _apply(module: nn.Module, x: _Value, node: fx.Node) -> _Value:
    if type(module) is nn.Flatten and (module.start_dim, module.end_dim) == (1, -1):
        return replace(x, flat=True)
    if not x.flat and type(module) in (nn.Linear, nn.LayerNorm):
        raise UnsupportedError(f"applies {type(module).__name__} to an observation that is not flat")
    if getattr(module, "inplace", False):  # others would see the change, unless the input is new and used only here
        [source] = node.all_input_nodes
        if len(source.users) > 1 or not source.meta.get("fresh"):
            raise UnsupportedError("changes a tensor in place")
    node.meta["fresh"] = type(module) in (nn.Linear, nn.LayerNorm)
    return replace(x, layers=followed_by(x.layers, module))


def _evaluate(node: fx.Node, root: nn.Module, size: int, args: Any, kwargs: dict[str, Any]) -> Any:
    """What one call computes, given what its arguments are."""
    name, given = getattr(node.target, "__name__", str(node.target)), [*args, *kwargs.values()]
    if node.op == "call_module" and len(given) == 1:
        return _apply(root.get_submodule(name), given[0], node)
    if node.op in ("call_function", "call_method"):
        if node.target in _ACTIVATIONS:
            return _apply(_ACTIVATIONS[node.target](*args[1:], **kwargs), args[0], node)
        if node.target in (torch.cat, torch.concat, torch.concatenate) and given[1:] in ([1], [-1]):
            if all(part.flat for part in given[0]):
                return _join(given[0], size)
        elif node.target in (torch.flatten, "flatten") and given[1:] == [1] and "end_dim" not in kwargs:
            return replace(given[0], flat=True)
        elif node.target in (operator.getitem, getattr, "size", "float", "contiguous", "view", "reshape"):
            return _reindex(name, size, *given)
    raise UnsupportedError(f"uses {name.removeprefix('module.')}")


def _reindex(name: str, size: int, x: Any, *rest: Any) -> Any:
    """The calls that move no numbers."""
    if name == "getitem" and isinstance(x, dict):
        return x[rest[0]]
    if (name, rest) in (("getattr", ("shape",)), ("size", ())):
        return _SHAPE
    if rest == (0,) and (name == "size" or x is _SHAPE):
        return _BATCH_SIZE
    if isinstance(x, _Value):
        if name in ("float", "contiguous") and not rest:
            return x
        if name in ("view", "reshape") and rest in ((_BATCH_SIZE, -1), (-1, output_size(x.layers, size))):
            return replace(x, flat=True)
        match name, x, rest:
            case "getitem", _Value([Columns() as whole], True), [[rows, slice(step=None) as columns]]:
                if rows in (slice(None), ...) and (kept := range(size)[whole.start : whole.stop][columns]):
                    return _Value((replace(whole, start=kept.start, stop=kept.stop),))
    raise UnsupportedError(f"uses {name} in a way that moves numbers")


def _trace(module: nn.Module, call: Callable[[Any, Any], Any], x: Any, size: int, snapshot: ModelSnapshot) -> Any:
    """What `call(module, x)` returns, with a `_Value` for each tensor."""
    try:
        if (graph := snapshot.derived.get(module)) is None:
            with fixed_variables(module, snapshot.per_step):
                graph, when_acting = (_graph(module, call, training) for training in (True, False))
            if str(graph) != str(when_acting):
                raise UnsupportedError("acts otherwise than it trains")
            snapshot.derived[module] = graph
        root, values = _Root(module, call), {}
        placeholder, *calls, output = graph.nodes
        values[placeholder] = x
        for node in calls:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = _evaluate(node, root, size, args, kwargs)
        return fx.node.map_arg(output.args[0], values.__getitem__)
    except UnsupportedError as error:
        raise UnsupportedError(f"{type(module).__name__} {str(error).removeprefix('the policy ')}") from None
    except Exception as error:  # the user's code can fail in any way when it is given no real tensors
        raise UnsupportedError(f"torch.fx can't follow {type(module).__name__} ({error})") from None


def is_users_layer(module: nn.Module) -> bool:
    """Whether its `forward` is traced, and not stood in for."""
    return not (isinstance(module, BaseModel) or is_library_class(type(module)))


def extractor_layers(extractor: nn.Module, space: spaces.Space, snapshot: ModelSnapshot) -> Layers:
    """They take an observation as `Features` lays it out."""
    features = Features(space)
    stock = {FlattenExtractor: "flatten", CombinedExtractor: "extractors"}.get(type(extractor))
    plain = stock and all(type(part) in (nn.Flatten, nn.ModuleDict) for part in getattr(extractor, stock).modules())
    if plain and list(getattr(extractor, "extractors", [None])) == list(features.columns):
        return ()
    parts: Any = space if isinstance(space, spaces.Dict) else {None: space}
    values = {
        key: _Value((Columns(columns.start, columns.stop),), flat=len(parts[key].shape) < 2)
        for key, columns in features.columns.items()
    }

    def call(module: nn.Module, x: Any) -> Any:
        return module(x if None in values else {key: x[key] for key in values})

    output = _trace(extractor, call, values.get(None, values), features.size, snapshot)
    if not (isinstance(output, _Value) and output.flat):
        raise UnsupportedError(f"{type(extractor).__name__} returns no vector of features")
    return () if output.layers == (Columns(0, features.size),) else output.layers


def hidden_layers(hidden: nn.Module, size: int, snapshot: ModelSnapshot) -> tuple[Layers, Layers]:
    """The actor's and the critic's, of an on-policy policy's `mlp_extractor`."""
    if type(hidden) is MlpExtractor:
        return chain(hidden.policy_net), chain(hidden.value_net)
    outputs = _trace(
        hidden, lambda net, x: [net.forward_actor(x), net.forward_critic(x), *net(x)], _Value(()), size, snapshot
    )
    layers = [output.layers for output in outputs if isinstance(output, _Value)]
    if layers[:2] != layers[2:] or len(layers) != 4:
        raise UnsupportedError(f"{type(hidden).__name__}.forward differs from its forward_actor and forward_critic")
    for layer in layers[0] + layers[1]:
        if isinstance(layer, Concatenation) or (isinstance(layer, Columns) and layer.stop is not None):
            raise UnsupportedError(f"{type(hidden).__name__} slices or concatenates")
    return layers[0], layers[1]

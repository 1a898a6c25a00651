"""The upgrade steps that touch weights and optimizer state. Each keeps the agent's deterministic actions."""

from typing import Any

import numpy as np

from zoo.checkpoint.formats.tensors import Tensor
from zoo.checkpoint.upgrades.attributes import Changes
from zoo.checkpoint.upgrades.contents import Contents, Subclass
from zoo.recipes.values import Name

_TRUNK, _PI, _VF = (f"mlp_extractor.{name}_net" for name in ("shared", "policy", "value"))
_TWO_NETWORKS = ("sac", "td3", "ddpg", "tqc")

Slots = dict[str, dict[str, Any] | None]


def optimizer_slots(contents: Contents, optimizer: str, names: list[str]) -> Slots:
    """An optimizer's state for its last parameters, which are those in `names`. It lists them only by position."""
    if not names or optimizer not in contents.states:
        return dict.fromkeys(names)
    state = contents.states[optimizer]
    if len(state["param_groups"]) != 1 or len(state["param_groups"][0]["params"]) < len(names):
        state.update(state={}, param_groups=[])  # the user chose its parameters, so positions say nothing
        return dict.fromkeys(names)
    numbers = state["param_groups"][0]["params"][-len(names) :]
    return {name: state["state"].get(number) for name, number in zip(names, numbers, strict=True)}


def _replace_last_slots(contents: Contents, optimizer: str, count: int, slots: list[dict[str, Any] | None]) -> None:
    if (state := contents.states.get(optimizer)) and state["param_groups"]:
        numbers = state["param_groups"][0]["params"]
        _set_slots(state, [*(state["state"].get(number) for number in numbers[: len(numbers) - count]), *slots])


def _set_slots(state: dict[str, Any], slots: list[dict[str, Any] | None]) -> None:
    state["state"] = {number: dict(slot) for number, slot in enumerate(slots) if slot}
    state["param_groups"][0]["params"] = list(range(len(slots)))


def _names_from(contents: Contents, prefix: str, within: str = "") -> list[str]:
    """The weights from the first under `prefix` to the last: past the extractor, all of them are parameters."""
    names = [name for name in contents.weights if name.startswith(within)]
    return names[next(index for index, name in enumerate(names) if name.startswith(prefix)) :]


def variables_member(contents: Contents) -> Changes:
    """0.9: `tensors.pth` became `pytorch_variables.pth`."""
    if "tensors" in contents.states:
        contents.states["pytorch_variables"] = contents.states.pop("tensors")
        yield "tensors.pth became pytorch_variables.pth"


def compiled_prefixes(contents: Contents) -> Changes:
    """A policy that went through `torch.compile` has `_orig_mod.` in its weights' names."""
    if any("_orig_mod." in name for name in contents.weights):
        contents.states["policy"] = {name.replace("_orig_mod.", ""): t for name, t in contents.weights.items()}
        yield "removed torch.compile's _orig_mod. from the weights' names"


def ars_layer_names(contents: Contents) -> Changes:
    """1.7: ARS's linear policy became a network of one layer."""
    if contents.algorithm == "ars" and "action_net.weight" in contents.weights:
        contents.states["policy"] = {name.replace("_net.", "_net.0."): t for name, t in contents.weights.items()}
        yield "ARS's action_net became action_net.0"


def sde_network(contents: Contents) -> Changes:
    """1.7: `sde_net_arch` went, so gSDE's noise now depends on the policy's own last layer."""
    if contents.policy_kwargs.pop("sde_net_arch", None) is None:
        return
    owner = "actor." if "actor.log_std" in contents.weights else ""
    optimizer, weights = f"{owner or 'policy.'}optimizer", contents.weights
    prefix = f"{owner}sde_features_extractor."
    if any(name.startswith(prefix) for name in weights):
        slots = optimizer_slots(contents, optimizer, _names_from(contents, prefix, owner))
        kept = [slot for name, slot in slots.items() if not name.startswith(prefix)]
        _replace_last_slots(contents, optimizer, len(slots), kept)
        for name in [name for name in slots if name.startswith(prefix)]:
            del weights[name]
    if (log_std := weights.get(f"{owner}log_std")) and len(log_std.shape) == 2:
        head = weights.get("action_net.weight") or weights.get("actor.mu.0.weight") or weights["actor.mu.weight"]
        weights[f"{owner}log_std"] = Tensor.of(np.tile(log_std.array().mean(axis=0), (head.shape[1], 1)))
        if (state := contents.states.get(optimizer)) and state["param_groups"]:
            state["state"].pop(state["param_groups"][0]["params"][0], None)
    yield "dropped sde_net_arch: deterministic actions are the same, and the exploration noise is approximated"


def shared_layers(contents: Contents) -> Changes:
    """1.8: on-policy networks lost their shared layers. The actor and the critic each get a copy."""
    built_by_sb3 = contents.stock_policy or (contents.before(1, 8) and contents.subclass is not Subclass.OWN_LAYERS)
    trunk = contents.layers(_TRUNK) if built_by_sb3 else []
    architecture = contents.policy_kwargs.get("net_arch")
    if not trunk:
        match architecture:
            case [*shared, dict() as own] if not contents.weights:  # a bare `data`
                contents.policy_kwargs["net_arch"] = {key: [*shared, *own.get(key, [])] for key in ("pi", "vf")}
                yield f"the shared layers {shared} were copied into the actor and the critic"
        return
    shared = contents.widths(_TRUNK)
    if contents.inherits_defaults(1, 8):
        contents.policy_kwargs["net_arch"] = {"pi": shared + contents.widths(_PI), "vf": shared + contents.widths(_VF)}
    slots = optimizer_slots(contents, "policy.optimizer", _names_from(contents, _TRUNK))
    sources = {}  # each new name's old one
    for branch in (_PI, _VF):
        for prefix, shift in ((_TRUNK, 0), (branch, 2 * len(trunk))):
            for name in (name for name in slots if name.startswith(f"{prefix}.")):
                index, _, kind = name.removeprefix(f"{prefix}.").partition(".")
                sources[f"{branch}.{int(index) + shift}.{kind}"] = name
    sources |= {name: name for name in slots if not name.startswith("mlp_extractor.")}
    old = {name: contents.weights.pop(name) for name in slots}
    contents.weights.update({name: old[source] for name, source in sources.items()})
    for name in sources:
        if name.startswith(_VF) and sources[name].startswith(_TRUNK):
            contents.weights[name] = Tensor.of(contents.weights[name].array())
    _replace_last_slots(contents, "policy.optimizer", len(slots), [slots[source] for source in sources.values()])
    yield f"the shared layers {shared} were copied into the actor and the critic, which now train apart"


def extractor_aliases(contents: Contents) -> Changes:
    """1.7: on-policy networks began to list their extractor under `pi_` and `vf_` too."""
    weights = contents.weights
    shared = [name for name in weights if name.startswith("features_extractor.")]
    if "value_net.weight" in weights and shared and f"pi_{shared[0]}" not in weights:
        weights.update({f"{side}_{name}": weights[name] for side in ("pi", "vf") for name in shared})
        yield "listed the features extractor as pi_features_extractor and vf_features_extractor too"


def policy_extractor(contents: Contents) -> Changes:
    """0.10: SAC's and TD3's policies stopped listing the actor's extractor as their own too."""
    weights = contents.weights
    if twice := [name for name in weights if name.startswith("features_extractor.") and f"actor.{name}" in weights]:
        contents.states["policy"] = {name: tensor for name, tensor in weights.items() if name not in twice}
        yield "dropped the policy's second listing of the actor's features extractor"


def critic_lstm(contents: Contents) -> Changes:
    """1.6.1: before it, Cnn and MultiInput recurrent policies could mistake which LSTM the critic was to use."""
    weights, arguments = contents.weights, contents.policy_kwargs
    if contents.stock_policy and "lstm_actor.weight_ih_l0" in weights:
        own = "lstm_critic.weight_ih_l0" in weights
        built = {"enable_critic_lstm": own, "shared_lstm": not own and "critic.weight" not in weights}
        if list(built.values()) != [arguments.get("enable_critic_lstm", True), arguments.get("shared_lstm", False)]:
            arguments |= built
            yield f"set enable_critic_lstm={own} and shared_lstm={built['shared_lstm']}, as the weights were built"


def extractor_sharing(contents: Contents) -> Changes:
    """1.6: off-policy actors and critics stopped sharing their extractor by default."""
    weights, arguments = contents.weights, contents.policy_kwargs
    own = [name for name in weights if name.startswith("actor.features_extractor.")]
    if contents.algorithm not in _TWO_NETWORKS or not own or "share_features_extractor" in arguments:
        return
    if contents.inherits_defaults(1, 6) and all(
        weights[n] == weights.get(n.replace("actor", "critic", 1)) for n in own
    ):
        arguments["share_features_extractor"] = True
        yield "set share_features_extractor=True, the default before SB3 1.6"


def default_layers(contents: Contents) -> Changes:
    """1.1 and 1.6: the default `net_arch` changed for policies with an extractor. The weights tell the old one."""
    arguments, policy = contents.policy_kwargs, contents.stock_policy
    if not contents.inherits_defaults(1, 6) or not contents.weights or arguments.get("net_arch") is not None:
        return
    extractor = arguments.get("features_extractor_class")
    is_cnn = "Cnn" in policy if policy else any("features_extractor.cnn." in name for name in contents.weights)
    is_cnn = extractor.path.endswith(".NatureCNN") if isinstance(extractor, Name) else is_cnn
    stored: Any
    today: Any
    match contents.algorithm:
        case "sac" | "tqc":
            stored, today = contents.widths("actor.latent_pi"), [256, 256]
        case "td3" | "ddpg":
            stored, today = contents.widths("actor.mu")[:-1], [256, 256] if is_cnn else [400, 300]
        case "dqn" | "qrdqn":
            network = "q_net" if contents.algorithm == "dqn" else "quantile_net"
            stored, today = contents.widths(f"{network}.{network}")[:-1], [] if is_cnn else [64, 64]
        case _ if "value_net.weight" in contents.weights:
            stored = {"pi": contents.widths(_PI), "vf": contents.widths(_VF)}
            today = dict.fromkeys(stored, [] if is_cnn else [64, 64])
        case _:
            return
    if stored != today:
        arguments["net_arch"] = stored
        yield f"set net_arch={stored}, the default when it was saved"


def target_in_optimizer(contents: Contents) -> Changes:
    """2.4: DQN's optimizer stopped listing the target network's parameters, which it never trained."""
    state = contents.states.get("policy.optimizer")
    if contents.algorithm not in ("dqn", "qrdqn") or not state or len(state["param_groups"]) != 1:
        return
    online = [name for name in contents.weights if "_target." not in name]
    own = len({contents.weights[name] for name in online if "running_" not in name and "num_batches" not in name})
    numbers = state["param_groups"][0]["params"]
    if len(numbers) > own:
        shares_extractor = len(numbers) % 2 or contents.before(0, 10)
        kept = numbers[: own if shares_extractor else len(numbers) // 2]
        _set_slots(state, [state["state"].get(number) for number in kept])
        yield "dropped the target network's parameters from the optimizer"

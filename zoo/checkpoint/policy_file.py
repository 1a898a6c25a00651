"""What `policy.save` writes, as behaviour cloning does: a policy's arguments and weights, without an algorithm."""

from typing import Any

from zoo.checkpoint.formats.inert import Instance
from zoo.checkpoint.formats.tensors import Tensor
from zoo.checkpoint.upgrades.attributes import SPACES
from zoo.checkpoint.upgrades.contents import Contents
from zoo.errors import ZooError
from zoo.recipes.values import Name

_SB3, _CONTRIB = "stable_baselines3", "sb3_contrib"
_POLICIES = {  # for each algorithm: a weight that tells it from those after it, and its policy
    "ppo_lstm": ("lstm_actor.", f"{_CONTRIB}.common.recurrent.policies.RecurrentActorCriticPolicy"),
    "ppo": ("value_net.", f"{_SB3}.common.policies.ActorCriticPolicy"),
    "qrdqn": ("quantile_net_target.", f"{_CONTRIB}.qrdqn.policies.QRDQNPolicy"),
    "dqn": ("q_net_target.", f"{_SB3}.dqn.policies.DQNPolicy"),
    "td3": ("actor_target.", f"{_SB3}.td3.policies.TD3Policy"),
    "sac": ("critic_target.", f"{_SB3}.sac.policies.SACPolicy"),
    "crossq": ("critic.", f"{_CONTRIB}.crossq.policies.CrossQPolicy"),
}
_VARIANTS = {  # told by their arguments
    "ppo_mask": f"{_CONTRIB}.common.maskable.policies.MaskableActorCriticPolicy",
    "tqc": f"{_CONTRIB}.tqc.policies.TQCPolicy",
}
DUMMY_SCHEDULE = ("builtins.getattr", f"{_SB3}.common.policies.BasePolicy")  # the names that its `lr_schedule` has


def policy_contents(stored: Any, origin: object) -> Contents:
    """The policy as the checkpoint of an untrained model of the algorithm that it fits."""
    arguments, weights = _parts(stored, origin)
    algorithm = next((key for key, (clue, _) in _POLICIES.items() if any(n.startswith(clue) for n in weights)), None)
    if algorithm is None:
        raise ZooError(
            f"{origin} is a policy.save file of a single network, such as an actor, or of a policy that doesn't record "
            "all its settings. Save the whole policy, or the model with `model.save`."
        )
    policy = _POLICIES[algorithm][1]
    if algorithm == "ppo" and "use_sde" not in arguments:
        algorithm = "ppo_mask"
    elif algorithm == "sac" and "n_quantiles" in arguments:
        algorithm = "tqc"
    elif algorithm == "ppo_lstm":
        arguments["lstm_hidden_size"] = weights["lstm_actor.weight_hh_l0"].shape[1]
        arguments["n_lstm_layers"] = sum(name.startswith("lstm_actor.weight_hh_l") for name in weights)
    if any(name.startswith("vf_") and tensor != weights.get(f"pi_{name[3:]}") for name, tensor in weights.items()):
        arguments["share_features_extractor"] = False
    arguments.pop("lr_schedule", None)
    data: dict[str, Any] = {key: arguments.pop(key) for key in (*SPACES, "use_sde") if key in arguments}
    data |= {"policy_class": Name(_VARIANTS.get(algorithm, policy)), "policy_kwargs": arguments, "num_timesteps": 0}
    return Contents(data, {"policy": weights}, algorithm=algorithm)


def _parts(stored: Any, origin: object) -> tuple[dict[str, Any], dict[str, Tensor]]:
    match stored:
        case {"data": {"observation_space": _} as arguments, "state_dict": dict() as weights}:
            if not all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in weights.items()):
                raise ValueError("its weights hold something other than tensors")
            return dict(arguments), weights
        case Instance():
            raise ZooError(
                f"{origin} is a whole pickled {stored.path}, which is not run. If it is a policy that you trust, open "
                "it with `torch.load` and write it again with `policy.save`."
            )
    raise ZooError(
        f"{origin} is a lone PyTorch file, such as the policy.pth from inside a checkpoint, and is not laid out as "
        "`policy.save` does it, with spaces and settings. Give the file that `model.save` or `policy.save` wrote."
    )

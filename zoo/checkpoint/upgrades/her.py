"""The upgrade step for the `HER` class of SB3 0.10 to 1.0."""

from collections.abc import Callable

import numpy as np

from zoo.checkpoint.formats.spaces import Space
from zoo.checkpoint.formats.tensors import Tensor
from zoo.checkpoint.upgrades.attributes import Changes
from zoo.checkpoint.upgrades.contents import Contents
from zoo.checkpoint.upgrades.weights import optimizer_slots
from zoo.recipes.values import Name


def her_class(contents: Contents) -> Changes:
    """1.1: the HER class became a replay buffer, and its flat input became a Dict that has `achieved_goal` too."""
    data = contents.data
    if "model_class" not in data or "n_sampled_goal" not in data:
        return
    del data["model_class"]
    keys = ("n_sampled_goal", "goal_selection_strategy", "online_sampling", "max_episode_length")
    data["replay_buffer_kwargs"] = {key: data.pop(key) for key in keys if key in data}
    data["replay_buffer_class"] = Name("stable_baselines3.her.her_replay_buffer.HerReplayBuffer")
    if contents.stock_policy:
        data["policy_class"] = Name(f"{data['policy_class'].path.rpartition('.')[0]}.MultiInputPolicy")
    observation, goal = _split(data["observation_space"], _goal_size(contents))
    parts = {"achieved_goal": goal, "desired_goal": goal, "observation": observation}
    data["observation_space"] = Space("Dict", spaces=parts)
    if contents.weights:
        _widen_inputs(contents, observation.width, goal.width)
    yield f"the HER class became {contents.algorithm} with HerReplayBuffer; achieved_goal enters with weights of zero"


def _goal_size(contents: Contents) -> int:
    for last in (contents.data.get("_last_original_obs"), contents.data.get("_last_obs")):
        if isinstance(last, dict):
            return last["desired_goal"][0].size
    if contents.statistics and "desired_goal" in contents.statistics.by_key:
        return contents.statistics.by_key["desired_goal"].mean.size
    raise ValueError("it was saved by the HER class before any step, so nothing in it tells the goal's size")


def _split(flat: Space, goal_size: int) -> tuple[Space, Space]:
    if flat.kind == "MultiDiscrete":
        first, second = (Space("Discrete", np.asarray(flat.low[i]), np.asarray(flat.high[i])) for i in (0, 1))
    else:
        halves = (slice(-goal_size), slice(-goal_size, None))
        first, second = (Space(flat.kind, flat.low[half], flat.high[half]) for half in halves)
    return first, second


def _widen_inputs(contents: Contents, observation: int, goal: int) -> None:
    """A first layer's columns (observation, desired, action) become (achieved, desired, observation, action)."""

    def widen(tensor: Tensor, achieved: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        seen, desired, action = np.split(tensor.array(), [observation, observation + goal], axis=1)
        return Tensor.of(np.concatenate([achieved(desired), desired, seen, action], axis=1))

    weights = contents.weights
    no_hidden_layer = "actor.latent_pi.0.weight" not in weights
    heads = ("actor.mu.weight", "actor.log_std.weight") if no_hidden_layer else ()
    first = [name for name in weights if name in heads or name.endswith(".0.weight")]
    first = [name for name in first if no_hidden_layer or name != "actor.mu.0.weight"]
    for optimizer in [name for name in contents.states if name.endswith(".optimizer")]:
        owner = optimizer.removesuffix("optimizer").removeprefix("policy.")
        names = [name for name in weights if name.startswith(owner) and "_target." not in name]
        for name, slot in optimizer_slots(contents, optimizer, names).items():
            for key, moment in (slot or {}).items() if name in first else ():
                if slot and isinstance(moment, Tensor) and moment.shape:
                    # A second moment of zero would make the new weights' first steps several times too long.
                    slot[key] = widen(moment, np.copy if "sq" in key else np.zeros_like)
    weights.update({name: widen(weights[name], np.zeros_like) for name in first})

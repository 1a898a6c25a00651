"""What a checkpoint holds, while the upgrade steps bring it up to date."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from zoo.checkpoint.formats.statistics import Statistics
from zoo.checkpoint.formats.tensors import Tensor
from zoo.recipes.allow_list import is_allowed
from zoo.recipes.values import Name


class Subclass(Enum):
    """What a user's policy class may do about its layers. Only building it shows which, so each is tried in turn."""

    INHERITS = auto()  # it has SB3's layers, and passes its arguments on
    SETS_ARGUMENTS = auto()  # it has SB3's layers, and chooses `net_arch` itself
    OWN_LAYERS = auto()


@dataclass
class Contents:
    data: dict[str, Any]
    states: dict[str, dict[Any, Any]] = field(default_factory=dict)  # each `.pth` member, by its name without that
    sb3_version: str | None = None
    algorithm: str | None = None
    statistics: Statistics | None = None
    subclass: Subclass = Subclass.INHERITS

    @property
    def weights(self) -> dict[str, Tensor]:
        return self.states.get("policy", {})

    @property
    def policy_kwargs(self) -> dict[str, Any]:
        return self.data["policy_kwargs"]

    @property
    def stock_policy(self) -> str | None:
        """The name of the policy's class, unless it is a user's own, whose layers we can't know."""
        policy = self.data.get("policy_class")
        return policy.path.rpartition(".")[2] if isinstance(policy, Name) and is_allowed(policy.path) else None

    def inherits_defaults(self, *release: int) -> bool:
        """Whether its policy's arguments have SB3's meaning, and their defaults may be those before `release`."""
        return bool(self.stock_policy) or (self.subclass is Subclass.INHERITS and self.before(*release))

    def before(self, *release: int) -> bool:
        """Whether an SB3 older than `release` wrote it. Zips before 0.9 have no version."""
        numbers = re.match(r"(\d{1,4})\.(\d{1,4})", self.sb3_version or "")
        return (int(numbers[1]), int(numbers[2])) < release if numbers else "_last_episode_starts" not in self.data

    def layers(self, prefix: str) -> list[str]:
        """The names of the linear layers directly under `prefix`, in order."""
        pattern = re.compile(re.escape(prefix) + r"\.\d+(?=\.weight$)")
        found = ((pattern.match(key), tensor) for key, tensor in self.weights.items())
        return [match[0] for match, tensor in found if match and len(tensor.shape) == 2]

    def widths(self, prefix: str) -> list[int]:
        return [self.weights[f"{layer}.weight"].shape[0] for layer in self.layers(prefix)]

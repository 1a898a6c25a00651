"""The one table of algorithms. It names classes without importing them, so that every layer can read it."""

from dataclasses import dataclass, field

from zoo.errors import ZooError, did_you_mean

_ANY = ("Box", "Discrete", "MultiDiscrete", "MultiBinary")
_PPO_OPTIONS = ("adaptive_kl", "normalize_value", "reward_scale", "shared_trunk", "smooth_clamp", "variance_scaling")
_OFF_POLICY_OPTIONS = ("motion_bonus", "motion_fraction", "overlap", "random_actions", "still_episodes", "still_goals")


@dataclass(frozen=True)
class Algorithm:
    name: str
    path: str  # the class that trains it
    actions: tuple[str, ...]  # the kinds of action space that it takes
    off_policy: bool = False
    recurrent: bool = False
    masked: bool = False
    loads_as: str | None = None  # for an algorithm of our own, the stock class that opens its zips
    options: tuple[str, ...] = ()  # the constructor arguments that we add to the stock class's
    extended_path: str | None = None  # where `path` is a stock class, our subclass that takes the options
    subclass: type | None = field(default=None, compare=False)  # a user's class that trains it

    @property
    def stock_path(self) -> str:
        """The SB3 or sb3-contrib class whose `load` opens this algorithm's zips."""
        return self.loads_as or self.path

    @property
    def class_name(self) -> str:
        return self.path.rpartition(".")[2]


def _actor_critic(name: str, library: str) -> Algorithm:
    """An off-policy one, for continuous actions."""
    stock, ours = (f"{module}.{name.upper()}" for module in (library, "zoo.algorithms.off_policy"))
    return Algorithm(name, stock, ("Box",), off_policy=True, options=_OFF_POLICY_OPTIONS, extended_path=ours)


ALGORITHMS = {
    algorithm.name: algorithm
    for algorithm in (
        Algorithm("a2c", "stable_baselines3.A2C", _ANY),
        Algorithm("ars", "sb3_contrib.ARS", ("Box", "Discrete")),
        Algorithm("crossq", "sb3_contrib.CrossQ", ("Box",), off_policy=True),
        _actor_critic("ddpg", "stable_baselines3"),
        Algorithm("dqn", "stable_baselines3.DQN", ("Discrete",), off_policy=True),
        Algorithm(
            "dsac",
            "zoo.algorithms.dsac.DSAC",
            ("Box",),
            off_policy=True,
            loads_as="sb3_contrib.TQC",
            options=("max_ent_coef",),
        ),
        Algorithm("ppo", "stable_baselines3.PPO", _ANY, options=_PPO_OPTIONS, extended_path="zoo.algorithms.ppo.PPO"),
        Algorithm("ppo_lstm", "sb3_contrib.RecurrentPPO", _ANY, recurrent=True),
        Algorithm("ppo_mask", "sb3_contrib.MaskablePPO", _ANY[1:], masked=True),
        Algorithm("qrdqn", "sb3_contrib.QRDQN", ("Discrete",), off_policy=True),
        _actor_critic("sac", "stable_baselines3"),
        _actor_critic("td3", "stable_baselines3"),
        _actor_critic("tqc", "sb3_contrib"),
        Algorithm("trpo", "sb3_contrib.TRPO", _ANY),
        Algorithm(
            "vpg",
            "zoo.algorithms.vpg.VPG",
            _ANY,
            loads_as="stable_baselines3.A2C",
            options=("vf_learning_rate", "vf_steps"),
        ),
    )
}


def find_algorithm(name: str) -> Algorithm:
    """Look an algorithm up by its name or its class's name, in any letter case."""
    wanted = name.strip().lower().replace("-", "_")
    for algorithm in ALGORITHMS.values():
        if wanted == algorithm.name or wanted.replace("_", "") == algorithm.class_name.lower():
            return algorithm
    if wanted == "her":
        raise ZooError("HER is a replay buffer, not an algorithm. Use --algo sac or tqc: a goal env gets HER itself.")
    raise ZooError(f"Unknown algorithm {name!r}.{did_you_mean(name, ALGORITHMS)} Choose from {', '.join(ALGORITHMS)}.")

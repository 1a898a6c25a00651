"""The allow-list: the names that a checkpoint, a recipe or a repo may use without `--trust`.

A name is listed only if calling it, with any plain arguments, touches no file, process or network. It may be used
only in its own role, because that is where its sizes are checked.
"""

import re
import shlex
from collections.abc import Collection
from typing import Any

from zoo.recipes.values import Name, stand_in_name

_ACTIVATIONS = (
    "CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid LogSoftmax Mish PReLU RReLU ReLU "
    "ReLU6 SELU SiLU Sigmoid Softmax Softplus Softshrink Softsign Tanh Tanhshrink"
)
_OPTIMIZERS = "ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
_POLICIES = "MlpPolicy CnnPolicy MultiInputPolicy"
_SB3 = "stable_baselines3"

_MODULES = {
    "torch.nn": f"{_ACTIVATIONS} Identity",
    "torch.optim": _OPTIMIZERS,
    f"{_SB3}.common.sb2_compat.rmsprop_tf_like": "RMSpropTFLike",
    f"{_SB3}.common.policies": "ActorCriticPolicy ActorCriticCnnPolicy MultiInputActorCriticPolicy",
    f"{_SB3}.common.torch_layers": "FlattenExtractor NatureCNN CombinedExtractor",
    f"{_SB3}.common.buffers": "ReplayBuffer DictReplayBuffer NStepReplayBuffer RolloutBuffer DictRolloutBuffer",
    f"{_SB3}.her.her_replay_buffer": "HerReplayBuffer",
    f"{_SB3}.sac.policies": f"SACPolicy {_POLICIES}",
    f"{_SB3}.td3.policies": f"TD3Policy {_POLICIES}",
    f"{_SB3}.dqn.policies": f"DQNPolicy {_POLICIES}",
    "sb3_contrib.ars.policies": "ARSPolicy ARSLinearPolicy",
    "sb3_contrib.crossq.policies": "CrossQPolicy",
    "sb3_contrib.qrdqn.policies": f"QRDQNPolicy {_POLICIES}",
    "sb3_contrib.tqc.policies": f"TQCPolicy {_POLICIES}",
    "sb3_contrib.common.maskable.policies": (
        "MaskableActorCriticPolicy MaskableActorCriticCnnPolicy MaskableMultiInputActorCriticPolicy"
    ),
    "sb3_contrib.common.maskable.buffers": "MaskableRolloutBuffer MaskableDictRolloutBuffer",
    "sb3_contrib.common.recurrent.policies": (
        "RecurrentActorCriticPolicy RecurrentActorCriticCnnPolicy RecurrentMultiInputActorCriticPolicy"
    ),
    "sb3_contrib.common.wrappers": "TimeFeatureWrapper",
    f"{_SB3}.common.atari_wrappers": (
        "AtariWrapper ClipRewardEnv EpisodicLifeEnv FireResetEnv MaxAndSkipEnv NoopResetEnv StickyActionEnv WarpFrame"
    ),
    f"{_SB3}.common.vec_env": "VecCheckNan VecExtractDictObs VecFrameStack VecTransposeImage",
    f"{_SB3}.common.callbacks": "LogEveryNTimesteps StopTrainingOnMaxEpisodes",
    "gymnasium.wrappers": (
        "AtariPreprocessing ClipAction ClipReward DelayObservation DtypeObservation FilterObservation "
        "FlattenObservation FrameStackObservation GrayscaleObservation MaxAndSkipObservation NormalizeObservation "
        "NormalizeReward RecordEpisodeStatistics RescaleAction RescaleObservation ReshapeObservation "
        "ResizeObservation StickyAction TimeAwareObservation TimeLimit"
    ),
    "zoo.envs.wrappers": "FlattenNested StartAtZero",
    "minigrid.wrappers": (
        "FlatObsWrapper FullyObsWrapper ImgObsWrapper OneHotPartialObsWrapper RGBImgObsWrapper RGBImgPartialObsWrapper"
    ),
    "rl_zoo3.wrappers": (
        "ActionNoiseWrapper ActionSmoothingWrapper DelayedRewardWrapper FrameSkip HistoryWrapper "
        "HistoryWrapperObsDict MaskVelocityWrapper TruncatedOnSuccessWrapper"
    ),
}
_ALLOWED = frozenset(f"{module}.{name}" for module, names in _MODULES.items() for name in names.split())

_ALIASES = (  # other ways to name the same class
    (r"torch\.nn\.modules\.\w+\.", "torch.nn."),
    (r"torch\.optim\.[a-z_]+\.", "torch.optim."),
    (rf"{_SB3}(\.her)?\.(?=HerReplayBuffer$)", f"{_SB3}.her.her_replay_buffer."),
    (rf"{_SB3}\.common\.vec_env\.\w+\.", f"{_SB3}.common.vec_env."),
    (r"sb3_contrib\.common\.wrappers\.\w+\.", "sb3_contrib.common.wrappers."),
    (r"gymnasium\.wrappers\.\w+\.", "gymnasium.wrappers."),
)
_RENAMES = (  # classes that have moved
    (r"gym\.wrappers(\.\w+)?\.", "gymnasium.wrappers."),
    (r"gymnasium\.wrappers\.FrameStack$", "gymnasium.wrappers.FrameStackObservation"),
    (r"gymnasium\.wrappers\.GrayScaleObservation$", "gymnasium.wrappers.GrayscaleObservation"),
    (r"gym_minigrid\.", "minigrid."),
    (r"(utils|rl_zoo)\.wrappers\.", "rl_zoo3.wrappers."),
    (r"rl_zoo3\.wrappers\.(?=TimeFeatureWrapper$)", "sb3_contrib.common.wrappers."),
    (r"rl_zoo3\.wrappers\.YAMLCompat(?=ResizeObservation$)", "gymnasium.wrappers."),
    (r"rl_zoo3\.wrappers\.DoneOnSuccessWrapper$", "rl_zoo3.wrappers.TruncatedOnSuccessWrapper"),
    (rf"{_SB3}\.common\.policies\.(?=FlattenExtractor$|NatureCNN$)", f"{_SB3}.common.torch_layers."),
    (rf"{_SB3}\.(ppo|a2c)\.policies\.(PPO|Mlp)Policy$", f"{_SB3}.common.policies.ActorCriticPolicy"),
    (rf"{_SB3}\.(ppo|a2c)\.policies\.CnnPolicy$", f"{_SB3}.common.policies.ActorCriticCnnPolicy"),
)


def _rewrite(path: str, rules: tuple[tuple[str, str], ...]) -> str:
    for pattern, replacement in rules:
        path = re.sub(f"^{pattern}", replacement, path)
    return path


def current_name(path: str) -> str:
    """Today's name for an allowed class. Any other name comes back as it is."""
    renamed = _rewrite(_rewrite(path, _ALIASES), _RENAMES)
    return renamed if renamed in _ALLOWED else path


def is_allowed(path: str) -> bool:
    return current_name(path) in _ALLOWED


def role_of(path: str) -> str:
    """The recipe key that an allowed class is for, or "model" for a part of the model."""
    module = current_name(path).rpartition(".")[0]
    roles = {"wrappers": "env_wrapper", "vec_env": "vec_env_wrapper", "callbacks": "callback"}
    return next((role for ending, role in roles.items() if module.endswith(ending)), "model")


def is_renamed(path: str, target: str) -> bool:
    """Whether `target` is another name than `path`, and not just another spelling of it."""
    return target not in (path, _rewrite(path, _ALIASES))


def current_arguments(name: Name, arguments: dict[str, Any]) -> dict[str, Any]:
    """A Gymnasium wrapper's arguments, where gym took others or YAML has no tuple."""
    arguments = dict(arguments)
    match current_name(name.path).removeprefix("gymnasium.wrappers."), arguments:
        case "ResizeObservation", {"shape": int(side)}:
            arguments["shape"] = (side, side)
        case "ResizeObservation" | "ReshapeObservation", {"shape": list(shape)}:
            arguments["shape"] = tuple(shape)
        case "FrameStackObservation", {"num_stack": _}:
            arguments["stack_size"] = arguments.pop("num_stack")
    return arguments


def trust_flags(paths: Collection[str]) -> str:
    """The flags that would let `paths` through."""
    names = (f"your_module.{stand_in_name(path)}" if path.startswith("__main__.") else path for path in paths)
    return " ".join(f"--trust {shlex.quote(name)}" for name in names)

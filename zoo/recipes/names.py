"""The allow-list: the names that a checkpoint, a recipe or a repo may use without `--trust`.

A name is listed only if calling it, with any plain arguments, touches no file, process or network.
"""

import re
import shlex
import sys
from collections.abc import Collection
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from zoo.errors import ZooError
from zoo.notes import note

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


def trusted_as(path: str, trust: Collection[str]) -> str | None:
    """The name to import for `path`: itself, or the user's stand-in for a class from a script's `__main__`."""
    if is_allowed(path):
        return current_name(path)
    if path in trust:
        return path
    if path.startswith("__main__."):
        return next((name for name in trust if name.rpartition(".")[2] == path.rpartition(".")[2]), None)
    return None


def trust_flags(paths: Collection[str]) -> str:
    """The flags that would let `paths` through."""
    return " ".join(f"--trust {shlex.quote(path.replace('__main__.', 'your_module.', 1))}" for path in paths)


def require_trust(paths: Collection[str], trust: Collection[str]) -> None:
    """Stop, naming them all at once, unless every path is allowed or trusted."""
    if refused := [path for path in paths if trusted_as(path, trust) is None]:
        it = "it" if len(refused) == 1 else "them"
        raise ZooError(
            f"The source names {', '.join(refused)}, outside the allow-list, and nothing stored in it is run. "
            f"If you have and trust that code, pass {trust_flags(refused)} to import {it} from your own machine."
        )


def import_name(path: str, trust: Collection[str]) -> Any:
    """Import an allowed or trusted class or function."""
    require_trust([path], trust)
    target = trusted_as(path, trust) or path
    if target not in (path, _rewrite(path, _ALIASES)):
        note(f"using {target} for {path}")
    if target not in _ALLOWED and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # last, so that a file there never hides an installed package
    try:
        return resolve_name(target)
    except Exception as error:  # a user's module can raise anything
        remedy = "Install its package, or run zoo in the folder that holds it."
        if target.startswith("__main__."):
            remedy = f"Put it in a module and pass {trust_flags([target])}."
        raise ZooError(f"Can't import {target}: {error}. {remedy}") from None

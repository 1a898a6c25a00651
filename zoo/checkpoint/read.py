"""The one reader: any SB3 checkpoint as inert values in today's form."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from zoo.checkpoint import manifest as manifests
from zoo.checkpoint.companions import Companions, assemble_manifest, read_settings, restore_from_config
from zoo.checkpoint.formats import statistics as stored_statistics
from zoo.checkpoint.formats.archive import Archive
from zoo.checkpoint.formats.damage import (
    MAX_DATA_BYTES,
    MAX_ELEMENTS,
    MAX_ENVS,
    LimitError,
    reading,
    refuse_placeholder,
)
from zoo.checkpoint.formats.data import read_data
from zoo.checkpoint.formats.inert import Instance, Unknown
from zoo.checkpoint.formats.spaces import Space
from zoo.checkpoint.formats.tensors import Tensor, read_pth
from zoo.checkpoint.formats.wrapper_statistics import MEMBER as WRAPPER_MEMBER
from zoo.checkpoint.formats.wrapper_statistics import WrapperStatistics, parse_wrapper_statistics
from zoo.checkpoint.hyperparameters import foreign_library, hyperparameters, identify
from zoo.checkpoint.manifest import Manifest
from zoo.checkpoint.normalization import frames_per_observation, was_normalized
from zoo.checkpoint.policy_file import DUMMY_SCHEDULE, policy_contents
from zoo.checkpoint.upgrades import attributes, weights
from zoo.checkpoint.upgrades.contents import Contents, Subclass
from zoo.checkpoint.upgrades.her import her_class
from zoo.errors import ZooError
from zoo.files import decode_text
from zoo.recipes.env_settings import class_name, env_import
from zoo.recipes.parse import RUN_KEYS, names_in
from zoo.recipes.trust import NO_TRUST, Trust
from zoo.recipes.values import SCHEDULE_KEYS, Name, Recipe, is_number, leaves

STEPS = (
    attributes.gymnasium_spaces,
    attributes.schedules_as_data,
    attributes.train_freq_pair,
    attributes.memory_optimized_buffer,
    attributes.target_update_interval,
    attributes.policy_arguments,
    attributes.moved_classes,
    weights.variables_member,
    weights.compiled_prefixes,
    weights.ars_layer_names,
    weights.sde_network,
    weights.shared_layers,
    weights.extractor_aliases,
    weights.policy_extractor,
    weights.critic_lstm,
    weights.extractor_sharing,
    weights.default_layers,
    weights.target_in_optimizer,
    her_class,
    attributes.her_settings,
    attributes.episode_buffers,
)
_MAX_STATES = 32
_SB3_MEMBERS = (
    *("policy.pth", "pytorch_variables.pth", "tensors.pth", "ent_coef_optimizer.pth"),
    *(f"{network}.optimizer.pth" for network in ("policy", "actor", "critic")),
)
_SB3_VARIABLES = ("log_ent_coef", "ent_coef_tensor")
_NO_COMPANIONS = Companions()


@dataclass
class Checkpoint(Contents):
    path: Path = Path()
    companions: Companions = field(default_factory=Companions)
    trust: Trust = NO_TRUST  # what the user lets it import
    manifest: Manifest | None = None
    hyperparameters: Recipe = field(default_factory=dict)
    changes: list[str] = field(default_factory=list)
    system: dict[str, str] = field(default_factory=dict)  # the versions that wrote it
    library: str | None = None  # set when another library than SB3 wrote it
    is_data_only: bool = False  # a `data` file alone
    is_policy: bool = False  # from `policy.save`, so without hyperparameters or optimizers
    has_own_manifest: bool = False  # it holds its own manifest
    statistics_file: Path | None = None  # the checkpoint itself, if they are inside
    names: dict[str, list[str]] = field(default_factory=dict)  # what each field's or member's pickle refers to
    sizes: dict[str, int] = field(default_factory=dict)  # of each field, as stored
    bytecode: tuple[str, ...] = ()  # the schedules that were stored as bytecode

    def number(self, key: str) -> float:
        """A stored attribute of the model, or 0 if it is absent or no number."""
        return value if is_number(value := self.data.get(key)) else 0

    @property
    def num_timesteps(self) -> int | None:
        return _count(self.data.get("num_timesteps"))

    @property
    def total_timesteps(self) -> int | None:
        return _count(self.data.get("_total_timesteps"))

    @property
    def observation_space(self) -> Space | None:
        return space if isinstance(space := self.data.get("observation_space"), Space) else None

    @property
    def action_space(self) -> Space | None:
        return space if isinstance(space := self.data.get("action_space"), Space) else None

    @property
    def lacks_statistics(self) -> bool:
        """Whether it was trained with VecNormalize, not for rewards alone as far as is known, and has no statistics."""
        normalize = self.manifest and self.manifest.recipe.get("normalize")
        used = normalize.get("norm_obs", True) if isinstance(normalize, dict) else normalize
        return bool(used) and self.statistics is None

    @property
    def wrapper_statistics(self) -> tuple[WrapperStatistics, ...]:
        return self.manifest.wrapper_statistics if self.manifest else ()

    @property
    def lacks_wrapper_statistics(self) -> bool:
        wrappers = self.manifest.recipe.get("env_wrapper") if self.manifest else None
        names = [class_name(name) for name, _ in wrappers or ()]
        return "NormalizeObservation" in names and not self.wrapper_statistics

    @property
    def input_statistics(self) -> stored_statistics.Statistics | None:
        """What `predict` and an export apply: VecNormalize's, or those of a NormalizeObservation in its place."""
        last = next((each for each in self.wrapper_statistics if each.is_last), None)
        return last.as_vecnormalize() if last else self.statistics

    def sha256(self) -> str:
        """Of the file, or of an unzipped checkpoint's members in the order of their names."""
        digest = hashlib.sha256()
        with reading(self.path):
            for file in sorted(self.path.iterdir()) if self.path.is_dir() else [self.path]:
                if file == self.path or file.name == "data" or file.suffix == ".pth":
                    with file.open("rb") as stream:
                        hashlib.file_digest(stream, lambda: digest)
        return digest.hexdigest()

    def weights_sha256(self) -> str | None:
        """Of the policy's weights as today's SB3 holds them, so a renamed, migrated or slim copy has the same one."""
        digest = hashlib.sha256()
        with reading(self.path), np.errstate(all="ignore"):
            for name, tensor in sorted(self.weights.items()):
                digest.update(f"{name}{tensor.shape}".encode(errors="replace"))
                for piece in tensor.pieces():
                    digest.update(np.ascontiguousarray(piece, "<f4").data)
        return digest.hexdigest() if self.weights else None


def read_checkpoint(
    path: Path, companions: Companions = _NO_COMPANIONS, trust: Trust = NO_TRUST, subclass: Subclass = Subclass.INHERITS
) -> Checkpoint:
    """Read a zip, an unzipped folder, a bare `data` or a `policy.save` file. Nothing in it is imported or run."""
    with reading(path), np.errstate(all="ignore"):
        archive = Archive(Path(path))
        checkpoint = _read_policy(archive) if archive.is_torch else _read_members(archive)
        checkpoint.companions, checkpoint.trust, checkpoint.subclass = companions, trust, subclass
        if checkpoint.library:
            checkpoint.hyperparameters = hyperparameters(None, checkpoint.data)
            list(attributes.gymnasium_spaces(checkpoint))
            return checkpoint
        if companions.statistics and not checkpoint.statistics:
            checkpoint.statistics = stored_statistics.read_statistics(companions.statistics)
            checkpoint.statistics_file = companions.statistics
        _check_declared(checkpoint)
        for step in STEPS:
            checkpoint.changes += step(checkpoint)
        if checkpoint.is_policy:
            del checkpoint.data["learning_rate"]
        _add_from_companions(checkpoint)
        checkpoint.trust = replace(trust, stored=_stored_names(checkpoint))
        _follow_moved_modules(checkpoint)
    return checkpoint


def _follow_moved_modules(checkpoint: Checkpoint) -> None:
    if not (manifest := checkpoint.manifest):
        return
    now = {old: checkpoint.trust.moved_module(old, manifest.gym_packages) for old in manifest.gym_packages[:100]}
    if moved := {old: new for old, new in now.items() if new != old}:
        checkpoint.changes += [f"using {new} for {old}" for old, new in moved.items()]
        packages = tuple(moved.get(old, old) for old in manifest.gym_packages)
        checkpoint.manifest = replace(manifest, gym_packages=packages)


def _stored_names(checkpoint: Checkpoint) -> frozenset[str]:
    names = [name for names in checkpoint.names.values() for name in names]
    if manifest := checkpoint.manifest:
        around = {key: value for key, value in manifest.recipe.items() if key in RUN_KEYS}
        names += [*names_in(around), *names_in(manifest.env_kwargs), env_import(manifest.env_id) or ""]
    return frozenset(names)


def manifest_of(checkpoint: Checkpoint) -> Manifest:
    if checkpoint.manifest is None:
        raise ZooError(f"Can't tell which algorithm wrote {checkpoint.path}. `zoo inspect` shows what it holds.")
    return checkpoint.manifest


def alternative_upgrades(checkpoint: Checkpoint) -> Iterator[Checkpoint]:
    """The checkpoint as upgraded for the other things that an old release's policy subclass may do."""
    if checkpoint.before(1, 8) and not checkpoint.stock_policy:
        for subclass in Subclass:
            if subclass is not checkpoint.subclass:
                yield read_checkpoint(checkpoint.path, checkpoint.companions, checkpoint.trust, subclass)


def _read_policy(archive: Archive) -> Checkpoint:
    stored, names = read_pth(archive.seekable("policy.pth"))
    found = Checkpoint(**vars(policy_contents(stored, archive.path)), path=archive.path, is_policy=True)
    found.names["policy_kwargs"] = [name for name in names if not name.startswith(DUMMY_SCHEDULE)]
    found.changes.append(
        f"a policy.save file names no class or algorithm, so it is taken as the stock policy of {found.algorithm}, "
        "whose default hyperparameters any training starts from"
    )
    return found


def _read_members(archive: Archive) -> Checkpoint:
    path = archive.path
    with archive.stream("data") as stream:
        data = read_data(stream, path)
    found = Checkpoint(data.values, path=path, names=data.names, sizes=data.sizes)
    found.is_data_only = archive.is_data_only
    found.bytecode = tuple(key for key in SCHEDULE_KEYS if attributes.holds_bytecode(found.data.get(key)))
    found.system = _system(archive, found.data.pop("system_info", None))
    found.sb3_version = found.system.get("Stable-Baselines3")
    classes = [name for key in ("policy", "policy_class", "rollout_buffer_class") for name in data.names.get(key, ())]
    found.library = foreign_library(found.data, classes, archive.sizes)
    if found.library:
        return found
    members = [name for name in archive.sizes if name.endswith(".pth")]
    if len(members) > _MAX_STATES:
        raise LimitError(f"it has more than {_MAX_STATES} .pth members")
    for member in members:
        with reading(f"{member} in {path}"):
            found.states[member.removesuffix(".pth")], found.names[member] = _read_state(archive, member)
    if manifests.MEMBER in archive:
        found.manifest = manifests.parse_manifest(archive.read(manifests.MEMBER), str(path))
        found.has_own_manifest = True
        if WRAPPER_MEMBER in archive:
            raw = archive.read(WRAPPER_MEMBER, MAX_DATA_BYTES)
            stored = parse_wrapper_statistics(raw, f"{WRAPPER_MEMBER} in {path}")
            found.manifest = replace(found.manifest, wrapper_statistics=stored)
    found.algorithm = found.manifest.algorithm if found.manifest else identify(found.data, classes, found.weights)
    if stored_statistics.MEMBER in archive:
        raw = archive.read(stored_statistics.MEMBER, MAX_DATA_BYTES)
        found.statistics = stored_statistics.parse_statistics(raw, f"{stored_statistics.MEMBER} in {path}")
        found.statistics_file = path
    return found


def _read_state(archive: Archive, member: str) -> tuple[dict[Any, Any], list[str]]:
    file = archive.seekable(member)
    refuse_placeholder(file.read(4096), f"{member} in {archive.path}")
    state, names = read_pth(file)
    if member not in _SB3_MEMBERS and not _is_tensors(state):  # a subclass's scheduler, say, which is left out
        return {}, names
    if member == "pytorch_variables.pth" and isinstance(state, dict):
        state = {key: value if key in _SB3_VARIABLES or _is_tensors(value) else None for key, value in state.items()}
    if foreign := next((leaf.path for leaf in leaves(state) if isinstance(leaf, Instance | Name)), None):
        raise ZooError(
            f"{member} in {archive.path} asks for {foreign}, which is not run. SB3 stores only tensors and numbers "
            "there, so don't open this file with other tools unless you trust its source."
        )
    state = {} if state is None else state
    if not isinstance(state, dict):
        raise ValueError("it is not a state dict")
    if member == "policy.pth" and not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise ValueError("it holds something other than tensors")
    return state, names


def _is_tensors(state: object) -> bool:
    return not any(isinstance(leaf, Instance | Name) for leaf in leaves(state))


def _system(archive: Archive, in_config: Any) -> dict[str, str]:
    """The lines of `system_info.txt`, which huggingface_sb3 copies into its config.json."""
    system = {str(key): str(value) for key, value in in_config.items()} if isinstance(in_config, dict) else {}
    if "system_info.txt" in archive:
        lines = decode_text(archive.read("system_info.txt")).splitlines()[:30]
        pairs = (line.removeprefix("- ").partition(":") for line in lines)
        system |= {key.strip(): value.strip() for key, colon, value in pairs if colon}
    if "_stable_baselines3_version" in archive:
        system["Stable-Baselines3"] = decode_text(archive.read("_stable_baselines3_version")).strip()
    return {key[:40]: value[:200] for key, value in system.items() if value}


def _check_declared(checkpoint: Checkpoint) -> None:
    data = checkpoint.data
    arguments = data["policy_kwargs"] = data.get("policy_kwargs") or {}
    if isinstance(arguments, Unknown):
        raise ZooError(f"Can't read policy_kwargs in {checkpoint.path}: {arguments.reason}. Check its source.")
    if not isinstance(arguments, dict):
        raise ValueError(f"its policy_kwargs is {str(arguments)[:80]}, not a dict")
    if any(is_number(width) and width > MAX_ELEMENTS for width in leaves(arguments.get("net_arch"))):
        raise LimitError(f"its net_arch declares a layer wider than the limit of {MAX_ELEMENTS:,}")
    for key in ("n_envs", "n_steps", "n_epochs", "batch_size", "buffer_size", "gradient_steps"):
        if isinstance(data.get(key), float) and data[key].is_integer():
            data[key] = int(data[key])
    if "n_envs" in data and (type(data["n_envs"]) is not int or data["n_envs"] < 1):
        raise ValueError(f"its n_envs is {data['n_envs']!r:.40}, not a number of envs")
    if data.get("n_envs", 1) > MAX_ENVS:
        raise LimitError(f"it declares {data['n_envs']:,} envs, over the limit of {MAX_ENVS:,}")


def _add_from_companions(checkpoint: Checkpoint) -> None:
    """Add what the companions know."""
    data, manifest = checkpoint.data, checkpoint.manifest
    config = {} if manifest else read_settings(checkpoint.companions.config)
    checkpoint.changes += restore_from_config(data, config)
    checkpoint.hyperparameters = hyperparameters(checkpoint.algorithm, data)
    if checkpoint.algorithm is None:
        return
    stored = checkpoint.hyperparameters
    manifest = manifest or assemble_manifest(
        checkpoint.algorithm, checkpoint.companions, config, stored, data.get("seed")
    )
    recipe = dict(manifest.recipe)
    if not checkpoint.has_own_manifest or checkpoint.statistics_file not in (None, checkpoint.path):
        if not recipe.get("normalize") and (normalize := _normalization(checkpoint)):
            recipe["normalize"] = normalize
        _restore_reward_normalization(checkpoint, recipe.get("normalize"))
    recipe |= _stacking(checkpoint, recipe)
    _check_recorded(checkpoint, recipe)
    checkpoint.manifest = replace(manifest, recipe=recipe)


def _stacking(checkpoint: Checkpoint, recipe: Recipe) -> Recipe:
    """The statistics are one frame wide if frames were stacked after normalising, and the whole stack if before."""
    frames = frames_per_observation(checkpoint, checkpoint.statistics) if checkpoint.statistics else None
    if frames == 1 and (recipe.get("frame_stack") or 1) > 1 and not recipe.get("stack_before_normalize"):
        checkpoint.changes.append("the statistics span all stacked frames, so frames are stacked before normalising")
        return {"stack_before_normalize": True}
    if frames and frames > 1 and recipe.get("stack_before_normalize"):
        checkpoint.changes.append("the statistics span one frame, so frames are stacked after normalising")
        return {"frame_stack": frames, "stack_before_normalize": False}
    if frames and frames > 1 and not recipe.get("frame_stack") and not recipe.get("vec_env_wrapper"):
        checkpoint.changes.append(
            f"the observation is {frames} times as wide as its statistics: frame_stack is {frames}"
        )
        return {"frame_stack": frames}
    return {}


def _check_recorded(checkpoint: Checkpoint, recipe: Recipe) -> None:
    """Refuse a recipe that would fill the memory before any env could be compared with the agent."""
    space = checkpoint.observation_space
    for key, limit in (("n_envs", MAX_ENVS), ("frame_stack", space.width if space else MAX_ELEMENTS)):
        if is_number(recipe.get(key)) and recipe[key] > limit:
            raise LimitError(f"it records {key}: {recipe[key]:,}, and this agent can have at most {limit:,}")


def _restore_reward_normalization(checkpoint: Checkpoint, normalize: Any) -> None:
    """People upload the statistics of their evaluation env, on which they have turned `norm_reward` off."""
    trained_with = normalize.get("norm_reward", True) if isinstance(normalize, dict) else normalize
    if trained_with and checkpoint.statistics and not checkpoint.statistics.norm_reward:
        checkpoint.statistics = replace(checkpoint.statistics, norm_reward=True)
        checkpoint.changes.append("the statistics have norm_reward off, but config.yml says that training had it on")


def _normalization(checkpoint: Checkpoint) -> bool | dict[str, bool]:
    """What the statistics say of normalisation, or else the last observation."""
    if statistics := checkpoint.statistics:
        switches = {"norm_obs": statistics.norm_obs, "norm_reward": statistics.norm_reward}
        return all(switches.values()) or switches
    seen = [leaf for leaf in leaves(checkpoint.data.get("_last_obs")) if isinstance(leaf, np.ndarray)]
    return bool(was_normalized(checkpoint)) and any(array.dtype.kind == "f" for array in seen)


def _count(value: object) -> int | None:
    return int(value) if is_number(value) and abs(value) < 2**63 else None

"""Rewrites a checkpoint of RLlib's. It builds the saved modules and learner, which needs no Ray cluster."""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from rl_bridges.bridge.notes import note_on
from rl_bridges.bridge.observing.layouts import ignores_much
from rl_bridges.bridge.spec import Spec, spec_of
from rl_bridges.roles import Ignore
from rl_bridges.spaces.codec import plan_of
from rl_bridges.spaces.plan import Network
from rl_bridges.upgrade.missing import Missing
from rl_bridges.upgrade.objects import Choices
from rl_bridges.upgrade.pickles import Upgrade, is_old
from rl_bridges.upgrade.states import ModuleState

ARGUMENTS = "class_and_ctor_args.pkl"
_MOST_DIRECT_LISTS = 8


@contextmanager
def in_current_format(folder: Path, only_for_serving: bool = False) -> Iterator[Path]:
    """Gives the checkpoint itself, or an upgraded copy that lasts until the block ends."""
    candidates = folder / ARGUMENTS, *(one / ARGUMENTS for one in _module_folders(folder))
    names_old_modules = any(path.is_file() and is_old(path.read_bytes()) for path in candidates)
    if not (names_old_modules or _is_unnoted_pool(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        upgrade_checkpoint(folder, new := Path(scratch) / folder.name, only_for_serving)
        yield new


def upgrade_checkpoint(old: Path, new: Path, only_for_serving: bool = False) -> list[str]:
    """Returns advice on the keywords that a script now needs. For serving, it leaves the optimisers out."""
    choices, specs = _choices_in(old)
    upgrade = Upgrade(choices, keeps_missing=True)
    shutil.copytree(old, new, copy_function=shutil.copyfile)
    for folder in (new, *(path for path in new.rglob("*") if path.is_dir())):
        folder.chmod(0o700 | folder.stat().st_mode)
    for path in (*new.rglob(ARGUMENTS), *new.glob("algorithm_state.pkl")):
        path.write_bytes(upgrade.dumps(upgrade.loads(path.read_bytes())))
    modules = {folder: _upgrade_module(folder, new, upgrade) for folder in _module_folders(new)}
    for learner in dict.fromkeys(
        folder.parents[1] for folder in modules if folder.parent.name == "rl_module"
    ):
        if not only_for_serving and learner.is_relative_to(new):
            _upgrade_optimisers(learner, {folder.name: one for folder, one in modules.items()}, upgrade)
    if not specs:
        return []
    keywords = (
        {"encoder": specs[0].encoder}
        | choices.keywords()
        | ({} if choices.has_masks else {"action_mask": False})
    )
    named = ", ".join(f"{name}={value!r}" for name, value in keywords.items())
    return [f"To restore it into an algorithm from your own script, add to use_spaces: {named}"]


def _module_folders(checkpoint: Path) -> list[Path]:
    """Gives those of single modules. One that holds several has a folder for each."""
    places = "", "*/", "rl_module/*/", "learner/rl_module/*/", "learner_group/learner/rl_module/*/"
    found = {path.parent for place in places for path in checkpoint.glob(f"{place}module_state.*")}
    return sorted(folder for folder in found if not any(folder.glob("*/module_state.*")))


def _is_unnoted_pool(folder: Path) -> bool:
    """A run of `use_envpool` alone in format 1 may name no module that has moved."""
    data = (folder / ARGUMENTS).read_bytes() if (folder / ARGUMENTS).is_file() else b""
    return b"rllib_ext.pool.env" in data


def _choices_in(checkpoint: Path) -> tuple[Choices, list[Spec]]:
    choices, specs = Choices(normalize=any(checkpoint.glob("env_runner/*/NormalizeObservations"))), []
    for folder in _module_folders(checkpoint):
        data = (folder / ARGUMENTS).read_bytes()
        stored = Upgrade(keeps_missing=True).loads(data)
        arguments = stored["ctor_args_and_kwargs"][1]
        if not (is_old(data) and (spec := spec_of(arguments["observation_space"]))):
            continue
        specs.append(spec)
        is_ours = getattr(arguments["catalog_class"], "__module__", "").startswith("rllib_ext.")
        if (
            is_ours
            and spec.encoder
            and (keywords := _encoder_keywords(spec, arguments["model_config"], folder))
        ):
            choices.by_codec[repr(spec.codec)] = {"encoder_kwargs": keywords}
        elif not is_ours and stored["class"].__name__ in (
            "DefaultTQCTorchRLModule",
            "DefaultIQLTorchRLModule",
        ):
            choices.by_codec[repr(spec.codec)] = {"encoder": None}  # format 1 left them on RLlib's MLP
    choices.has_masks = any(spec.masks for spec in specs)
    choices.roles = {
        path: role
        for spec in specs
        for path, role in (spec.raw_codec.roles.items() if spec.masks else ())
        if isinstance(role, Ignore) and any(f"{path}.*." in place for place in spec.masks.values())
    }
    has_huge_parts = any(Network.EMBEDDING in plan_of(spec.codec).networks() for spec in specs)
    choices.layout = "flat" if has_huge_parts and all(spec.flat for spec in specs) else None
    if any(ignores_much(spec.codec) for spec in specs):  # "auto" would now pack these
        choices.layout = "flat" if all(spec.flat for spec in specs) else "padded"
    return choices, specs


def _encoder_keywords(spec: Spec, model: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Gives those that keep the network as it was. Earlier releases ignored parts of the model config."""
    plan, weights = plan_of(spec.codec), _read_state(folder / "module_state")
    keywords: dict[str, Any] = {}
    large = [part.node.size for part in plan.descendants() if part.network is Network.EMBEDDING]
    if large and any(np.ndim(weight) == 2 and weight.shape[1] >= max(large) for weight in weights.values()):
        keywords["embeddings"] = False
    if (
        lists := sum(part.network in (Network.LIST, Network.GRAPH) for part in plan.descendants())
    ) > _MOST_DIRECT_LISTS:
        keywords["direct_lists"] = lists
    if spec.plan and spec.plan.items:
        keywords["width"] = 64
    if spec.plan and model.get("head_fcnet_use_layernorm"):
        keywords["head_layer_norm"] = False
    has_norm = any(
        name.endswith(".mlp.1.weight") and np.ndim(weight) == 1
        for name, weight in weights.items()
        if "encoder" in name
    )
    if model.get("fcnet_use_layernorm") and not has_norm:
        keywords["layer_norm"] = False
    is_lone_image = plan.network is Network.IMAGE and not spec.flat and model.get("conv_filters")
    if Network.IMAGE in plan.networks() and not (spec.plan or spec.codec.roles or is_lone_image):
        keywords |= {"conv_filters": None} if model.get("conv_filters") else {}
        if model.get("conv_activation", "relu") != "relu":
            keywords["conv_activation"] = nn.ReLU
    return {name: value for name, value in keywords.items() if name not in spec.encoder_kwargs}


def _upgrade_module(folder: Path, checkpoint: Path, upgrade: Upgrade) -> Any:
    """Returns the module and its converted state."""
    stored = upgrade.loads((folder / ARGUMENTS).read_bytes())
    arguments, old = stored["ctor_args_and_kwargs"][1], _read_state(folder / "module_state")
    _note_pool(arguments, checkpoint, upgrade)
    (folder / ARGUMENTS).write_bytes(upgrade.dumps(stored))
    for cls in (stored["class"], arguments.get("catalog_class")):
        if isinstance(cls, type) and issubclass(cls, Missing):
            raise ImportError(
                f"The saved RLModule needs {cls.__module__}.{cls.__name__}, which cannot be imported here."
            )
    with torch.random.fork_rng(devices=[]):
        module = stored["class"](*stored["ctor_args_and_kwargs"][0], **arguments)
        trained = set(dict(module.named_children()))
        if hasattr(module, "make_target_networks") and any(
            "target" in name or "_old_" in name for name in old
        ):
            module.make_target_networks()
    converted = ModuleState(module, old)
    _write_state(folder / "module_state", converted.state)
    for name in dict(module.named_children()).keys() - trained:
        delattr(module, name)  # a learner makes its optimisers before the target networks
    return module, converted


def _note_pool(arguments: dict[str, Any], checkpoint: Path, upgrade: Upgrade) -> None:
    """Format 1 did not note on the spaces what a pool converts."""
    space, actions = arguments["observation_space"], arguments["action_space"]
    spec = note_on(space)
    may_be_frames = len((spec.codec.space if spec else space).shape or ()) == 3 and not (spec and spec.frames)
    may_be_integers = isinstance(actions, spaces.MultiDiscrete) and not note_on(actions)
    if not ((may_be_frames or may_be_integers) and (checkpoint / "learner_group").is_dir()):
        return
    config = upgrade.loads((checkpoint / ARGUMENTS).read_bytes())["ctor_args_and_kwargs"][0][0]
    if getattr(cls := getattr(config["env"], "source", config["env"]), "__name__", "") != "RunnerPool":
        return
    pool = cls(
        {key: value for key, value in config["env_config"].items() if key != "use_spaces"} | {"num_envs": 1}
    )
    arguments["action_space"] = pool.single_action_space
    if may_be_frames and (converted := note_on(pool.single_observation_space)):
        own = dataclasses.replace(spec, raw_frames=converted.raw_frames) if spec else converted
        arguments["observation_space"] = own.noting(space)


def _upgrade_optimisers(folder: Path, modules: dict[str, Any], upgrade: Upgrade) -> None:
    stored, state = (upgrade.loads((folder / ARGUMENTS).read_bytes()), _read_state(folder / "state"))
    if not any(converted.has_changed for _, converted in modules.values()):
        return
    config = stored["ctor_args_and_kwargs"][1]["config"].copy(copy_frozen=False)
    vars(config).update(num_learners=0, num_gpus_per_learner=0, torch_compile_learner=False)
    holder = upgrade.loads((folder / "rl_module" / ARGUMENTS).read_bytes())["class"](rl_module_specs={})
    for module_id, (module, _) in modules.items():
        holder.add_module(module_id, module)
    # Only the learner knows which weights each optimiser has.
    learner = stored["class"](config=config, module=holder)
    with torch.random.fork_rng(devices=[]):
        learner.build()
    for module_id, (_, converted) in modules.items():
        for name, optimiser in learner.get_optimizers_for_module(module_id):
            if own := state["optimizer"].get(f"{module_id}_{name}"):
                own["state"] = converted.optimiser_state(optimiser, own["state"])
    _write_state(folder / "state", state)


def _read_state(stem: Path) -> Any:
    if (packed := stem.with_suffix(".msgpack")).is_file():
        return import_module("msgpack_numpy").unpackb(packed.read_bytes(), strict_map_key=False)
    return Upgrade().loads(stem.with_suffix(".pkl").read_bytes())


def _write_state(stem: Path, state: Any) -> None:
    if (packed := stem.with_suffix(".msgpack")).is_file():
        packed.write_bytes(import_module("msgpack_numpy").packb(_with_arrays(state)))
    else:
        stem.with_suffix(".pkl").write_bytes(Upgrade().dumps(_with_arrays(state)))


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    return state.numpy(force=True) if isinstance(state, torch.Tensor) else state

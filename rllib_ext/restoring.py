"""Lets an algorithm restore a checkpoint of any release, and refuses one that would load only in part."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rl_bridges import SpaceError
from rl_bridges.bridge.spec import Spec, spec_of
from rl_bridges.upgrade.checkpoints import in_current_format
from rllib_ext._upstream.checkpoint import SavedAlgorithm
from rllib_ext.module.catalog import BC_DOES_NOT_FIT


def guard_restoring(algorithm: Any) -> None:
    """Patches the instance, because Tune and `from_checkpoint` choose the class."""
    algorithm.restore_from_path = partial(_restore, algorithm, algorithm.restore_from_path)


def _restore(algorithm: Any, restore: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
    if not Path(path).is_dir():  # it lies on another file system
        return restore(path, *args, **kwargs)
    with in_current_format(Path(path)) as folder:
        if not kwargs.get("component") and (folder / "learner_group").is_dir():
            _require_the_same_encoders(algorithm, SavedAlgorithm(folder))
        return restore(path if folder == Path(path) else str(folder), *args, **kwargs)


def _require_the_same_encoders(algorithm: Any, saved: SavedAlgorithm) -> None:
    live = algorithm.learner_group.foreach_learner(_modules_of).result_or_errors[0].get()
    keeps_steps = saved.config().get("store_buffer_in_checkpoints", False)
    for module_id in live.keys() & saved.module_ids():
        (own, own_shapes), spec = live[module_id], spec_of(saved.observation_space(module_id))
        # Weights fit either way, but statistics and stored steps do not.
        if own and spec and own.shift != spec.shift and (spec.normalize or keeps_steps):
            raise SpaceError(
                "This checkpoint and this config differ in how a Box that lies far from zero is encoded. "
                "Restore it with Algorithm.from_checkpoint, after rl-bridges upgrade if it is an old one."
            )
        if own and spec and keeps_steps and (own.packed, own.flat) != (spec.packed, spec.flat):
            layout = "packed" if spec.packed else "flat" if spec.flat else "padded"
            raise SpaceError(
                f"The steps in this checkpoint have the {layout} layout, and this config has another, so "
                f'nothing was restored. Call use_spaces with layout="{layout}" and the max_len of that run.'
            )
        weights = saved.weights(module_id)
        if any(name.startswith("_pi_head.") for name in weights) and any(
            name.startswith("encoder.") for name in own_shapes
        ):
            raise SpaceError(BC_DOES_NOT_FIT)
        if own and own_shapes != _encoder_shapes(weights):
            raise SpaceError(
                f"The module {module_id!r} has another encoder in this checkpoint than in this config, so "
                f"nothing was restored. Keep the model config of that run, and call use_spaces with "
                f"{_keywords_of(spec)}. Or use Algorithm.from_checkpoint, after rl-bridges upgrade if an "
                "earlier release has saved it."
            )


def _modules_of(learner: Any) -> dict[str, tuple[Spec | None, dict[str, Any]]]:
    modules = {module_id: module.unwrapped() for module_id, module in learner.module.items()}
    return {
        name: (spec_of(one.observation_space), _encoder_shapes(one.get_state()))
        for name, one in modules.items()
    }


def _encoder_shapes(weights: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """Leaves out the rows of position tables, since weights load under another bound."""
    return {
        name: np.shape(weight)[name.endswith(".positions") :]
        for name, weight in weights.items()
        if "encoder" in name
    }


def _keywords_of(spec: Spec | None) -> str:
    keywords: dict[str, Any] = {
        "encoder": spec and spec.encoder,
        "encoder_kwargs": dict(spec.encoder_kwargs) if spec else {},
    }
    keywords |= {} if spec and spec.masks else {"action_mask": False}
    return ", ".join(f"{name}={value!r}" for name, value in keywords.items() if value != {})

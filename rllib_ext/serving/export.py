"""Exports a checkpoint's policy as an ONNX model."""

import os
from typing import Any

import numpy as np
import tree

from rl_bridges.nn.export.model import State, export
from rllib_ext.serving.policy import load_policy
from rllib_ext.serving.saved_bridge import WithoutStart


def export_policy(
    checkpoint: Any,
    folder: str | os.PathLike[str],
    module_id: str | None = None,
    *,
    agent_id: Any = None,
    max_len: Any = None,
) -> None:
    """Writes a checkpoint's greedy policy into a folder, for `rl_bridges.ExportedPolicy` or any language.

    Args:
        checkpoint: What `algorithm.save()` or `save_to_path()` returned, or its path.
        folder: Where policy.onnx and policy.json go. An earlier export there is replaced.
        module_id: Which module, if there are several.
        agent_id: Whose raw spaces, if the module's agents differ in those. It defaults to `module_id`.
        max_len: Higher bounds for lists than in training.
    """
    policy = load_policy(checkpoint, module_id, agent_id=agent_id, max_len=max_len)
    if isinstance(policy.bridge.actions, WithoutStart):
        raise ValueError(
            "This policy's choices count from 0, although its space has a start, so a model could leave that "
            "space. Train it again with use_spaces."
        )
    first = policy.module.get_initial_state() if policy.module.is_stateful() else {}
    leaves = {".".join(map(str, path)): np.asarray(leaf) for path, leaf in tree.flatten_with_path(first)}

    def choose(encoded: Any, legal: Any, state: State) -> tuple[Any, State]:
        actions, following = policy.choose(encoded, tree.unflatten_as(first, list(state.values())))
        return actions, dict(zip(leaves, tree.flatten(following or {}), strict=True))

    export(
        (policy.takes_any_size and policy.bridge.any_size) or policy.bridge,
        policy.module,
        choose,
        leaves,
        folder,
    )

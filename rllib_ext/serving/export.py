"""Exports a checkpoint's policy as an ONNX model."""

import os
from typing import Any

import numpy as np

from rl_bridges.nests import map_arrays
from rl_bridges.nn.export.model import export
from rllib_ext._upstream.module import make_traceable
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
    """Writes a checkpoint's policy into a folder, for `rl_bridges.ExportedPolicy` or any language.

    Args:
        checkpoint: What `algorithm.save()` or `save_to_path()` returned, or its path.
        folder: Where the models and policy.json go. An earlier export there is replaced.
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
    make_traceable(policy.module)
    first = policy.module.get_initial_state() if policy.module.is_stateful() else {}
    bridge = (policy.takes_any_size and policy.bridge.any_size) or policy.bridge
    export(bridge, policy.module, policy.decide, map_arrays(np.asarray, first), folder)

"""Exports one of Tianshou's policies as an ONNX model."""

import copy
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tianshou.data import Batch

from rl_bridges.bridge.bridge import Bridge
from rl_bridges.nn.export.model import WholePolicy, export
from rl_bridges.nn.export.trials import random_inputs
from tianshou_ext.learner.groups import GroupPolicies
from tianshou_ext.serving.bridges import source_for
from tianshou_ext.serving.decisions import ServedNetworks, serving_parts
from tianshou_ext.serving.policy import NetworksPolicy


def export_policy(algorithm: Any, folder: str | os.PathLike[str], *, envs: Any = None) -> None:
    """Writes an algorithm's policy into a folder, for `rl_bridges.ExportedPolicy` or any language.

    Args:
        algorithm: One of Tianshou's, which is left as it is, or what `load_policy` gave. Of a policy alone,
            the export has no critic, and takes half the time.
        folder: Where the models and policy.json go. An earlier export there is replaced.
        envs: The training envs, or their `bridge`. A policy that was built for the action space of envs in
            `use_spaces` knows them, and needs none.
    """
    served = algorithm
    if not isinstance(served, NetworksPolicy):
        parts = serving_parts(algorithm)
        if isinstance(policy := parts["policy"], GroupPolicies):
            raise TypeError(f"Export each of {list(policy.groups)} alone, as algorithm.groups[name].")
        served = NetworksPolicy(source_for(policy, envs), copy.deepcopy(parts), False, None)
    bridge = (served.takes_any_size and served.bridge.any_size) or served.bridge
    export(bridge, served.networks, served.decide, _first_state(bridge, served.networks), folder)


@torch.no_grad()
def _first_state(bridge: Bridge, networks: ServedNetworks) -> dict[str, np.ndarray]:
    """Gives zeros, which Tianshou's recurrent nets take for no state."""
    whole = WholePolicy(bridge, networks, networks.decide, {})
    _, state = whole.decision(*random_inputs(whole.interface, 2, np.random.default_rng(0), 0.5)).action(False)
    if state is None:
        return {}
    if not (isinstance(state, Mapping | Batch) and all(map(torch.is_tensor, state.values()))):
        raise TypeError(
            "Only a recurrent state that is a dict of tensors can be exported, as that of Tianshou's "
            "Recurrent. In place of SpaceNet's stack_num, stack in the env, with FrameStackObservation."
        )
    return {name: np.zeros_like(tensor[0].numpy()) for name, tensor in state.items()}

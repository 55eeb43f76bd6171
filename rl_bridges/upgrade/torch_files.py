"""Rewrites a file of `torch.save`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from rl_bridges.upgrade.missing import importable
from rl_bridges.upgrade.pickles import Upgrade


def upgrade_torch_file(old: Path, new: Path) -> list[str]:
    upgrade = Upgrade(keeps_missing=True)
    place = None if torch.cuda.is_available() else "cpu"
    value = torch.load(old, place, upgrade.as_pickle_module(), weights_only=False)
    with importable(upgrade.missing.values()):
        torch.save(value, new, upgrade.as_pickle_module())
    if not _holds_old_weights(value):
        return []
    return [
        "It holds a state_dict, which does not say what network it is of, and so stays as it was. Load that "
        "with rl_bridges.upgrade.load_state(network_or_algorithm, state)."
    ]


def _holds_old_weights(value: Any) -> bool:
    if isinstance(value, Mapping):
        names = [f".{name}" for name in value if isinstance(name, str)]
        is_encoder = any(".parts." in name or name.endswith(".mlp.0.weight") for name in names)
        return (is_encoder and not any(name.endswith(".format") for name in names)) or _holds_old_weights(
            list(value.values())
        )
    return isinstance(value, list | tuple) and any(map(_holds_old_weights, value))

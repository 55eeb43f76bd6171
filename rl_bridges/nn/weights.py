"""Checks weights before they are loaded or served."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from rl_bridges.spaces.formats import OldFormatError, refuse_newer


def require_finite_weights(network: nn.Module) -> None:
    for name, weight in network.named_parameters():
        if not weight.isfinite().all():
            raise ValueError(f"The weight {name} holds NaN or infinity. Serve an earlier checkpoint.")


def require_current_weights(state: Mapping[str, Any], prefix: str) -> None:
    """Refuses the state of the SpaceEncoder at `prefix` unless it has this release's format."""
    if f"{prefix}format" in state:
        refuse_newer(round(float(state[f"{prefix}format"])), "encoder")
    elif any(name.startswith((f"{prefix}parts.", f"{prefix}mlp.")) for name in state):
        raise _from_an_earlier_release(f"have no entry {f'{prefix}format'!r}")


def require_unfilled(state: Mapping[str, Any], name: str, widths: list[int]) -> None:
    if name in state and len(state[name]) == len(widths) * max(widths):
        raise _from_an_earlier_release(f"fill up each component in {name!r} to the widest")


def _from_an_earlier_release(sign: str) -> OldFormatError:
    return OldFormatError(
        f"These weights {sign}, so an earlier release stored them. Load them with "
        "rl_bridges.upgrade.load_state(network_or_algorithm, state). Convert a checkpoint of RLlib's once, "
        "with the command: rl-bridges upgrade OLD NEW"
    )

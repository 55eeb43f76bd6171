"""Puts a normaliser's statistics into a network's `state_dict`, since its weights need them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rl_bridges.bridge.observing.normalize import Moments, merged_statistics
from rl_bridges.spaces.codec import Codec, bridge_behind


class BridgeStatistics(nn.Module):
    """Holds nothing itself: saving reads the statistics from the bridge, and loading writes them there."""

    def __init__(self, bridge: Any) -> None:
        super().__init__()
        self.bridge = bridge

    def get_extra_state(self) -> Tensor:
        """Gives the count, the mean and the sum of squared deviations, with a column for each number."""
        normalizer = self.bridge.normalizer
        columns = [
            np.broadcast_arrays(*moments) for moments in merged_statistics(normalizer.shared, normalizer.own)
        ]
        return torch.from_numpy(np.concatenate([np.zeros((3, 0)), *columns], 1))

    def set_extra_state(self, state: Tensor) -> None:
        sizes = [measurement.box.size for measurement in self.bridge.normalizer.measurements]
        if state.shape != (3, sum(sizes)):
            raise ValueError(
                f"These statistics belong to another space: expected {sum(sizes)} numbers, found shape "
                f"{tuple(state.shape)}."
            )
        shares = np.split(state.double().numpy(force=True).copy(), np.cumsum(sizes, dtype=int), 1)[:-1]
        self.bridge.normalizer.adopt([Moments(*share) for share in shares])

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *args: Any
    ) -> None:
        if (name := f"{prefix}_extra_state") in state:
            super()._load_from_state_dict(state, prefix, metadata, strict, missing, *args)
        elif (own := self.get_extra_state()).numel() and not own[0].any():
            missing.append(
                f"{name}: the statistics of normalize=True. If they were saved apart, "
                "make the envs with use_spaces(venv, like=bridge) first"
            )


def carry_statistics(network: nn.Module, codec: Codec) -> None:
    if (bridge := bridge_behind(codec)) is not None:
        network.statistics = BridgeStatistics(bridge)

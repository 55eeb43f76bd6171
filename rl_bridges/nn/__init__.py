"""Offers Torch encoders for padded and flat observations."""

from rl_bridges._extras import require_extra

require_extra("torch", "torch")

from rl_bridges.nn.space_encoder import SpaceEncoder  # noqa: E402
from rl_bridges.nn.statistics import BridgeStatistics  # noqa: E402
from rl_bridges.spaces.formats import publish  # noqa: E402

__all__ = ["SpaceEncoder"]


publish(__name__, SpaceEncoder, BridgeStatistics)

"""Serves an algorithm's networks, from raw observations to the env's actions."""

from typing import Any

from rl_bridges.nn import SpaceEncoder
from rl_bridges.nn.live_policy import LivePolicy
from rl_bridges.nn.policy.encoder import PolicyEncoder
from rl_bridges.nn.weights import require_finite_weights
from tianshou_ext.module.memory import is_recurrent
from tianshou_ext.serving.bridges import Source, bridge_from
from tianshou_ext.serving.decisions import ServedNetworks
from tianshou_ext.spaces.venv import ADVICE


class NetworksPolicy(LivePolicy):
    """It takes over the networks among `parts`, and puts them on the CPU."""

    advice = ADVICE

    def __init__(self, source: Source, parts: dict[str, Any], explore: bool, seed: int | None) -> None:
        bridge = bridge_from(source)
        self.networks = ServedNetworks(bridge, **parts).cpu().eval()
        require_finite_weights(self.networks)
        takes_any_size = bridge.spec.packed or any(
            isinstance(one, PolicyEncoder) and isinstance(one.net, SpaceEncoder)
            for one in parts["policy"].modules()
        )
        super().__init__(
            bridge, self.networks.decide, is_recurrent(parts["policy"]), takes_any_size, explore, seed
        )

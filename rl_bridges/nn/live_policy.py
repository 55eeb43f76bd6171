"""Serves a framework's networks as they are, from raw observations to the env's actions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from rl_bridges.bridge.acting.pieces import env_tree
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.masking.referee import Referee
from rl_bridges.nests import map_arrays
from rl_bridges.nn.policy.decision import Decide, Decision
from rl_bridges.serving.policy import Request, ServedPolicy
from rl_bridges.serving.scores import Scores, scores_from
from rl_bridges.spaces.ragged import is_packed


class LivePolicy(ServedPolicy):
    """Without a seed, it samples from torch's own generator."""

    advice = ""
    """It follows the error for an illegal action."""

    def __init__(
        self,
        bridge: Bridge,
        decide: Decide,
        is_recurrent: bool,
        takes_any_size: bool,
        explore: bool,
        seed: Any,
    ) -> None:
        super().__init__(bridge.outside, is_recurrent, bridge.spec.previous, explore, seed)
        self.bridge, self.decide, self.takes_any_size = bridge, decide, takes_any_size

    @torch.no_grad()
    def _act(self, request: Request) -> tuple[list[Any], Any]:
        bridge, referee, decision = self._decided(request)
        with self._own_randomness():
            chosen, state = decision.action(self.explores)
        actions = map_arrays(np.asarray, chosen)
        if referee:
            referee.check(actions)
        return Bridge.act(bridge, actions), state

    @torch.no_grad()
    def _scores(self, request: Request) -> Scores:
        bridge, _, decision = self._decided(request)
        by_path = {path: one[0].numpy() for path, one in decision.probabilities().items()}
        value = None if (values := decision.value()) is None else values[0].numpy()
        return scores_from(env_tree(bridge.actions), bridge.spec, by_path, value)

    def _decided(self, request: Request) -> tuple[Bridge, Referee | None, Decision]:
        def observed(bridge: Bridge) -> tuple[Bridge, Referee | None, Any]:
            referee = bridge.referee(len(request.observations), self.advice) if bridge.spec.plan else None
            extras = {"infos": request.infos, "previous": request.previous, "legal": referee and referee.note}
            return bridge, referee, Bridge.observe(bridge, request.observations, **extras)

        bridge, referee, encoded = (
            self.bridge.with_any_size(observed) if self.takes_any_size else observed(self.bridge)
        )
        return bridge, referee, self.decide(map_arrays(as_network_input, encoded), request.state)

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        if self._rng is None:
            yield
            return
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(self._rng.integers(2**63)))
            yield


def as_network_input(array: np.ndarray) -> Any:
    if is_packed(array):
        return array
    tensor = torch.as_tensor(array)
    return tensor.float() if tensor.dtype == torch.float64 else tensor  # as in both frameworks' training

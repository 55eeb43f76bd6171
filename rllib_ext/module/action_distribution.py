"""Defines `ActionDistribution` as a distribution of RLlib's."""

from typing import Any, ClassVar

from gymnasium import Space, spaces
from ray.rllib.core.distribution.distribution import Distribution
from torch import Tensor

from rl_bridges.bridge.acting.action_map import action_map_of
from rl_bridges.bridge.acting.logits import size_of
from rl_bridges.bridge.acting.pieces import Piece, pieces_without_rules
from rl_bridges.nn.policy.ragged_distribution import distribution_of
from rl_bridges.spaces.actions import ActionDecoder
from rl_bridges.spaces.ragged import is_packed

_MOST_STOCK_COMPONENTS = 16
"""RLlib makes a distribution of its own for each component of a MultiDiscrete."""


class PaddedActionDistribution(Distribution):
    """A subclass sets `space` and `pieces`."""

    space: ClassVar[Any] = None
    pieces: ClassVar[list[Piece]] = []

    def __init__(self, logits: Any, greedy: bool = False) -> None:
        super().__init__()
        self._logits, self._greedy = logits, greedy
        self.whole: Any = None if is_packed(logits) else distribution_of(self.space, self.pieces, logits)

    def beside(self, other: Any) -> Any:
        """Gives `whole`. Stored ragged logits get their meaning from `other`, for the same observations."""
        return other.with_stored(self._logits) if self.whole is None else self.whole

    @classmethod
    def from_logits(cls, logits: Tensor, **kwargs: Any) -> "PaddedActionDistribution":
        return cls(logits)

    @classmethod
    def required_input_dim(cls, space: Any, **kwargs: Any) -> int:
        return sum(map(size_of, cls.pieces))

    def to_deterministic(self) -> "PaddedActionDistribution":
        return type(self)(self._logits, greedy=True)

    def sample(self, **kwargs: Any) -> Any:
        return self.whole.draw(self._greedy)

    def rsample(self, **kwargs: Any) -> Any:
        raise NotImplementedError("These actions have discrete parts, so their samples have no gradient.")

    def logp(self, value: Any, **kwargs: Any) -> Tensor:
        return self.whole.logp(value)

    def entropy(self, **kwargs: Any) -> Tensor:
        return self.whole.entropy()

    def kl(self, other: "PaddedActionDistribution", **kwargs: Any) -> Tensor:
        return self.beside(other.whole).kl(other.beside(self.whole))


def class_for(space: Space, pieces: list[Piece]) -> type:
    return type("PaddedActionDistribution", (PaddedActionDistribution,), {"space": space, "pieces": pieces})


def distribution_class(decoder: ActionDecoder) -> type:
    return class_for(decoder.space, [Piece("", (), decoder.root, None)])


def class_where_rllib_has_none(space: Space) -> type | None:
    if (actions := action_map_of(space)).decoder:
        return distribution_class(actions.decoder)
    return None if _suits_rllib(space) else class_for(space, pieces_without_rules(actions))


def _suits_rllib(space: Space) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(map(_suits_rllib, space.values() if isinstance(space, spaces.Dict) else space))
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.size > _MOST_STOCK_COMPONENTS:
        return False
    return not isinstance(space, spaces.MultiBinary) and len(space.shape or ()) < 2

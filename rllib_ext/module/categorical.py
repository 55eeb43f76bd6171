"""Computes RLlib's distribution of one Discrete in fewer calls. Torch's costs as much as a small network."""

import torch
from torch import Tensor


def draw(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Draws an action and its log-probability for each row, by torch's arithmetic, so that a seed repeats."""
    logps = logits - logits.logsumexp(-1, keepdim=True)
    actions = torch.multinomial(logps.softmax(-1), 1, replacement=True)
    return actions[:, 0], logps.gather(1, actions)[:, 0]


class LossTerms:
    """Gives what a loss asks of a TorchCategorical, within rounding."""

    def __init__(self, logits: Tensor) -> None:
        # A module may mask with minus infinity.
        self.logps = logits.log_softmax(-1).clamp(min=torch.finfo(logits.dtype).min)
        self.probabilities = self.logps.exp()

    def logp(self, actions: Tensor) -> Tensor:
        return self.logps.gather(-1, actions.long()[..., None])[..., 0]

    def entropy(self) -> Tensor:
        return -(self.probabilities * self.logps).sum(-1)

    def kl(self, other: "LossTerms") -> Tensor:
        return (self.probabilities * (self.logps - other.logps)).sum(-1)

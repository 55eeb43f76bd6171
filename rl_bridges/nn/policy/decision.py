"""Defines what serving and exports ask of a framework's networks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Decision(ABC):
    """Holds what the networks make of one batch. It computes only what is asked for."""

    @abstractmethod
    def action(self, explore: bool) -> tuple[Any, Any]:
        """Gives the actions that the bridge takes, and the next recurrent state or None."""

    @abstractmethod
    def probabilities(self) -> dict[str, Tensor]:
        """Gives those of the action's choices by path, in the form that `scores_from` takes."""

    @abstractmethod
    def value(self) -> Tensor | None:
        """Gives a value for each row, or a Q-value for each choice with minus infinity for an illegal one."""


Decide = Callable[[Any, Any], Decision]
"""It takes the networks' input, and the recurrent state or None."""


def epsilon_greedy(q_values: Tensor, epsilon: float) -> Tensor:
    """Gives the chance of each choice. An illegal one has a Q-value of minus infinity."""
    legal = (q_values > -torch.inf).float()
    is_best = torch.arange(q_values.shape[-1]) == q_values.argmax(-1, keepdim=True)
    chances = (1 - epsilon) * is_best.float() + epsilon * legal / legal.sum(-1, keepdim=True).clamp(min=1)
    return torch.where(legal.sum(-1, keepdim=True) > 0, chances, is_best.float())


def drawn_from(probabilities: Tensor) -> Tensor:
    rows = probabilities.reshape(-1, probabilities.shape[-1])
    return torch.multinomial(rows, 1, True).reshape(probabilities.shape[:-1])

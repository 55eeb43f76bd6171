"""Holds the heads and the LSTM that RLlib's default modules get when masks or roles limit the actions."""

from dataclasses import dataclass, fields
from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT, Encoder
from ray.rllib.core.models.configs import RecurrentEncoderConfig
from ray.rllib.core.models.torch.base import TorchModel
from torch import Tensor, nn

from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.masking.packed_plan import Legal
from rl_bridges.nn.policy.distributions import is_legal
from rl_bridges.nn.policy.encoder import HeadInput
from rl_bridges.nn.policy.heads import ActionHead, q_values, with_one_legal
from rl_bridges.nn.policy.ragged_logits import RaggedLogits

_NEARLY_ZERO = 1e-30
"""DQN explores only among Q-values that are neither zero nor minus infinity, and needs one."""
AS_GOOD_AS_NEVER = 70.0
"""SAC takes the logarithm of a softmax. This far below the best logit, that is finite but never drawn."""


@dataclass
class RecurrentPolicyEncoderConfig(RecurrentEncoderConfig):
    """RLlib tells by this base class that a module has a state."""

    def build(self, framework: str = "torch") -> Encoder:
        return RecurrentPolicyEncoder(self)


class RecurrentPolicyEncoder(TorchModel, Encoder):
    """The features go through RLlib's LSTM, and the heads join them with this step's items."""

    def __init__(self, config: RecurrentPolicyEncoderConfig) -> None:
        TorchModel.__init__(self, config)
        Encoder.__init__(self, config)
        self.tokenizer = config.tokenizer_config.build()
        alone = {"tokenizer_config": None, "input_dims": config.tokenizer_config.output_dims}
        self.memory = RecurrentEncoderConfig(**fields_of(config) | alone).build(framework="torch")

    def get_initial_state(self) -> Any:
        return self.memory.get_initial_state()

    def _forward(self, inputs: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        encoded = self.tokenizer(inputs)[ENCODER_OUT]
        features = encoded if (is_plain := isinstance(encoded, Tensor)) else encoded["features"]
        outputs = self.memory({Columns.OBS: features, Columns.STATE_IN: inputs[Columns.STATE_IN]})
        return outputs if is_plain else outputs | {ENCODER_OUT: encoded | {"features": outputs[ENCODER_OUT]}}


class OnFeatures(nn.Module):
    """Wraps one of RLlib's own heads."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def forward(self, encoded: HeadInput) -> Tensor:
        return self.head(encoded["features"])


class DuelingValue(OnFeatures):
    """A state without a legal action is worth nothing."""

    def __init__(self, head: nn.Module, plan: ActionPlan) -> None:
        super().__init__(head)
        self.span = plan.spans[plan.choices[0]]

    def forward(self, encoded: HeadInput) -> Tensor:
        if ragged := encoded.get("ragged"):
            legal = has_legal_entry(ragged, encoded["legal"].device)
        else:
            legal = encoded["legal"][:, self.span].any(1, keepdim=True)
        return super().forward(encoded) * legal + _NEARLY_ZERO


class DQNHead(ActionHead):
    def forward(self, encoded: HeadInput) -> Tensor:
        logits = super().forward(encoded)
        if not isinstance(logits, RaggedLogits):
            logits = with_one_legal(logits)
            return (logits + _NEARLY_ZERO).masked_fill(~is_legal(logits), -torch.inf)
        # The grid is as wide as the longest list, so only the last step works on it.
        values = logits.parts[0]
        grid = logits.grid(0, (values + _NEARLY_ZERO).masked_fill(~is_legal(values), -torch.inf), -torch.inf)
        has_choice = has_legal_entry(logits.legal, grid.device)
        if torch.compiler.is_compiling() or not has_choice.all():
            grid = torch.cat([torch.where(has_choice, grid[:, :1], _NEARLY_ZERO), grid[:, 1:]], 1)
        return grid


class SACPolicyHead(ActionHead):
    """SAC's episodes keep these logits in one array, so every step has one for each choice."""

    def forward(self, encoded: HeadInput) -> Tensor:
        logits = with_one_legal(self.by_choice(encoded, has_every_choice=True))
        return torch.where(
            is_legal(logits), logits - logits.detach().amax(-1, keepdim=True), -AS_GOOD_AS_NEVER
        )


class SACValueHead(ActionHead):
    def forward(self, encoded: HeadInput) -> Tensor:
        return q_values(self.by_choice(encoded, has_every_choice=True))


def fields_of(config: Any) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in fields(config)}


def has_legal_entry(legal: Legal, device: torch.device) -> Tensor:
    """Gives a column, for an action that is one pointer."""
    rows, flags = (torch.as_tensor(one, device=device) for one in (legal.entries[0].rows, legal.flags[0]))
    return rows.new_zeros(legal.count).index_add(0, rows, flags.long())[:, None] > 0

"""The encoder and the heads that RLlib's default modules get when masks or roles limit the actions.

Those modules only pass the encoder's output on to a head, so here that output is a whole HeadInput.
"""

from dataclasses import dataclass, fields
from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT, Encoder
from ray.rllib.core.models.configs import ModelConfig, RecurrentEncoderConfig
from ray.rllib.core.models.torch.base import TorchModel
from torch import Tensor, nn

from rl_bridges import SpaceError
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.nn.policy.distributions import is_legal
from rl_bridges.nn.policy.encoder import HeadInput, PolicyEncoder
from rl_bridges.nn.policy.heads import ActionHead, q_values, with_one_legal
from rllib_ext.module.encoder import codec_for_network

_NEARLY_ZERO = 1e-30
"""DQN explores only among Q-values that are neither zero nor minus infinity, and needs one."""
_AS_GOOD_AS_NEVER = 70.0
"""SAC takes the logarithm of a softmax. This far below the best logit, that is finite but never drawn."""


@dataclass
class PolicyEncoderConfig(ModelConfig):
    encoding: Any = None
    options: Any = None

    @property
    def output_dims(self) -> tuple[int]:
        return (self.options["hidden_sizes"][-1],)

    def build(self, framework: str = "torch") -> Encoder:
        return TorchPolicyEncoder(self)


@dataclass
class RecurrentPolicyEncoderConfig(RecurrentEncoderConfig):
    """RLlib tells by this base class that a module has a state."""

    def build(self, framework: str = "torch") -> Encoder:
        return RecurrentPolicyEncoder(self)


def with_policy_encoder(config: RecurrentEncoderConfig) -> RecurrentPolicyEncoderConfig:
    return RecurrentPolicyEncoderConfig(**_fields_of(config))


class TorchPolicyEncoder(TorchModel, Encoder):
    def __init__(self, config: PolicyEncoderConfig) -> None:
        TorchModel.__init__(self, config)
        Encoder.__init__(self, config)
        encoding = config.encoding
        self.net = PolicyEncoder(
            codec_for_network(encoding), encoding.plan, encoding.encoder, **config.options
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # RLlib loads with strict=False, which would skip every one of them without a word.
        names = [name for name in state_dict if name.startswith(prefix)]
        if names and not any(name.startswith(f"{prefix}net.net.") for name in names):
            raise SpaceError(
                "These weights were trained without masks or action roles, and this module follows them. To "
                "load them, pass action_mask=False to use_spaces, or use Algorithm.from_checkpoint."
            )
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _forward(self, inputs: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {ENCODER_OUT: self.net(inputs[Columns.OBS])}


class RecurrentPolicyEncoder(TorchModel, Encoder):
    """The features go through RLlib's LSTM, and the heads join them with this step's items."""

    def __init__(self, config: RecurrentPolicyEncoderConfig) -> None:
        TorchModel.__init__(self, config)
        Encoder.__init__(self, config)
        self.tokenizer = config.tokenizer_config.build()
        alone = {"tokenizer_config": None, "input_dims": config.tokenizer_config.output_dims}
        self.memory = RecurrentEncoderConfig(**_fields_of(config) | alone).build(framework="torch")

    def get_initial_state(self) -> Any:
        return self.memory.get_initial_state()

    def _forward(self, inputs: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        encoded = self.tokenizer(inputs)[ENCODER_OUT]
        outputs = self.memory({Columns.OBS: encoded["features"], Columns.STATE_IN: inputs[Columns.STATE_IN]})
        return outputs | {ENCODER_OUT: encoded | {"features": outputs[ENCODER_OUT]}}


class OnFeatures(nn.Module):
    """One of RLlib's own heads."""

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
        legal = encoded["legal"][:, self.span].any(1, keepdim=True)
        return super().forward(encoded) * legal + _NEARLY_ZERO


class DQNHead(ActionHead):
    def forward(self, encoded: HeadInput) -> Tensor:
        logits = with_one_legal(super().forward(encoded))
        return (logits + _NEARLY_ZERO).masked_fill(~is_legal(logits), -torch.inf)


class SACPolicyHead(ActionHead):
    def forward(self, encoded: HeadInput) -> Tensor:
        logits = with_one_legal(super().forward(encoded))
        return torch.where(
            is_legal(logits), logits - logits.detach().amax(-1, keepdim=True), -_AS_GOOD_AS_NEVER
        )


class SACValueHead(ActionHead):
    def forward(self, encoded: HeadInput) -> Tensor:
        return q_values(super().forward(encoded))


def _fields_of(config: Any) -> dict[str, Any]:
    return {field.name: getattr(config, field.name) for field in fields(config)}

"""Reads actions, probabilities and values off RLlib's modules."""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.algorithms.dqn.dqn_learner import QF_PREDS
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT
from ray.rllib.core.models.torch.encoder import TorchActorCriticEncoder
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space
from torch import Tensor

from rl_bridges.bridge.spec import Spec
from rl_bridges.nests import map_arrays, row_count
from rl_bridges.nn.policy.decision import Decide, Decision, drawn_from, epsilon_greedy
from rllib_ext._upstream.module import needs_no_switch, single_forward
from rllib_ext.module.action_distribution import PaddedActionDistribution
from rllib_ext.module.choosing import AS_GOOD_AS_NEVER
from rllib_ext.module.dqn import SpacesDQNModule


class ModuleDecision(Decision):
    """Serves any module, through its forward methods."""

    def __init__(self, module: Any, spec: Spec, steps: int, inputs: Any, state: Any) -> None:
        self.module, self.spec, self.steps, self.batch = module, spec, steps, {Columns.OBS: inputs}
        if module.is_stateful():
            if state is None:
                rows, first = row_count(inputs), module.get_initial_state()
                state = map_arrays(lambda one: torch.stack([torch.as_tensor(one)] * rows), first)
            self.batch = {Columns.OBS: map_arrays(lambda one: one[:, None], inputs), Columns.STATE_IN: state}

    @cached_property
    def inference(self) -> dict[str, Any]:
        return single_forward(self.module, explore=False)(self.batch)

    @cached_property
    def exploration(self) -> dict[str, Any]:
        return single_forward(self.module, explore=True)(self.batch, t=self.steps)

    def action(self, explore: bool) -> tuple[Any, Any]:
        output = self.exploration if explore else self.inference
        if Columns.ACTIONS in output:
            actions = output[Columns.ACTIONS]
        elif explore:
            actions = self._distribution().sample()
        else:
            cls = self.module.get_inference_action_dist_cls()
            actions = cls.from_logits(output[Columns.ACTION_DIST_INPUTS]).to_deterministic().sample()
        return self.of_one_step(actions), output[Columns.STATE_OUT] if self.module.is_stateful() else None

    def probabilities(self) -> dict[str, Tensor]:
        if Columns.ACTION_DIST_INPUTS not in self.exploration:
            return {}
        if isinstance(distribution := self._distribution(), PaddedActionDistribution):
            return self.of_one_step(distribution.whole.probabilities())
        if not type(distribution).__module__.startswith("ray.rllib."):
            return {}
        logits = self.of_one_step(self.exploration[Columns.ACTION_DIST_INPUTS])
        return _stock_probabilities(self.module.action_space, logits)

    def value(self) -> Tensor | None:
        if self.spec.state or not isinstance(self.module, ValueFunctionAPI):
            return None
        return self.of_one_step(self.module.compute_values(self.batch))

    def of_one_step(self, values: Any) -> Any:
        return map_arrays(lambda one: one[:, 0], values) if self.module.is_stateful() else values

    def _distribution(self) -> Any:
        cls = self.module.get_exploration_action_dist_cls()
        return cls.from_logits(self.exploration[Columns.ACTION_DIST_INPUTS])


class _OnePass(ModuleDecision):
    """RLlib's own PPO and SAC have the same pass for exploring as for greedy play."""

    @cached_property
    def exploration(self) -> dict[str, Any]:
        return self.inference


class _PPODecision(_OnePass):
    @cached_property
    def inference(self) -> dict[str, Any]:
        """Leaves out the critic's encoder, which RLlib's own pass runs as well."""
        module, encoder = self.module, self.module.encoder
        has_two_encoders = type(encoder) is TorchActorCriticEncoder and not encoder.config.shared
        if not (has_two_encoders and needs_no_switch(module, "forward_inference")):
            return super().inference
        return {Columns.ACTION_DIST_INPUTS: module.pi(encoder.actor_encoder(self.batch)[ENCODER_OUT])}


class _DQNDecision(ModuleDecision):
    def __init__(self, epsilon: float, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._epsilon = epsilon

    @cached_property
    def inference(self) -> dict[str, Any]:
        return self.module.compute_q_values(self.batch)

    def action(self, explore: bool) -> tuple[Any, Any]:
        actions = drawn_from(self.probabilities()[""]) if explore else self.value().argmax(-1)
        return actions, self.inference[Columns.STATE_OUT] if self.module.is_stateful() else None

    def probabilities(self) -> dict[str, Tensor]:
        return {"": epsilon_greedy(self.value(), self._epsilon)}

    def value(self) -> Tensor:
        return self.of_one_step(self.inference[QF_PREDS])


class _SACDecision(_OnePass):
    def probabilities(self) -> dict[str, Tensor]:
        return {path: self._where_legal(own, 0.0) for path, own in super().probabilities().items()}

    def value(self) -> Tensor:
        if isinstance(self.module.action_space, spaces.Discrete):
            return self._where_legal(self.module.compute_q_values(self.batch, squeeze=False), -torch.inf)
        return self.module.compute_q_values(self.batch | {Columns.ACTIONS: self.action(False)[0]})

    def _where_legal(self, values: Tensor, blank: float) -> Tensor:
        is_illegal = self.inference[Columns.ACTION_DIST_INPUTS] == -AS_GOOD_AS_NEVER
        return values.masked_fill(is_illegal, blank) if self.spec.plan else values


def decider_for(module: Any, spec: Spec, steps: int) -> Decide:
    """A subclass of RLlib's modules may have forward methods of its own, so only the exact class counts."""
    if type(module) in (DefaultDQNTorchRLModule, SpacesDQNModule):
        module.epsilon_schedule.update(steps)
        return partial(_DQNDecision, float(module.epsilon_schedule.get_current_value()), module, spec, steps)
    known = {DefaultPPOTorchRLModule: _PPODecision, DefaultSACTorchRLModule: _SACDecision}
    return partial(known.get(type(module), ModuleDecision), module, spec, steps)


def _stock_probabilities(space: Any, logits: Tensor) -> dict[str, Tensor]:
    """RLlib's own distributions take their logits in the order of sorted keys."""
    found, start = {}, 0
    for keys, part in tree.flatten_with_path(get_base_struct_from_space(space)):
        if not isinstance(part, spaces.Discrete | spaces.MultiDiscrete):
            start += 2 * int(np.prod(part.shape))
            continue
        widths = [int(part.n)] if isinstance(part, spaces.Discrete) else part.nvec.ravel().tolist()
        # A ragged pointer has as many as its items need.
        shares = logits[:, start : start + sum(widths)].split(widths, 1) if keys or widths[1:] else [logits]
        found[".".join(map(str, keys))] = torch.cat([share.softmax(1) for share in shares], 1)
        start += sum(widths)
    return found

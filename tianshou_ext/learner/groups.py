"""Joins the algorithms and the buffers of several groups of seats, so that one trainer runs them."""

from collections.abc import Mapping
from typing import Any

from gymnasium import spaces
from tianshou.algorithm.algorithm_base import OffPolicyAlgorithm, OnPolicyAlgorithm, Policy
from tianshou.algorithm.multiagent.marl import MapTrainingStats
from torch import nn

from rl_bridges.spaces.errors import brief_list
from tianshou_ext._upstream.learner import UpdatesThroughOthers


class GroupBuffers(dict[str, Any]):
    """Has a buffer for each group, and answers a trainer's questions for all."""

    def __len__(self) -> int:
        return sum(map(len, self.values()))

    def __bool__(self) -> bool:
        return True

    def reset(self, keep_statistics: bool = False) -> None:
        for buffer in self.values():
            buffer.reset(keep_statistics)

    def hasnull(self) -> bool:
        return any(buffer.hasnull() for buffer in self.values())


class GroupPolicies(Policy):
    def __init__(self, groups: Mapping[str, Policy]) -> None:
        super().__init__(action_space=spaces.Discrete(1), action_scaling=False, action_bound_method=None)
        self.groups, self.policies = dict(groups), nn.ModuleList(groups.values())

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "is_within_training_step":
            for policy in vars(self).get("groups", {}).values():
                policy.is_within_training_step = value


class _Groups(UpdatesThroughOthers):
    """`groups` has each group's own algorithm, which can be exported."""

    def __init__(self, groups: Mapping[str, Any]) -> None:
        super().__init__(policy=GroupPolicies({name: one.policy for name, one in groups.items()}))  # type: ignore[call-arg]
        self.groups, self.algorithms = dict(groups), nn.ModuleList(groups.values())

    def update(self, buffer: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(buffer, GroupBuffers):
            raise TypeError(
                "Each group has a buffer of its own, which the collector makes. Pass collector.buffer."
            )
        filled = {name: own for name, own in buffer.items() if len(own)}
        return MapTrainingStats(
            {name: self.groups[name].update(own, *args, **kwargs) for name, own in filled.items()}
        )

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return {name: one.state_dict() for name, one in self.groups.items()}

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        if state_dict.keys() != self.groups.keys():
            raise ValueError(
                f"expected a state for each of {list(self.groups)}, found {brief_list(state_dict)}"
            )
        return {
            name: one.load_state_dict(state_dict[name], *args, **kwargs) for name, one in self.groups.items()
        }


class OnPolicyGroups(_Groups, OnPolicyAlgorithm):
    pass


class OffPolicyGroups(_Groups, OffPolicyAlgorithm):
    pass


def joined_algorithms(groups: Mapping[str, Any]) -> Any:
    is_on_policy = isinstance(next(iter(groups.values())), OnPolicyAlgorithm)
    return (OnPolicyGroups if is_on_policy else OffPolicyGroups)(groups)

"""Offers ConnectorV2 pieces that check and encode observations."""

import dataclasses
import logging
from collections import defaultdict
from typing import Any, ClassVar

from gymnasium import Space
from gymnasium.spaces import Dict
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.utils.spaces.space_utils import unbatch

from rl_bridges import SpaceError
from rl_bridges.bridge.bridge import Bridge
from rl_bridges.bridge.spec import Spec, spec_of
from rl_bridges.keywords import check_flags
from rl_bridges.spaces.bounds import Bounds, MaxLen
from rl_bridges.spaces.check import validate_column
from rl_bridges.spaces.codec import codecs_for, root_of
from rl_bridges.spaces.tree import compile_space, is_ragged
from rllib_ext._upstream.connectors import come_from_a_runner

logger = logging.getLogger("rllib_ext")


class BatchedConnector(ConnectorV2):
    """Is an env-to-module piece that rewrites each episode's newest observation.

    BatchedEnvRunner runs it on all sub-envs at once. The one agent of a single-agent env is named None.
    """

    _has_ragged_input = False
    _may_warn = False

    def __init__(
        self,
        input_observation_space: Space | None = None,
        input_action_space: Space | None = None,
        *,
        multi_agent: bool = False,
    ) -> None:
        check_flags(multi_agent=multi_agent)
        self.multi_agent = multi_agent
        # Whoever gives the space here, as a checkpoint does, can feed the piece without a runner.
        self._may_warn = input_observation_space is None
        super().__init__(input_observation_space, input_action_space)

    def prepare(self, spaces_by_agent: dict[Any, Space]) -> dict[Any, Space]:
        """Gets ready for these input spaces, and returns the output spaces."""
        return spaces_by_agent

    def transform_batch(self, observations: Any) -> Any:
        """Gives the newest observations of all sub-envs, batched, as this piece rewrites them."""
        raise NotImplementedError

    def transform_each(self, observations: list[Any], agent: Any) -> list[Any] | None:
        """Does the same for a list of one agent's observations. None leaves them as they are."""
        raise NotImplementedError

    def transform_for_module(self, observations: list[Any], agent: Any, module_id: Any, modules: Any) -> Any:
        return self.transform_each(observations, agent)

    def recompute_output_observation_space(
        self, input_observation_space: Any, input_action_space: Any
    ) -> Space:
        if self.multi_agent:
            return Dict(list(self.prepare(dict(input_observation_space.spaces)).items()))
        self._has_ragged_input = is_ragged(input_observation_space)
        if self._has_ragged_input and self._may_warn:
            self._may_warn = False
            logger.warning(self._ragged_advice())
        return self.prepare({None: input_observation_space})[None]

    def refuse_mangled_values(self) -> None:
        """Raises for the values that a single-agent runner has scrambled."""
        if self._has_ragged_input:
            raise SpaceError(self._ragged_advice())

    def _ragged_advice(self) -> str:
        return (
            f"{type(self).__name__} cannot work alone in RLlib's single-agent runner, which mangles "
            "variable-length values before any connector sees them. To train on this space, call "
            "rllib_ext.use_spaces(config), which encodes inside the env."
        )

    def __call__(self, *, batch: dict[str, Any], episodes: list[Any], **kwargs: Any) -> dict[str, Any]:
        if come_from_a_runner(kwargs):
            self.refuse_mangled_values()
        by_agent = defaultdict(list)
        for episode in self.single_agent_episode_iterator(episodes, agents_that_stepped_only=True):
            if episode.agent_id is not None and not self.multi_agent:
                raise ValueError(f"This is a multi-agent env: use {type(self).__name__}(multi_agent=True).")
            by_agent[episode.agent_id, episode.module_id].append(episode)
        for (agent, module_id), stepped in by_agent.items():
            observations = [episode.get_observations(-1) for episode in stepped]
            rewritten = self.transform_for_module(observations, agent, module_id, kwargs.get("rl_module"))
            space = self.observation_space[agent] if self.multi_agent else self.observation_space
            for episode, observation in zip(stepped, rewritten or (), strict=False):
                episode.set_observations(at_indices=-1, new_data=observation)
                episode.observation_space = space  # episodes cannot be saved with a ragged space
        return batch

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[Any, Any], dict[str, Any]]:
        # RLlib would save the spaces given to the constructor, which are None until a pipeline sets them.
        return (self.input_observation_space, self.input_action_space), {"multi_agent": self.multi_agent}

    # RLlib pairs states with connectors by position, so one without a state would shift those behind it.
    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {"stateless": True}

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        return self.get_state()


class ValidateObservations(BatchedConnector):
    """Raises a SpaceError for an observation outside its space.

    Args:
        input_observation_space: RLlib's pipeline sets it. Give it only to feed the connector yourself.
        input_action_space: Likewise.
        multi_agent: Whether the env is multi-agent, and so has one space for each agent.
    """

    def prepare(self, spaces_by_agent: dict[Any, Space]) -> dict[Any, Space]:
        self._roots = {agent: compile_space(space) for agent, space in spaces_by_agent.items()}
        self._bridges = _bridges_of(spaces_by_agent)
        return spaces_by_agent

    def transform_batch(self, observations: Any) -> Any:
        self.transform_each(self._roots[None].unstack(observations), None)
        return observations

    def transform_each(self, observations: list[Any], agent: Any) -> None:
        if (bridge := self._bridges.get(agent)) is None:
            validate_column(self._roots[agent], observations)
        elif not bridge.spec.validate:  # the encoded space is looser than the env's
            validate_column(root_of(bridge.spec.codec), [bridge.decode(one) for one in observations])


class _EncodeObservations(BatchedConnector):
    flat: ClassVar[bool]

    def __init__(
        self,
        input_observation_space: Space | None = None,
        input_action_space: Space | None = None,
        *,
        max_len: MaxLen = None,
        overflow: str = "error",
        multi_agent: bool = False,
    ) -> None:
        Bounds(max_len, overflow)
        self.max_len, self.overflow = max_len, overflow
        super().__init__(input_observation_space, input_action_space, multi_agent=multi_agent)

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[Any, Any], dict[str, Any]]:
        spaces, options = super().get_ctor_args_and_kwargs()
        return spaces, options | {"max_len": self.max_len, "overflow": self.overflow}

    def prepare(self, spaces_by_agent: dict[Any, Space]) -> dict[Any, Space]:
        self._inputs = _bridges_of(spaces_by_agent)
        raw = {agent: space for agent, space in spaces_by_agent.items() if agent not in self._inputs}
        codecs = codecs_for(raw, self.max_len, self.overflow, complete=not self._inputs)
        specs = {agent: Spec(codec, self.flat) for agent, codec in codecs.items()}
        # Flat observations stay flat: padding them again could not bring back what float32 rounded away.
        for agent, bridge in self._inputs.items():
            if self.flat and not bridge.spec.flat:
                specs[agent] = dataclasses.replace(bridge.spec, flat=True, validate=False)
        self._outputs = {agent: Bridge(spec) for agent, spec in specs.items()}
        return spaces_by_agent | {agent: spec.space() for agent, spec in specs.items()}

    def transform_batch(self, observations: Any) -> Any:
        if None not in self._outputs:
            return observations
        if None in self._inputs:
            return self._outputs[None].encode(
                [self._inputs[None].decode(one) for one in unbatch(observations)]
            )
        return self._outputs[None].encode(root_of(self._outputs[None].spec.codec).column_of(observations))

    def transform_each(self, observations: list[Any], agent: Any) -> list[Any] | None:
        if agent not in self._outputs:
            return None
        if agent in self._inputs:
            observations = [self._inputs[agent].decode(one) for one in observations]
        return unbatch(self._outputs[agent].encode(observations))


class PadObservations(_EncodeObservations):
    """Rewrites observations in the padded layout. Those that are encoded already pass through.

    Args:
        input_observation_space: RLlib's pipeline sets it. Give it only to feed the connector yourself.
        input_action_space: Likewise.
        max_len: Bounds of variable-length parts: an int, or a dict from dotted path to int.
        overflow: "error", or "truncate" to keep the first items of a list that is too long.
        multi_agent: Whether the env is multi-agent, and so has one space for each agent.
    """

    flat = False


class FlattenObservations(_EncodeObservations):
    """Rewrites observations as one float32 vector. Those that are flat already pass through.

    Args:
        input_observation_space: RLlib's pipeline sets it. Give it only to feed the connector yourself.
        input_action_space: Likewise.
        max_len: Bounds of variable-length parts: an int, or a dict from dotted path to int.
        overflow: "error", or "truncate" to keep the first items of a list that is too long.
        multi_agent: Whether the env is multi-agent, and so has one space for each agent.
    """

    flat = True


def _bridges_of(spaces_by_agent: dict[Any, Space]) -> dict[Any, Bridge]:
    return {agent: Bridge(spec) for agent, space in spaces_by_agent.items() if (spec := spec_of(space))}

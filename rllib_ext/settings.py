"""Holds the arguments of `use_spaces`, and what the rest of a config adds to their meaning."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gymnasium import spaces

from rl_bridges import Codec, SpaceError
from rl_bridges.bridge import settings
from rl_bridges.bridge.acting.action_map import ActionMap, scaling
from rl_bridges.bridge.acting.logits import require_few_logits
from rl_bridges.bridge.acting.pieces import pieces_without_rules
from rl_bridges.bridge.acting.ragged_actions import RaggedActionMap
from rl_bridges.bridge.builder import Agent, specs_for
from rl_bridges.bridge.masking.sources import Source
from rl_bridges.bridge.observing.layouts import is_flat
from rl_bridges.bridge.settings import KEYWORDS
from rl_bridges.bridge.spec import Spec
from rl_bridges.keywords import check_flags
from rl_bridges.nn.keywords import check_encoder_kwargs
from rl_bridges.roles import Role
from rl_bridges.spaces.formats import FORMAT, require_format
from rl_bridges.spaces.registry import PackedRegistrations, carrying
from rllib_ext._upstream import SAC_NEEDS_A_VECTOR

logger = logging.getLogger("rllib_ext")

ADVICE = (
    "RLlib's default modules follow masks and roles. A module of your own must do so itself, or you can pass "
    "action_mask=False to use_spaces."
)
HEAD_LAYER_NORM = "head_layer_norm"
"""This entry of `encoder_kwargs` overrides `head_fcnet_use_layernorm` in the heads that follow masks."""
SEARCHED = "use_spaces"
"""In this entry of `env_config`, Tune finds the keywords to search over, and leaves its choice."""


@dataclass
class Settings(settings.Settings):
    searched: Mapping[str, Any] | None = None
    """These are Tune's search spaces, by keyword. The fields above then hold their defaults."""
    flat_agents: frozenset[Any] | None = None
    """These are the `agent_ids` of RLlib's FlattenObservations. The other agents' observations are padded."""
    use_lstm: bool = False
    needs_one_array: bool = False
    takes_any_layout: bool = False
    """It tells whether no connector, module or catalog of the user's reads the observations."""
    has_own_module: bool = True
    """It tells whether a module or a catalog of the user's may expect the env's spaces as they are."""
    algorithm_without_masks: str | None = None
    """It is the algorithm's name, if its default module takes none of our heads."""
    spells_out_spaces: bool = False
    rectangles_for: str | None = None
    """It names what in the config cannot read the packed layout, and ends in "needs"."""
    scales_actions: bool = True
    is_implied: bool = False
    """It tells whether `use_envpool` made these settings, for a task that has a mask or frames."""
    registrations: PackedRegistrations = field(default_factory=PackedRegistrations)
    """These are those of the process that pickled these settings."""
    has_logged: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        keywords = self.encoder_kwargs
        if isinstance(keywords, Mapping):
            check_flags(head_layer_norm=(keywords := dict(keywords)).pop(HEAD_LAYER_NORM, None))
        check_encoder_kwargs(keywords)

    def keywords(self) -> dict[str, Any]:
        """Gives the keywords that differ from their defaults."""
        values = {name: getattr(self, name) for name in KEYWORDS}
        values |= {"encoder_kwargs": self.encoder_kwargs or None, "roles": self.roles or None}
        given = {name: value for name, value in values.items() if value != getattr(Settings, name)}
        return given | dict(self.searched or {})

    def of_trial(self, env_config: Mapping[str, Any]) -> "Settings":
        if not self.searched:
            return self
        if SEARCHED not in env_config:
            raise ValueError(
                f"use_spaces was given search spaces for {list(self.searched)}, but nothing has chosen their "
                f"values. Pass the config to tune.Tuner, and keep the entry {SEARCHED!r} of its env_config."
            )
        return dataclasses.replace(self, searched=None, **env_config[SEARCHED])

    @property
    def has_rules(self) -> bool:
        return bool(self.action_mask or self.action_roles)

    def specs(self, agents: Mapping[Any, Agent], complete: bool = True) -> dict[Any, Spec]:
        with carrying(self.registrations):
            return specs_for(self, agents, complete)

    def action_options(self) -> dict[str, bool]:
        return {"as_vectors": self.has_rules or not self.has_own_module}

    def may_shift(self) -> bool:
        return self.shift and self.takes_any_layout and self.encoder is not None

    def check_rules(
        self, actions: ActionMap, sources: Mapping[str, Source], roles: Mapping[str, Role]
    ) -> None:
        if self.algorithm_without_masks and (sources or roles):
            raise SpaceError(
                f"{self.algorithm_without_masks} cannot follow masks or action roles. Use PPO, DQN or SAC."
            )
        source = sources.get("")
        is_found = self.action_mask is None and source is not None and source.kind != "obs"
        if is_found and (self.has_own_module or self.spells_out_spaces):
            reader = "A module of your own" if self.has_own_module else "The config's observation_space"
            raise SpaceError(
                f"The env has a mask at {source}, which must join the observation to be followed. "
                f"{reader} may not expect that. If it takes Dict(action_mask, observations), pass "
                f'action_mask="{source}".'
            )
        if not (sources or roles or self.has_own_module):
            require_few_logits(pieces_without_rules(actions))

    def check_critic_state(self) -> None:
        super().check_critic_state()
        if self.use_lstm or self.has_own_module:
            reader = "use_lstm" if self.use_lstm else "a module of your own, whose actor could read the state"
            raise SpaceError(f"critic_state=True cannot be used with {reader}.")

    def check_packed_actions(self, actions: RaggedActionMap) -> None:
        if not self.scales_actions and any(scaling(part.space, True, False) for part in actions.per_item):
            raise SpaceError("With normalize_actions=False, a Box for each item needs a bound. Pass max_len.")

    def reader_of_rectangles(self) -> str | None:
        if reader := super().reader_of_rectangles() or self.rectangles_for:
            return reader
        if self.has_own_module and self.layout != "packed":
            return 'A module of your own, unless it uses SpaceEncoder and you pass layout="packed", needs'
        return None

    def for_agent(self, agent: Any) -> "Settings":
        if self.flat_agents is None:
            return self
        return dataclasses.replace(self, layout="flat" if agent in self.flat_agents else "padded")

    def is_flat(self, codec: Codec, actions: ActionMap, has_masks: bool) -> bool:
        reads_the_mask = self.has_own_module or (self.is_implied and not self.takes_any_layout)
        if has_masks and reads_the_mask and self.layout == "auto" and isinstance(codec.space, spaces.Dict):
            return False
        flat = is_flat(codec, self.layout, takes_integers=self.takes_any_layout and self.encoder is not None)
        if self.needs_one_array and not flat:
            if self.layout == "padded" and not isinstance(codec.padded_space, spaces.Box):
                raise SpaceError('This algorithm cannot train on padded observations. Pass layout="flat".')
            is_one_array = isinstance(codec.padded_space, spaces.Box) and isinstance(codec.space, spaces.Box)
            flat = self.layout == "auto" and (SAC_NEEDS_A_VECTOR or not is_one_array)
        if self.use_lstm and self.is_implied and not has_masks:
            return flat  # RLlib puts its own CNN before the LSTM
        if self.use_lstm and not self.has_logged:
            self.has_logged = True
            level = logging.INFO if flat or codec.space.shape == codec.flat_space.shape else logging.WARNING
            logger.log(level, "use_lstm takes only a flat Box, so observations use the flat layout.")
        return flat or self.use_lstm

    def __deepcopy__(self, memo: dict[int, Any]) -> "Settings":
        return self

    def __getstate__(self) -> dict[str, Any]:
        # They are packed only now, so that `register_space` may also come after `use_spaces`.
        return vars(self) | {"format": FORMAT, "registrations": self.registrations.packed()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(state, "config")
        vars(self).update(
            {one.name: state[one.name] for one in dataclasses.fields(self) if one.name in state}
        )
        self.registrations = PackedRegistrations(state["registrations"])

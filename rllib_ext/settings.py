"""The arguments of `use_spaces`, and what they mean for a given space."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Box

from rl_bridges import Codec, SpaceError
from rl_bridges._pickles import load_without_missing
from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.masking.sources import ActionMask, sources_in
from rl_bridges.bridge.masking.wiring import ActionRoles, checked_action_roles
from rl_bridges.bridge.spec import Encoding, check_layout, is_flat, warn_if_bloated
from rl_bridges.keywords import check_flags
from rl_bridges.nn.keywords import check_encoder_kwargs
from rl_bridges.nn.parts.build import KINDS
from rl_bridges.roles import Roles, checked_roles
from rl_bridges.spaces.actions import decoders_for
from rl_bridges.spaces.bounds import Bounds, MaxLen
from rl_bridges.spaces.codec import codecs_for
from rl_bridges.spaces.registry import PackedRegistrations, carrying, pack
from rllib_ext._upstream import SAC_NEEDS_A_VECTOR

logger = logging.getLogger("rllib_ext")

KEYWORDS = (
    "max_len",
    "action_max_len",
    "overflow",
    "validate",
    "normalize",
    "layout",
    "encoder",
    "encoder_kwargs",
    "roles",
    "action_roles",
    "action_mask",
)
SEARCHED = "use_spaces"
"""The entry of `env_config` in which Tune finds the keywords to search over, and leaves its choice."""


@dataclass
class Settings:
    max_len: MaxLen = None
    action_max_len: MaxLen = None
    overflow: str = "error"
    validate: bool = False
    normalize: bool = False
    layout: str = "auto"
    encoder: str | None = "set"
    encoder_kwargs: Mapping[str, Any] | None = None
    roles: Roles = None
    action_roles: ActionRoles = None
    action_mask: ActionMask = None
    searched: Mapping[str, Any] | None = None
    """Tune's search spaces, by keyword. The fields above then hold their defaults."""
    use_lstm: bool = False
    needs_one_array: bool = False
    takes_any_layout: bool = False
    """Whether no connector, module or catalog of the user's reads the observations."""
    has_own_module: bool = True
    """Whether a module or a catalog of the user's may expect the env's spaces in their own shapes."""
    own_modules: tuple[Any, ...] = ()
    """The specs of those modules."""
    algorithm_without_masks: str | None = None
    """The algorithm's name, if its default module takes none of our heads."""
    spells_out_spaces: bool = False
    is_implied: bool = False
    """Whether `use_envpool` made these settings, for a task that has a mask."""
    needs_a_dict: dict[str, bool] = field(default_factory=dict)
    """What trying them has shown, for each pair of spaces."""
    format: int = 3
    """That of the release that made these settings. A restored run keeps its network and its masks."""
    registrations: PackedRegistrations = field(default_factory=PackedRegistrations)
    """Those of the process that pickled these settings."""
    has_logged: bool = False

    def __post_init__(self) -> None:
        Bounds(self.max_len, self.overflow)
        Bounds(self.action_max_len, keyword="action_max_len")
        check_layout(self.layout)
        check_flags(validate=self.validate, normalize=self.normalize)
        check_encoder_kwargs(self.encoder_kwargs)
        checked_roles(self.roles)
        checked_action_roles(self.action_roles)
        sources_in(self.action_mask)
        if self.encoder is not None and self.encoder not in KINDS:
            raise ValueError(f"encoder must be one of {(*KINDS, None)}, found {self.encoder!r}")

    def keywords(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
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

    def codecs(self, spaces_by_agent: Mapping[Any, Space], all_agents: bool = True) -> dict[Any, Codec]:
        """Unless these are `all_agents`, entries of `max_len` and `roles` may name parts of other spaces."""
        with carrying(self.registrations):
            return codecs_for(
                spaces_by_agent, self.max_len, self.overflow, complete=all_agents, roles=self.roles
            )

    def encoding(self, codec: Codec, keeps_dict: bool = False) -> Encoding:
        flat = False if keeps_dict and self.layout == "auto" else self._is_flat(codec)
        return Encoding(codec, flat, self.validate, self.encoder, self.encoder_kwargs or {}, self.normalize)

    def action_maps(
        self, spaces_by_agent: Mapping[Any, Space], all_agents: bool = True
    ) -> dict[Any, ActionMap]:
        with carrying(self.registrations):
            decoders = decoders_for(spaces_by_agent, self.action_max_len, complete=all_agents)
        as_vectors = self.has_rules or not self.has_own_module
        return {
            agent: ActionMap(space, decoders.get(agent), as_vectors)
            for agent, space in spaces_by_agent.items()
        }

    def _is_flat(self, codec: Codec) -> bool:
        takes_integers = self.takes_any_layout and self.encoder is not None and self.format > 1
        flat = is_flat(codec, self.layout, takes_integers=takes_integers)
        if self.needs_one_array and not flat:
            if self.layout == "padded" and not isinstance(codec.padded_space, Box):
                raise SpaceError('This algorithm cannot train on padded observations. Pass layout="flat".')
            flat = self.layout == "auto" and (SAC_NEEDS_A_VECTOR or not isinstance(codec.space, Box))
        if self.use_lstm and not self.has_logged:
            self.has_logged = True
            level = logging.INFO if flat or codec.space.shape == codec.flat_space.shape else logging.WARNING
            logger.log(level, "use_lstm takes only a flat Box, so observations use the flat layout.")
        if flat or self.use_lstm:
            warn_if_bloated(codec)
        return flat or self.use_lstm

    def __deepcopy__(self, memo: dict[int, Any]) -> "Settings":
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Packed only now, so that `register_space` may also come after `use_spaces`.
        return vars(self) | {"registrations": self.registrations.packed()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        packed = state["registrations"]
        if isinstance(packed, bytes):  # format 1 pickled them all together
            packed = pack(load_without_missing(packed))
        vars(self).update(
            {"format": 1, "needs_a_dict": {}} | state, registrations=PackedRegistrations(packed)
        )

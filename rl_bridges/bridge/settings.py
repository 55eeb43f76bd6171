"""Holds the keywords of `use_spaces`, and what a framework adds to their meaning."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gymnasium import Space

from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.acting.ragged_actions import RaggedActionMap
from rl_bridges.bridge.masking.sources import ActionMask, Source, sources_in
from rl_bridges.bridge.masking.wiring import ActionRoles, checked_action_roles
from rl_bridges.bridge.observing.layouts import LAYOUTS, ignores_much, is_flat
from rl_bridges.keywords import DEFAULT_ENCODER, ENCODERS, check_flags
from rl_bridges.nests import Keys
from rl_bridges.roles import Role, Roles, checked_roles
from rl_bridges.spaces.bounds import Bounds, MaxLen
from rl_bridges.spaces.codec import Codec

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
    "previous",
)


@dataclass
class Settings:
    """The defaults of its methods suit our own networks. A framework overrides them where it needs to."""

    max_len: MaxLen = None
    action_max_len: MaxLen = None
    overflow: str = "error"
    validate: bool = False
    normalize: bool = False
    layout: str = "auto"
    encoder: str | None = DEFAULT_ENCODER
    encoder_kwargs: Mapping[str, Any] | None = None
    roles: Roles = None
    action_roles: ActionRoles = None
    action_mask: ActionMask = None
    previous: bool = False
    shift: bool = True
    """It tells whether a Box that lies far from zero may be stored as its distance from the low bound."""
    is_strict: bool = True
    """Without it, every mask has the reading "table", and an ambiguous pointer has ordinary choices."""

    def __post_init__(self) -> None:
        Bounds(self.max_len, self.overflow)
        Bounds(self.action_max_len, keyword="action_max_len")
        if self.layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {LAYOUTS}, found {self.layout!r}")
        check_flags(validate=self.validate, normalize=self.normalize, previous=self.previous)
        checked_roles(self.roles)
        checked_action_roles(self.action_roles)
        sources_in(self.action_mask)
        if self.encoder is not None and self.encoder not in ENCODERS:
            raise ValueError(f"encoder must be one of {(*ENCODERS, None)}, found {self.encoder!r}")

    def action_options(self) -> dict[str, bool]:
        """Gives the keywords of an ActionMap."""
        return {"as_vectors": True}

    def check_rules(
        self, actions: ActionMap, sources: Mapping[str, Source], roles: Mapping[str, Role]
    ) -> None:
        """Raises for actions, masks or roles that the framework cannot follow."""

    def check_packed_actions(self, actions: RaggedActionMap) -> None:
        """Raises if the framework's settings for scaling actions cannot be honoured."""

    def check_critic_state(self) -> None:
        if self.layout == "padded":
            raise ValueError(
                'critic_state=True needs the flat or the packed layout. Leave out layout="padded".'
            )

    def for_agent(self, agent: Any) -> "Settings":
        """Gives the settings that choose this agent's layout."""
        return self

    def reader_of_rectangles(self) -> str | None:
        """Names what cannot read the packed layout. The text ends in "needs"."""
        return f'layout="{self.layout}" needs' if self.layout in ("flat", "padded") else None

    def prefers_packed(self, codec: Codec, action_space: Space) -> bool:
        """Tells whether "auto" packs this space although all its lists have a bound."""
        return ignores_much(codec)

    def is_flat(self, codec: Codec, actions: ActionMap, has_masks: bool) -> bool:
        return is_flat(codec, self.layout)

    def exact_keys(self, codec: Codec) -> Keys:
        return ()

    def may_shift(self) -> bool:
        return self.shift


def settings_of(keywords: object) -> Settings:
    """Takes a dict of the keywords of `use_spaces`."""
    if not isinstance(keywords, Mapping):
        raise TypeError(f"expected a dict of the keywords of use_spaces, found {type(keywords).__name__}")
    if unknown := [name for name in keywords if name not in KEYWORDS]:
        raise TypeError(f"use_spaces has no keyword {unknown[0]!r}. Its keywords are {', '.join(KEYWORDS)}.")
    return Settings(**keywords)

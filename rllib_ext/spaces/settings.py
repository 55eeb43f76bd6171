"""The arguments of `use_spaces`, and what they mean for a given space."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
from gymnasium import Space, spaces

from rl_bridges import Codec
from rl_bridges.nn.encoder import KINDS
from rl_bridges.spaces.actions import ActionDecoder
from rl_bridges.spaces.bounds import Bounds, MaxLen
from rl_bridges.spaces.codec import codecs_for, root_of
from rl_bridges.spaces.nodes.box import BoxNode
from rl_bridges.spaces.registry import Registration, Registrations, carrying, current_registrations
from rl_bridges.spaces.tree import is_ragged
from rllib_ext.spaces.encoding import Encoding

logger = logging.getLogger("rllib_ext")

LAYOUTS = ("auto", "flat", "padded")


@dataclass
class Settings:
    max_len: MaxLen = None
    action_max_len: MaxLen = None
    overflow: str = "error"
    validate: bool = False
    normalize: bool = False
    layout: str = "auto"
    encoder: str | None = "set"
    encoder_kwargs: Mapping[str, Any] = field(default_factory=dict)
    use_lstm: bool = False
    registrations: Registrations = field(default_factory=dict)
    """Those of the process that pickled these settings."""
    has_logged: bool = False

    def __post_init__(self) -> None:
        Bounds(self.max_len, self.overflow)
        Bounds(self.action_max_len, keyword="action_max_len")
        if self.layout not in LAYOUTS:
            raise ValueError(f"layout must be one of {LAYOUTS}, found {self.layout!r}")
        if self.encoder is not None and self.encoder not in KINDS:
            raise ValueError(f"encoder must be one of {(*KINDS, None)}, found {self.encoder!r}")

    def encodings(self, spaces_by_agent: Mapping[Any, Space], all_agents: bool = True) -> dict[Any, Encoding]:
        """Unless these are `all_agents`, entries of `max_len` may name parts of other spaces."""
        with carrying(self.registrations):
            codecs = codecs_for(spaces_by_agent, self.max_len, self.overflow, complete=all_agents)
        return {
            agent: Encoding(codec, self._is_flat(codec), self.validate, self.encoder, self.encoder_kwargs)
            for agent, codec in codecs.items()
        }

    def decoders(
        self, spaces_by_agent: Mapping[Any, Space], all_agents: bool = True
    ) -> dict[Any, ActionDecoder]:
        """For the agents whose actions RLlib cannot produce itself."""
        with carrying(self.registrations):
            ragged = {agent: space for agent, space in spaces_by_agent.items() if is_ragged(space)}
            codecs = codecs_for(ragged, self.action_max_len, keyword="action_max_len", complete=all_agents)
        return {agent: ActionDecoder(codec) for agent, codec in codecs.items()}

    def _is_flat(self, codec: Codec) -> bool:
        if self.layout != "auto":
            flat = self.layout == "flat"
        elif isinstance(codec.space, spaces.Box):
            flat = False  # a Box pads to itself
        else:
            flat = not any(isinstance(n, BoxNode) and n.is_image for n in root_of(codec).descendants())
        if self.use_lstm and not self.has_logged:
            self.has_logged = True
            level = logging.INFO if flat or codec.space.shape == codec.flat_space.shape else logging.WARNING
            logger.log(level, "use_lstm takes only a flat Box, so observations use the flat layout.")
        return flat or self.use_lstm

    def __deepcopy__(self, memo: dict[int, Any]) -> "Settings":
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Taken only now, so that `register_space` may also come after `use_spaces`.
        known = {
            cls: tuple(functions) for cls, functions in (current_registrations() | self.registrations).items()
        }
        return vars(self) | {"registrations": cloudpickle.dumps(known)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        known = cloudpickle.loads(state["registrations"])
        vars(self).update(
            state, registrations={cls: Registration(*functions) for cls, functions in known.items()}
        )

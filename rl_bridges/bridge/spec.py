"""Says in one value all about how an env meets a network."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any

import cloudpickle
from gymnasium import Space, spaces

from rl_bridges.bridge.acting.action_map import ActionMap, action_map_of
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.masking.outside import OutsideMasks
from rl_bridges.bridge.masking.packed_plan import PackedPlan, packed_plan_of
from rl_bridges.bridge.masking.sources import MASKS, OBSERVATIONS, MaskFunction, Source, with_functions
from rl_bridges.bridge.moving import moved, part_codec, with_roles
from rl_bridges.bridge.notes import note_on, noted
from rl_bridges.bridge.observing.frames import Frames
from rl_bridges.bridge.observing.measurements import Measurement, measurements_of
from rl_bridges.bridge.observing.previous import NOW
from rl_bridges.bridge.packed_box import PackedBox
from rl_bridges.nests import Keys
from rl_bridges.roles import Role
from rl_bridges.spaces.bounds import below
from rl_bridges.spaces.codec import Codec, all_bounds, is_shifted, marked, registrations_of
from rl_bridges.spaces.compare import diff_but_key_order
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.formats import FORMAT, require_format
from rl_bridges.spaces.registry import carrying

USE_SPACES, WRAPPER, POOL = "use_spaces", "wrapper", "pool"


@dataclass(frozen=True, eq=False)
class Spec:
    """Its fields are plain data, codecs, spaces, roles and the masks' functions. All else follows."""

    codec: Codec
    """It encodes what the network sees: frames once converted, and masks from `sources` once joined."""
    flat: bool
    actions: ActionMap = field(default_factory=lambda: ActionMap(spaces.Discrete(1)))
    validate: bool = False
    normalize: bool = False
    exact: Keys = ()
    """These top-level fields are never normalised."""
    shift: bool = False
    """It tells whether a Box that lies far from zero is stored as its distance from the low bound."""
    action_roles: Mapping[str, Role] = field(default_factory=dict)
    masks: Mapping[str, str] = field(default_factory=dict)
    """It maps a path of the action to that of its mask in the codec's space."""
    sources: tuple[str, ...] = ()
    """These are the places of the masks that come from outside the observation."""
    raw_frames: spaces.Box | None = None
    """It is a pool's own space, if that is converted to floats."""
    scale_actions: bool = False
    clip_actions: bool = False
    encoder: str | None = None
    encoder_kwargs: Mapping[str, Any] = field(default_factory=dict)
    made_by: str = USE_SPACES
    state: tuple[Codec, ...] = ()
    """Only a critic reads these parts. They follow the observation in the flat or the packed layout."""
    packed: bool = False
    previous: bool = False
    """It tells whether the previous action and reward join the observation, before any mask does."""
    mask_functions: Mapping[str, MaskFunction] = field(default_factory=dict)
    """It has the function of each such source, by the action's path."""

    def __post_init__(self) -> None:
        codec = marked(self.codec, [measurement.path for measurement in self.normalised], self.shift)
        state = tuple(marked(part, shifted=self.shift) for part in self.state)
        vars(self).update(codec=codec, state=state, shift=any(map(is_shifted, (codec, *state))))

    @cached_property
    def for_critic(self) -> "Spec":
        """Its codec reads the observation and the state together."""
        if not self.state:
            return self
        codecs = {"0": self.codec} | {f"1.{number}": part for number, part in enumerate(self.state)}
        space = spaces.Tuple([self.codec.space, spaces.Tuple([part.space for part in self.state])])
        with carrying({cls: own for one in codecs.values() for cls, own in registrations_of(one).items()}):
            bounds = {
                below(place, path): bound
                for place, one in codecs.items()
                for path, bound in all_bounds(one.space, one.max_len).items()
            }
            codec = moved(self.codec, space, partial(below, "0"), bounds)
        layout = {"flat": not self.packed, "packed": self.packed}
        return Spec(codec, normalize=self.normalize, shift=self.shift, encoder=self.encoder, **layout)  # type: ignore[arg-type]

    @property
    def state_measurements(self) -> list[Measurement]:
        found = measurements_of(self.for_critic.codec) if self.state else []
        return [one._replace(is_of_state=True) for one in found if one.keys[0] == 1]

    @cached_property
    def normalised(self) -> list[Measurement]:
        found = measurements_of(self.codec) if self.normalize else []
        return [one for one in found if not (one.keys and one.keys[0] in self.exact)]

    @cached_property
    def plan(self) -> ActionPlan | None:
        """It is None unless masks or roles limit the actions."""
        return self.any_plan if self.action_roles or self.masks else None

    @cached_property
    def any_plan(self) -> ActionPlan:
        return ActionPlan(self.codec, self.actions, self.action_roles, self.masks)

    @property
    def packed_plan(self) -> PackedPlan:
        return packed_plan_of(self.any_plan)

    @property
    def rules(self) -> Any:
        """Gives what two specs must share for one policy to follow both."""
        return self.plan and (self.actions.slotted.space, self.action_roles, self.masks)

    @cached_property
    def outside(self) -> OutsideMasks | None:
        space: Any = self.codec.space
        sources = with_functions(map(Source.parsed, self.sources), self.mask_functions)
        if not sources:
            return None
        return replace(
            OutsideMasks.of(space[OBSERVATIONS], sources, space[MASKS]),
            is_packed=self.packed,
            has_previous=self.previous,
        )

    @cached_property
    def frames(self) -> Frames | None:
        return None if self.raw_frames is None else Frames(self.raw_frames)

    @cached_property
    def raw_codec(self) -> Codec:
        """It encodes the observations before any mask has joined them."""
        return part_codec(self.codec, OBSERVATIONS) if self.sources else marked(self.codec)

    @cached_property
    def env_codec(self) -> Codec:
        """It encodes the env's own observations, without the previous step."""
        return part_codec(self.raw_codec, NOW) if self.previous else self.raw_codec

    def space(self) -> Space:
        """Gives the space of the encoded observations, with this spec as its note."""
        if self.packed:
            return noted(PackedBox(1 + len(self.state)), self)
        if not self.flat:
            return self.noting(self.codec.padded_space)
        flat = self.for_critic.codec.flat_space
        return noted((FlatBox if self.made_by == USE_SPACES else spaces.Box)(flat.low, flat.high), self)

    def noting(self, space: Space) -> Space:
        """Notes each field of a padded Dict too, so that a module can ask for its codec."""
        if isinstance(self.codec.space, spaces.Dict) and isinstance(space, spaces.Dict):
            space = spaces.Dict([(key, self._noting_field(key, part)) for key, part in space.items()])
        return noted(space, self)

    def _noting_field(self, key: Any, space: Space) -> Space:
        try:
            codec = part_codec(self.codec, key)
        except SpaceError:  # its roles need other fields
            codec = part_codec(with_roles(self.codec, {}), key)
        return replace(
            self,
            codec=codec,
            exact=(),
            action_roles={},
            masks={},
            sources=(),
            mask_functions={},
            previous=False,
        ).noting(space)

    def acting_in(self, action_space: Space) -> "Spec":
        """RLlib gives agents that see alike the first one's observation space, whatever their actions are."""
        if note_on(action_space) is self.actions:
            return self
        is_own = (
            note_on(action_space) is None
            and self.actions.changes_nothing
            and action_space == self.actions.space
        )
        return self if is_own else replace(self, actions=action_map_of(action_space))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Spec":
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {"format": FORMAT, **{one.name: getattr(self, one.name) for one in fields(self)}}
        functions = state.pop("mask_functions")  # these are often lambdas
        return state | ({"mask_functions": cloudpickle.dumps(functions)} if functions else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_format(state, "spec")
        vars(self).update({one.name: state[one.name] for one in fields(self) if one.name in state})
        pickled = state.get("mask_functions")
        vars(self).update(mask_functions=cloudpickle.loads(pickled) if pickled else {})


class FlatBox(spaces.Box):
    """RLlib gives agents with equal spaces the same module space, so equal size must not be enough."""

    def __eq__(self, other: object) -> bool:
        own, others = spec_of(self), spec_of(other)
        if not super().__eq__(other):
            return False
        if own is None or others is None or own.codec is others.codec:
            return True
        if own.rules != others.rules:
            return False
        return not diff_but_key_order(own.codec.padded_space, others.codec.padded_space)


def spec_of(observation_space: object, made_by: str = USE_SPACES) -> Spec | None:
    spec = note_on(observation_space)
    return spec if spec is not None and spec.made_by == made_by else None

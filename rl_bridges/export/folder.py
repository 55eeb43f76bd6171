"""Makes an exported policy's description from an interface, and back."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.bridge.free_sizes import Axis, FreeSizes, free_sizes
from rl_bridges.bridge.masking.outside import OutsideMasks
from rl_bridges.bridge.masking.sources import (
    FUNCTION,
    MASKS,
    OBSERVATIONS,
    ActionMask,
    Source,
    functions_of,
    sources_in,
    with_functions,
)
from rl_bridges.bridge.observing.places import all_places
from rl_bridges.bridge.spec import Spec
from rl_bridges.export import files
from rl_bridges.export.files import check_destination as check_destination
from rl_bridges.export.ports import Port, ports_of
from rl_bridges.export.spec_json import (
    SIDES,
    codec_from_json,
    codec_to_json,
    raw_codecs,
    spec_from_json,
    spec_to_json,
)
from rl_bridges.export.value_json import Json, array_from, numbers
from rl_bridges.nests import Keys
from rl_bridges.spaces.bounds import below
from rl_bridges.spaces.codec import Codec, root_of
from rl_bridges.spaces.errors import SpaceError

NOISE, NOISE_USED, SAMPLED, PROBABILITIES, VALUE = "noise", "noise_used", "sampled_", "probabilities", "value"


class Scoring(NamedTuple):
    """Describes the second model, which also samples and scores."""

    paths: tuple[str, ...]
    """These parts of the action have probabilities."""
    has_value: bool

    @property
    def names(self) -> list[str]:
        return [below(PROBABILITIES, path) for path in self.paths] + [VALUE] * self.has_value


@dataclass
class Interface:
    """Holds all that a caller needs to know to feed the model and to read its answer."""

    observations: Codec
    actions: Codec
    masks: Codec | None = None
    """It encodes the masks that come from outside the observation."""
    sources: tuple[Source, ...] = ()
    state: dict[str, np.ndarray] = field(default_factory=dict)
    """It has an episode's first recurrent state, by name."""
    validate: bool = False
    checks: dict[str, Any] = field(default_factory=dict)
    """It says by name what each input must hold. The manual's page on shipping lists the forms."""
    spec: Spec | None = None
    """The model holds all that it does. A served one has it only to check observations of other sizes."""
    has_free_axes: bool = False
    has_previous: bool = False
    scoring: Scoring | None = None

    @classmethod
    def of(cls, spec: Spec, first_state: dict[str, np.ndarray], has_free_axes: bool) -> "Interface":
        sources = spec.outside.sources if spec.outside else ()
        return cls(
            *raw_codecs(spec),
            sources,
            first_state,
            spec.validate,
            spec=spec,
            has_free_axes=has_free_axes,
            has_previous=spec.previous,
        )

    def following(self, action_mask: ActionMask) -> "Interface":
        """Gives it the functions among the `action_mask` of training, which no export can hold."""
        functions = functions_of(sources_in(action_mask).values())
        needed = sorted(source.name for source in self.sources if source.kind == FUNCTION)
        if needed and needed != sorted(functions):
            parts = "" if needed == [""] else f" for the action's parts {needed}"
            raise SpaceError(
                f"This policy's mask comes from a function{parts}, and an export holds no code. Pass the "
                "action_mask of training: ExportedPolicy(folder, action_mask=...)."
            )
        if functions and not needed:
            raise SpaceError("No mask of this policy comes from a function. Leave out action_mask.")
        spec = self.spec and replace(self.spec, mask_functions=functions)
        return replace(self, sources=with_functions(self.sources, functions), spec=spec) if needed else self

    @cached_property
    def observation_ports(self) -> list[Port]:
        return ports_of(self.observations, "obs", self._free_below((OBSERVATIONS,) * bool(self.masks)))

    @cached_property
    def mask_ports(self) -> list[Port]:
        return ports_of(self.masks, MASKS, self._free_below((MASKS,))) if self.masks else []

    @cached_property
    def action_ports(self) -> list[Port]:
        free = {}
        for rule in self.spec.packed_plan.rules if self.spec and self.has_free_axes else ():
            if (axis := Axis(rule.piece.item_lists[0].name)) in self.free.axes.values():
                free[rule.route] = axis
        return ports_of(self.actions, "action", free)

    @cached_property
    def free(self) -> FreeSizes:
        return free_sizes(self.spec) if self.spec and self.has_free_axes else FreeSizes({}, [])

    def _free_below(self, side: Keys) -> dict[Keys, Axis]:
        places = all_places(root_of(self.spec.codec)) if self.spec and self.has_free_axes else ()
        return {
            place.keys[len(side) :]: self.free.axes[place.node]
            for place in places
            if place.node in self.free.axes and place.keys[: len(side)] == side
        }

    @cached_property
    def outside(self) -> OutsideMasks | None:
        if not self.masks:
            return None
        outside = OutsideMasks.of(self.observations.space, self.sources, self.masks.space)
        return replace(outside, has_previous=self.has_previous)

    @property
    def input_names(self) -> list[str]:
        ports = self.observation_ports + self.mask_ports
        return [port.name for port in ports] + [f"state.{name}" for name in self.state]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.action_ports] + [f"next_state.{name}" for name in self.state]

    @property
    def all_input_names(self) -> list[str]:
        """Gives those of the second model, if there is one."""
        return self.input_names + [NOISE] * bool(self.scoring)

    @property
    def all_output_names(self) -> list[str]:
        sampled = [SAMPLED + port.name for port in self.action_ports]
        return self.output_names + ([*sampled, NOISE_USED, *self.scoring.names] if self.scoring else [])


def description_of(interface: Interface) -> Json:
    """Raises a `SpaceError` if the spaces would not come back from it as they are."""
    codecs = interface.observations, interface.actions, interface.masks
    return {
        **(
            spec_to_json(interface.spec)
            if interface.spec
            else {side: codec and codec_to_json(codec) for side, codec in zip(SIDES, codecs, strict=True)}
        ),
        "mask_sources": [source.stored for source in interface.sources],
        "free_axes": interface.has_free_axes,
        "previous": interface.has_previous,
        "validate": interface.validate,
        "inputs": [_described_port(p, interface) for p in interface.observation_ports + interface.mask_ports],
        "outputs": [_described_port(port, interface) for port in interface.action_ports],
        "state": [_described_state(name, first) for name, first in interface.state.items()],
        "scores": interface.scoring
        and {PROBABILITIES: interface.scoring.paths, VALUE: interface.scoring.has_value},
    }


def write(folder: Path, interface: Interface, models: dict[str, bytes]) -> None:
    files.store(folder, description_of(interface), models)


def interface_from(description: Json) -> Interface:
    observations: Any
    actions: Any
    observations, actions, masks = (codec_from_json(description[side]) for side in SIDES)
    return Interface(
        observations,
        actions,
        masks,
        tuple(Source.parsed(text) for text in description["mask_sources"]),
        {
            one["name"]: array_from(one["first"], one | {"shape": one["shape"][1:]})
            for one in description["state"]
        },
        description["validate"],
        {one["name"]: one["check"] for one in description["inputs"] if "check" in one},
        spec_from_json(description) if description.get("free_axes") else None,
        description.get("free_axes", False),
        description.get("previous", False),
        Scoring(tuple(own[PROBABILITIES]), own[VALUE]) if (own := description.get("scores")) else None,
    )


def _described_port(port: Port, interface: Interface) -> Json:
    check = {"check": interface.checks[port.name]} if port.name in interface.checks else {}
    return {
        "name": port.name,
        "dtype": port.dtype.name,
        "shape": ["batch", *(str(axis) if axis else size for size, axis in port.sizes())],
        "holds": port.meaning,
    } | check


def _described_state(name: str, first: np.ndarray) -> Json:
    ends = {"input": f"state.{name}", "output": f"next_state.{name}"}
    return {
        "name": name,
        **ends,
        "dtype": first.dtype.name,
        "shape": ["batch", *first.shape],
        "first": numbers(first),
    }

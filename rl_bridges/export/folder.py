"""What an exported policy's description says, and how it is made from an interface and back."""

import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from rl_bridges.bridge.masking.sources import MASKS, OutsideMasks, Source
from rl_bridges.export import files
from rl_bridges.export.files import check_destination as check_destination
from rl_bridges.export.ports import Port, ports_of
from rl_bridges.export.space_json import described, space_from
from rl_bridges.export.value_json import Json, array_from, numbers
from rl_bridges.spaces.codec import Codec, all_bounds, registrations_of, root_of
from rl_bridges.spaces.nodes.converted import RegisteredNode
from rl_bridges.spaces.registry import carrying
from rl_bridges.upgrade import export_1

_SIDES = "observation", "action", MASKS


@dataclass
class Interface:
    """All that a caller needs to know to feed the model and to read its answer."""

    observations: Codec
    actions: Codec
    masks: Codec | None = None
    """Of those that come from outside the observation."""
    sources: tuple[Source, ...] = ()
    state: dict[str, np.ndarray] = field(default_factory=dict)
    """By name, one episode's first recurrent state."""
    validate: bool = False
    checks: dict[str, Any] = field(default_factory=dict)
    """By name of an input, what it must hold. The manual's page on shipping lists the forms."""

    @cached_property
    def observation_ports(self) -> list[Port]:
        return ports_of(self.observations, "obs")

    @cached_property
    def mask_ports(self) -> list[Port]:
        return ports_of(self.masks, MASKS) if self.masks else []

    @cached_property
    def action_ports(self) -> list[Port]:
        return ports_of(self.actions, "action")

    @cached_property
    def outside(self) -> OutsideMasks | None:
        if not self.masks:
            return None
        return OutsideMasks.of(self.observations.space, self.sources, self.masks.space)

    @property
    def input_names(self) -> list[str]:
        ports = self.observation_ports + self.mask_ports
        return [port.name for port in ports] + [f"state.{name}" for name in self.state]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.action_ports] + [f"next_state.{name}" for name in self.state]


def description_of(interface: Interface) -> Json:
    """Raises a `SpaceError` if the spaces would not come back from it as they are."""
    codecs = interface.observations, interface.actions, interface.masks
    return {
        **{side: codec and _described_codec(codec) for side, codec in zip(_SIDES, codecs, strict=True)},
        "mask_sources": list(map(str, interface.sources)),
        "validate": interface.validate,
        "inputs": [_described_port(p, interface) for p in interface.observation_ports + interface.mask_ports],
        "outputs": [_described_port(port, interface) for port in interface.action_ports],
        "state": [_described_state(name, first) for name, first in interface.state.items()],
    }


def write(folder: Path, interface: Interface, model: bytes) -> None:
    files.store(folder, description_of(interface), model)


def read(folder: Path) -> tuple[Interface, bytes]:
    description, model = files.load(folder.expanduser())
    export_1.refuse_pickle(folder.expanduser(), description)
    observations: Any
    actions: Any
    observations, actions, masks = (_codec_from(description[side]) for side in _SIDES)
    interface = Interface(
        observations,
        actions,
        masks,
        tuple(Source(*text.split(".", 1)) for text in description["mask_sources"]),
        {
            one["name"]: array_from(one["first"], one | {"shape": one["shape"][1:]})
            for one in description["state"]
        },
        description["validate"],
        {one["name"]: one["check"] for one in description["inputs"] if "check" in one},
    )
    return interface, model


def upgrade(old: str | os.PathLike[str], new: str | os.PathLike[str]) -> list[str]:
    """Writes the export `old` in today's format into the new folder `new`. This runs its pickle, if any.

    Returns the names of the classes that were in the pickle, which serving must now register.
    """
    old, new = Path(old).expanduser(), Path(new).expanduser()
    if not (old / files.DESCRIPTION).is_file():
        found = "is no such folder" if old.exists() else "does not exist"
        raise ValueError(f"Only a folder from export_policy can be upgraded, and {old} {found}.")
    if new.resolve().is_relative_to(old.resolve()) or (
        new.exists() and (new.is_file() or any(new.iterdir()))
    ):
        raise FileExistsError(f"NEW: expected a new or empty folder outside {old}, found {new}")
    check_destination(new)
    description, model = files.load(old)
    names: set[str] = set()
    if description["version"] == export_1.VERSION:
        if export_1.has_pickle(description):
            codecs = export_1.run_pickle(old, description)
        else:
            codecs = {side: _codec_from(description[side]) for side in _SIDES}
        description |= {side: codec and _described_codec(codec) for side, codec in codecs.items()}
        nodes = [node for codec in codecs.values() if codec for node in root_of(codec).descendants()]
        names = {type(node.space).__name__ for node in nodes if isinstance(node, RegisteredNode)}
    files.store(new, description | {"version": files.VERSION}, model)
    return sorted(names)


def _described_codec(codec: Codec) -> Json:
    with carrying(registrations_of(codec)):
        bounds, space = all_bounds(codec.space, codec.max_len), described(root_of(codec))
        one = {"space": space, "max_len": bounds, "overflow": codec.overflow}
        _codec_from(json.loads(json.dumps(one)))  # so that a fault shows now, and not when serving
    return one


def _codec_from(one: Json | None) -> Codec | None:
    return None if one is None else Codec(space_from(one["space"]), one["max_len"], one["overflow"])


def _described_port(port: Port, interface: Interface) -> Json:
    check = {"check": interface.checks[port.name]} if port.name in interface.checks else {}
    return {
        "name": port.name,
        "dtype": port.dtype.name,
        "shape": ["batch", *port.shape],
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

"""What an exported policy's folder holds, and how it is written and read."""

import hashlib
import io
import json
import os
import pickle
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from rl_bridges.bridge.mask_sources import MASKS, OutsideMasks, Source
from rl_bridges.export.ports import Port, ports_of
from rl_bridges.export.space_json import Json, array_from, described, needs_a_pickle, numbers, space_from
from rl_bridges.spaces.codec import Codec, all_bounds, registrations_of, root_of
from rl_bridges.spaces.registry import Registration, carrying

FORMAT, VERSION = "rl-bridges policy", 1
DESCRIPTION, MODEL, CODECS = "policy.json", "policy.onnx", "spaces.pkl"
_CHECKSUM = "checksum"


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
    checks: dict[str, str] = field(default_factory=dict)
    """By name of an input: "flags" if it must hold zeros and ones, "bounds" if it must lie within those."""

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


def check_destination(folder: str | os.PathLike[str]) -> Path:
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. A policy is exported into a folder.")
    return path


def write(folder: Path, interface: Interface, model: bytes) -> None:
    codecs = {"observation": interface.observations, "action": interface.actions, MASKS: interface.masks}
    files = {MODEL: model}
    if any(needs_a_pickle(root_of(codec)) for codec in codecs.values() if codec):
        files[CODECS] = _pickled(codecs)
    description = {
        "format": FORMAT,
        "version": VERSION,
        **{name: codec and _described_codec(codec) for name, codec in codecs.items()},
        "mask_sources": list(map(str, interface.sources)),
        "validate": interface.validate,
        "inputs": [_described_port(p, interface) for p in interface.observation_ports + interface.mask_ports],
        "outputs": [_described_port(port, interface) for port in interface.action_ports],
        "state": [_described_state(name, first) for name, first in interface.state.items()],
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    }
    files[DESCRIPTION] = f"{_readable(description | {_CHECKSUM: _checksum(description)})}\n".encode()
    folder.mkdir(parents=True, exist_ok=True)
    # All are whole before any replaces an earlier export's.
    for name, content in files.items():
        (folder / f".{name}.new").write_bytes(content)
    for name in files:
        (folder / f".{name}.new").replace(folder / name)
    if CODECS not in files:
        (folder / CODECS).unlink(missing_ok=True)


def read(folder: Path) -> tuple[Interface, bytes]:
    description = _description_in(folder)
    files = {}
    for name in [MODEL, CODECS] if CODECS in description["sha256"] else [MODEL]:
        if not (folder / name).is_file():
            raise _damaged(folder, f"{name} is missing")
        files[name] = (folder / name).read_bytes()
        if hashlib.sha256(files[name]).hexdigest() != description["sha256"][name]:
            raise _damaged(folder, f"{name} is not the file that {DESCRIPTION} describes")
    codecs: dict[str, Any]
    if CODECS in files:
        try:
            codecs = {name: _unpickled(recipe) for name, recipe in pickle.loads(files[CODECS]).items()}
        except ImportError as error:
            error.add_note("It defines a class of this policy's spaces, so serving needs it.")
            raise
    else:
        codecs = {name: _codec_from(description[name]) for name in ("observation", "action", MASKS)}
    interface = Interface(
        codecs["observation"],
        codecs["action"],
        codecs[MASKS],
        tuple(Source(*text.split(".", 1)) for text in description["mask_sources"]),
        {
            one["name"]: array_from(one["first"], one | {"shape": one["shape"][1:]})
            for one in description["state"]
        },
        description["validate"],
        {one["name"]: one["check"] for one in description["inputs"] if "check" in one},
    )
    return interface, files[MODEL]


def _description_in(folder: Path) -> Json:
    if not (folder / DESCRIPTION).is_file():
        raise FileNotFoundError(f"{folder} is no folder from export_policy: it has no {DESCRIPTION}.")
    try:
        description = json.loads((folder / DESCRIPTION).read_bytes())
    except ValueError as error:
        raise _damaged(folder, f"{DESCRIPTION} is not JSON ({error})") from None
    is_ours = isinstance(description, dict) and description.get("format") == FORMAT
    if not (is_ours and isinstance(description.get("version"), int)):
        raise _damaged(folder, f"{DESCRIPTION} does not name its format and version")
    if description["version"] > VERSION:
        raise ValueError(
            f"The policy in {folder} has format version {description['version']}, from a newer rl-bridges. "
            "Upgrade it."
        )
    if description.pop(_CHECKSUM, None) != _checksum(description):
        raise _damaged(folder, f"{DESCRIPTION} has been changed since the export")
    return description


def _damaged(folder: Path, reason: str) -> ValueError:
    return ValueError(f"The policy in {folder} is damaged: {reason}. Copy or export it again.")


def _checksum(description: Json) -> str:
    """Of the content, so that spacing and line endings may change."""
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


class _WithoutGenerators(cloudpickle.Pickler):
    """A space holds one once it has been sampled, and NumPy 1 cannot open those of NumPy 2."""

    def reducer_override(self, obj: Any) -> Any:
        return (type(None), ()) if isinstance(obj, np.random.Generator) else super().reducer_override(obj)


def _pickled(codecs: dict[str, Codec | None]) -> bytes:
    recipes = {
        name: one
        and (one.space, one.max_len, one.overflow, {c: tuple(r) for c, r in registrations_of(one).items()})
        for name, one in codecs.items()
    }
    # With protocol 5, the arrays of NumPy 2 name a module that NumPy 1 lacks.
    _WithoutGenerators(file := io.BytesIO(), protocol=4).dump(recipes)
    return file.getvalue()


def _unpickled(recipe: tuple[Any, ...] | None) -> Codec | None:
    if recipe is None:
        return None
    *arguments, registrations = recipe
    with carrying({cls: Registration(*functions) for cls, functions in registrations.items()}):
        return Codec(*arguments)


def _described_codec(codec: Codec) -> Json:
    with carrying(registrations_of(codec)):
        bounds = all_bounds(codec.space, codec.max_len)
    return {"space": described(root_of(codec)), "max_len": bounds, "overflow": codec.overflow}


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


def _readable(value: Any, indent: str = "") -> str:
    """JSON in which whatever fits a line, and any list of numbers, takes one."""
    line, inner = json.dumps(value, ensure_ascii=False, allow_nan=False), f"{indent}  "
    if len(line) <= 100 or not isinstance(value, dict | list):
        return line
    if isinstance(value, dict):
        entries = (f"{inner}{json.dumps(key)}: {_readable(part, inner)}" for key, part in value.items())
        return "{\n" + ",\n".join(entries) + f"\n{indent}}}"
    if not any(isinstance(part, dict) for part in value):
        return line
    return "[\n" + ",\n".join(inner + _readable(part, inner) for part in value) + f"\n{indent}]"

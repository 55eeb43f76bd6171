"""Reads exports of format version 1, which release 0.2 wrote.

They differ from today's in two ways. Their checksum depends on how numbers are spelled. And a space of the
user's own class, or a Dict key that is neither a string nor an integer, is in a pickle.
"""

import hashlib
import json
import shlex
from collections.abc import Iterator
from itertools import chain, combinations, islice
from pathlib import Path
from typing import Any

import numpy as np

from rl_bridges.export import files
from rl_bridges.export.folder import Interface, interface_from
from rl_bridges.export.registered import how_to_register
from rl_bridges.export.spec_json import SIDES, codec_from_json, codec_to_json
from rl_bridges.spaces.codec import Codec, root_of
from rl_bridges.spaces.nodes.converted import RegisteredNode
from rl_bridges.spaces.registry import Registration, carrying
from rl_bridges.upgrade.pickles import loads

Json = dict[str, Any]

VERSION = 1
_PICKLE = "spaces.pkl"
_MOST_HASHED_CHARACTERS = 20_000_000


def read_export(folder: Path) -> tuple[Interface, dict[str, bytes]]:
    """Reads an export of any version, unless that would run a pickle."""
    description, models = files.load(folder := folder.expanduser(), _as_written)
    if _PICKLE in description["sha256"]:
        raise ValueError(
            f"The policy in {folder} keeps its spaces in {_PICKLE}, and opening a pickle runs code. "
            f"If you trust it, convert it once:\n    rl-bridges upgrade {shlex.quote(str(folder))} NEW"
        )
    return interface_from(description), models


def upgrade_export(old: Path, new: Path) -> list[str]:
    """Returns advice on the classes that were in the pickle, which serving must now register."""
    files.check_destination(new)
    description, models = files.load(old, _as_written)
    names: set[str] = set()
    if description["version"] == VERSION:
        if _PICKLE in description["sha256"]:
            codecs = _run_pickle(old, description)
        else:
            codecs = {side: codec_from_json(description[side]) for side in SIDES}
        description |= {side: codec and codec_to_json(codec) for side, codec in codecs.items()}
        nodes = [node for codec in codecs.values() if codec for node in root_of(codec).descendants()]
        names = {type(node.space).__name__ for node in nodes if isinstance(node, RegisteredNode)}
    files.store(new, description | {"version": files.VERSION}, models)
    return [how_to_register(name) for name in sorted(names)]


def _as_written(content: bytes) -> Json | None:
    """Returns the description with its numbers spelled so that the checksum fits, or else None."""
    description = json.loads(content)
    checksum = description.pop("checksum", None)
    if _checksum(description) == checksum:
        return description
    description = json.loads(content, parse_int=_number, parse_float=_number)
    description.pop("checksum", None)
    try:
        doubts = [(one, other) for one in _arrays_in(description) for other in _restore_numbers(one)]
    except (TypeError, ValueError, OverflowError):
        return None
    choices = chain.from_iterable(combinations(doubts, count) for count in range(len(doubts) + 1))
    for chosen in islice(choices, 1 + _MOST_HASHED_CHARACTERS // len(content)):
        usual = [(one, dict(one)) for one, _ in chosen]
        for one, other in chosen:
            one.update(other)
        if _checksum(description) == checksum:
            return description
        for one, before in usual:
            one.update(before)
    return None


def _checksum(description: Json) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


def _number(text: str) -> float:
    """Reads a whole number as an integer, unless it is a zero with a sign."""
    number = float(text)
    if not number.is_integer() or repr(number) == "-0.0":
        return number
    return int(text) if text.lstrip("-").isdecimal() else int(number)


def _arrays_in(value: Any) -> Iterator[Json]:
    if isinstance(value, dict) and "dtype" in value:
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(part)


def _restore_numbers(one: Json) -> list[Json]:
    """Gives the numbers their dtype's usual spelling, and returns the other ones that they may have had."""
    others: list[Json] = []
    for key in (key for key in ("low", "high", "first") if key in one):
        dtype: Any = np.dtype(one["dtype"])
        if dtype.kind == "f":
            one[key] = _mapped(float, one[key])
            # JavaScript drops the sign of a zero, which low bounds get when they negate the high ones.
            negative = _mapped(lambda number: number or -0.0, one[key])
            others += [{key: negative}] if key == "low" and repr(negative) != repr(one[key]) else []
        elif dtype.kind in "iu":
            # A tool that reads all numbers as floats rounds the ends of int64.
            ends = {float(end): end for end in (np.iinfo(dtype).min, np.iinfo(dtype).max)}
            one[key] = _mapped(lambda number, ends=ends: ends.get(float(number), number), one[key])
    if (one.get("low"), one.get("high")) == (0, 1) and isinstance(one["low"], float):
        others.append({"low": 0, "high": 1})  # as for RLlib's Simplex
    return others


def _mapped(function: Any, numbers: Any) -> Any:
    if isinstance(numbers, list):
        return [_mapped(function, part) for part in numbers]
    return numbers if isinstance(numbers, str) else function(numbers)


def _run_pickle(folder: Path, description: Json) -> dict[str, Codec | None]:
    """Returns the codecs under their keys in the description. This runs whatever code the pickle holds."""
    path = folder / _PICKLE
    if not path.is_file() or files.digest_of(path.read_bytes()) != description["sha256"][_PICKLE]:
        raise ValueError(
            f"The policy in {folder} is damaged: {_PICKLE} is missing or changed. Copy it again."
        )
    try:
        recipes = loads(path.read_bytes())
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"{folder / _PICKLE} needs the code of the policy's spaces: {error}. "
            "Upgrade it where that can be imported."
        ) from error
    return {name: recipe and _codec_from(*recipe) for name, recipe in recipes.items()}


def _codec_from(space: Any, max_len: Any, overflow: str, registrations: dict[type, Any]) -> Codec:
    with carrying({cls: Registration(*functions) for cls, functions in registrations.items()}):
        return Codec(space, max_len, overflow)

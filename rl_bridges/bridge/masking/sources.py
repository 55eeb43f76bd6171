"""Finds the masks that `action_mask=` names, and joins those from outside to the observation."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.bridge.acting.pieces import plain_path
from rl_bridges.bridge.masking.forms import split_reading
from rl_bridges.bridge.observing.places import places_in
from rl_bridges.nests import part_at, with_part
from rl_bridges.spaces.bounds import MOST_ITEMS, below
from rl_bridges.spaces.errors import SpaceError, brief
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode

ActionMask = str | Mapping[Any, str] | bool | None

USUAL_KEYS = ("action_mask", "action_masks", "legal_action_mask", "avail_actions")
USUAL_METHODS = ("action_masks", "action_mask")
MASKS, OBSERVATIONS = "action_mask", "observations"
"""These are the keys of an observation that masks have joined, as in RLlib's own masking module."""


class Source(NamedTuple):
    kind: str
    """It is "obs", "info" or "env"."""
    name: str
    reading: str = ""

    @classmethod
    def parsed(cls, text: str) -> "Source":
        kind, _, name = text.partition(".")
        return cls(kind, *split_reading(name))

    def __str__(self) -> str:
        return f"{self.kind}.{self.name}"

    def read_at(self, path: str) -> str:
        """Tells how an ActionPlan is told of this mask, once it lies at `path` of the observation."""
        return f"{path}:{self.reading}" if self.reading else path


class Probe(NamedTuple):
    """Shows what an env's spaces do not."""

    first_info: Callable[[], Mapping[str, Any]]
    """It gives the first reset's info, and leaves the env's episodes as they would have been."""
    method: Callable[[str], Callable[[], Any] | None]


def joined_path(path: str) -> str:
    """Tells where a part of the raw observation lies once masks have joined it."""
    return below(OBSERVATIONS, path)


def method_of(env: Any, name: str) -> Callable[..., Any] | None:
    """Gives the method of the outermost wrapper that has it. Wrappers do not pass methods on."""
    while env is not None:
        if callable(getattr(type(env), name, None) or vars(env).get(name)):
            return getattr(env, name)
        env = vars(env).get("env")
    return None


def method_for_agent(method: Any, agent: Any) -> Callable[[], Any]:
    """A multi-agent env's method either takes the agent, or gives a dict by agent."""
    if inspect.signature(method).parameters:
        return partial(method, agent)
    return lambda: masks[agent] if isinstance(masks := method(), dict) and agent in masks else masks


def needs_no_argument(method: Callable[..., Any] | None) -> bool:
    """Gymnasium's Taxi has an `action_mask(state)`, which does not give the present mask."""
    if method is None:
        return False
    try:
        inspect.signature(method).bind()
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # compiled code may have no signature
    return True


def sources_in(action_mask: object) -> dict[str, Source]:
    """Gives the sources by path of the action. True, False and None name none."""
    if action_mask is None or isinstance(action_mask, bool):
        return {}
    sources = {}
    for path, text in action_mask.items() if isinstance(action_mask, Mapping) else [("", action_mask)]:
        source = Source.parsed(text if isinstance(text, str) else "")
        if source.kind not in ("obs", "info", "env") or not source.name:
            raise ValueError(
                'action_mask: expected "obs.PATH", "info.KEY", "env.METHOD", a dict of these by the '
                f"action's paths, or True; found {text!r}"
            )
        sources[plain_path(path)] = source
    return sources


def usual_path(root: Node) -> str | None:
    """Gives the outermost part of an observation that looks like a mask and has a mask's name."""
    places = places_in(root)
    found = [
        place
        for place in places.values()
        if place.keys
        and not place.lists
        and (place.keys[-1] in USUAL_KEYS or (place.path == "mask" and "obs" in places))
        and (place.may_be_flags() or isinstance(place.node, RecordNode | ListNode))
    ]
    return min(found, key=lambda place: len(place.keys)).path if found else None


def usual_source(root: Node, probe: Probe | None) -> Source | None:
    if path := usual_path(root):
        return Source("obs", path)
    if probe is None:
        return None
    if method := next(filter(probe.method, USUAL_METHODS), None):
        return Source("env", method)
    return usual_source_in(probe.first_info())


def usual_source_in(info: Any) -> Source | None:
    sources = (Source("info", key) for key in USUAL_KEYS)
    return next((source for source in sources if in_info(info, source) is not None), None)


def in_info(info: Any, source: Source) -> Any:
    """Gives the mask, or None if it is not there. When serving, a method's result comes in the info too."""
    for name in [source.name, *(USUAL_KEYS if source.kind == "env" else ())]:
        value = info
        for key in [name] if hasattr(info, "keys") and name in info else name.split("."):
            value = value[key] if hasattr(value, "keys") and key in value else None
        if value is not None:
            return value
    return None


@dataclass(frozen=True)
class OutsideMasks:
    """Makes `{"action_mask": masks, "observations": raw}` of a raw observation.

    So every later stage, from buffers to Q targets, has each step's own mask.
    """

    raw_space: Space
    sources: tuple[Source, ...]
    mask_spaces: tuple[Space, ...]
    is_packed: bool = False
    is_any_size: bool = False
    """If so, the plan checks a mask's length, which follows the number of items."""

    @property
    def space(self) -> Space:
        masks = self._together(list(self.mask_spaces))
        masks = spaces.Dict(masks) if type(masks) is dict else masks
        return spaces.Dict({MASKS: masks, OBSERVATIONS: self.raw_space})

    @classmethod
    def of(cls, raw_space: Space, sources: tuple[Source, ...], masks: Any) -> "OutsideMasks":
        """`masks` is the space of all masks together."""
        each = [masks] if len(sources) == 1 else [masks[str(i)] for i in range(len(sources))]
        return cls(raw_space, sources, tuple(each))

    def as_probe(self) -> Probe:
        """Stands in for the env that these masks came from."""
        masks: dict[str, dict[str, Any]] = {"info": {}, "env": {}}
        for source, space in zip(self.sources, self.mask_spaces, strict=True):
            masks[source.kind][source.name] = _all_legal(space)
        return Probe(
            lambda: masks["info"], {name: partial(masks["env"].get, name) for name in masks["env"]}.get
        )

    def path_of(self, source: Source) -> str:
        return MASKS if len(self.sources) == 1 else f"{MASKS}.{self.sources.index(source)}"

    def with_masks(
        self, observation: Any, info: Any, call: Any = None, has_ended: bool = False
    ) -> dict[str, Any]:
        """`call(name)` calls a method of the env. An episode's last step may lack its mask."""
        return {MASKS: self.read(info, call, has_ended), OBSERVATIONS: observation}

    def read(self, info: Any, call: Any = None, has_ended: bool = False) -> Any:
        masks = []
        for source, space in zip(self.sources, self.mask_spaces, strict=True):
            value = call(source.name) if call and source.kind == "env" else in_info(info, source)
            if value is None and not has_ended:
                raise _missing(source, info, call)
            masks.append(
                _all_legal(space) if value is None else _checked(value, space, source, self.is_any_size)
            )
        return self._together(masks)

    def read_stacked(self, infos: Mapping[str, Any], count: int, ended: Any = None, call: Any = None) -> Any:
        """Does the same for a vector env, whose infos are stacked. `call` gives one result for each env."""
        stacked = [call(s.name) if call and s.kind == "env" else in_info(infos, s) for s in self.sources]
        present = [infos.get(f"_{source.name}", np.True_) for source in self.sources]
        if all(
            isinstance(space, spaces.Box) and getattr(masks, "shape", None) == (count, *space.shape)
            for masks, space in zip(stacked, self.mask_spaces, strict=True)
        ) and all(map(np.all, present)):
            return self._together([masks.astype(np.float32) for masks in stacked])
        rows = []
        for row in range(count):
            info = {
                source.name: row_of_infos(masks, row)
                for source, masks, has in zip(self.sources, stacked, present, strict=True)
                if masks is not None and np.broadcast_to(has, count)[row]
            }
            rows.append(self.read(info or dict.fromkeys(infos), has_ended=ended is not None and ended[row]))
        return self.stack(rows)

    def with_fixed_shapes(self, info: dict[str, Any]) -> dict[str, Any]:
        """Copies the info so that a buffer can store it: masks of varying length are filled up with zeros.

        In the packed layout they are left out, since they would cost what the padding does.
        """
        for source, space in zip(self.sources, self.mask_spaces, strict=True):
            value = in_info(info, source) if source.kind == "info" else None
            if value is not None and not isinstance(space, spaces.Box):
                keys = (source.name,) if source.name in info else tuple(source.name.split("."))
                if self.is_packed or self.is_any_size:
                    holder = {key: part for key, part in part_at(info, keys[:-1]).items() if key != keys[-1]}
                    info = with_part(info, keys[:-1], holder)
                else:
                    info = with_part(info, keys, _filled_up(value, space))
        return info

    def stack(self, rows: list[Any]) -> Any:
        return _stacked(rows)

    def _together(self, masks: list[Any]) -> Any:
        return masks[0] if len(masks) == 1 else {str(number): mask for number, mask in enumerate(masks)}


def _stacked(rows: list[Any]) -> Any:
    return {key: _stacked([row[key] for row in rows]) for key in rows[0]} if type(rows[0]) is dict else rows


def row_of_infos(infos: Any, row: int) -> Any:
    if isinstance(infos, dict):
        return {key: row_of_infos(part, row) for key, part in infos.items() if not str(key).startswith("_")}
    return infos[row]


def fields_of(value: Any) -> dict[str, Any] | None:
    """Splits a mask that has a field for each part of the action, as Gymnasium's `sample(mask=...)` takes."""
    if hasattr(value, "keys"):
        return {str(key): value[key] for key in value.keys() if value[key] is not None}  # noqa: SIM118
    is_vectors = isinstance(value, tuple | list) and value and all(np.ndim(part) == 1 for part in value)
    if is_vectors and (isinstance(value, tuple) or len(set(map(len, value))) > 1):
        return {str(number): part for number, part in enumerate(value)}
    return None


def _checked(value: Any, space: Any, source: Source, is_any_size: bool) -> Any:
    if isinstance(space, spaces.Dict):
        fields = fields_of(value) or {}
        if fields.keys() != space.keys():
            raise SpaceError(f"The mask at {source}: expected masks for {list(space)}, found {brief(value)}")
        return {key: _checked(fields[key], part, source, is_any_size) for key, part in space.items()}
    try:
        array = np.array(value, np.float32)
    except (TypeError, ValueError):
        raise SpaceError(f"The mask at {source}: expected zeros and ones, found {brief(value)}") from None
    if isinstance(space, spaces.Box):
        expected = space.shape
        fits = array.ndim == len(expected) and array.shape[is_any_size:] == expected[is_any_size:]
    else:
        row, most = space.feature_space.shape, getattr(space, "max_len", MOST_ITEMS)
        array = array.reshape(0, *row) if array.shape == (0,) else array
        fits = array.ndim > 0 and array.shape[1:] == row and (is_any_size or len(array) <= most)
        expected = (most, *row)
    if not fits:
        raise SpaceError(f"The mask at {source}: expected shape {expected}, found {array.shape}")
    return array


def _filled_up(value: Any, space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _filled_up(part, space[key]) for key, part in (fields_of(value) or {}).items()}
    full = np.zeros(_all_legal(space).shape, bool)
    if len(value):
        full[: len(value)] = value
    return full


def _all_legal(space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _all_legal(part) for key, part in space.items()}
    if isinstance(space, spaces.Box):
        return np.ones(space.shape, np.float32)
    return np.ones((getattr(space, "max_len", 1), *space.feature_space.shape), np.float32)


def _missing(source: Source, info: Any, call: Any) -> SpaceError:
    if source.kind == "env":
        advice = "it returned None" if call else f"pass its result as info={{{source.name!r}: ...}}"
        return SpaceError(f"The mask comes from {source}(): {advice}.")
    found = f"an info with {list(info.keys())}" if hasattr(info, "keys") else "no info"
    return SpaceError(f"The mask is at {source}, at reset and after each step. Found {found}.")

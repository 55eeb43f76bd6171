"""Reads the masks that lie outside the observation, and joins them to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.bridge.masking.forms import LIST, SHORT
from rl_bridges.bridge.masking.sources import (
    FUNCTION,
    MASKS,
    OBSERVATIONS,
    Probe,
    Source,
    in_info,
    row_of_infos,
)
from rl_bridges.bridge.observing.previous import NOW
from rl_bridges.nests import part_at, with_part
from rl_bridges.spaces.bounds import MOST_ITEMS
from rl_bridges.spaces.errors import SpaceError, brief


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
    has_previous: bool = False
    """If so, the env's own observation, which a function gets, lies under NOW."""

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

    @property
    def has_functions(self) -> bool:
        return any(source.kind == FUNCTION for source in self.sources)

    def as_probe(self) -> Probe:
        """Stands in for the env that these masks came from."""
        masks: dict[str, dict[str, Any]] = {"info": {}, "env": {}, FUNCTION: {}}
        for source, space in zip(self.sources, self.mask_spaces, strict=True):
            masks[source.kind][source.name] = _all_legal(space)
        methods = {name: partial(masks["env"].get, name) for name in masks["env"]}
        return Probe(lambda: masks["info"], methods.get, known=masks[FUNCTION])

    def path_of(self, source: Source) -> str:
        return MASKS if len(self.sources) == 1 else f"{MASKS}.{self.sources.index(source)}"

    def with_masks(
        self, observation: Any, info: Any, call: Any = None, has_ended: bool = False
    ) -> dict[str, Any]:
        return {MASKS: self.read(observation, info, call, has_ended), OBSERVATIONS: observation}

    def read(self, observation: Any, info: Any, call: Any = None, has_ended: bool = False) -> Any:
        """`call(name)` calls a method of the env. An episode's last step may lack its mask."""
        masks = []
        for source, space in zip(self.sources, self.mask_spaces, strict=True):
            if source.function:
                value = result_of(
                    source,
                    observation[NOW] if self.has_previous else observation,
                    {} if info is None else info,
                )
            else:
                value = call(source.name) if call and source.kind == "env" else in_info(info, source)
            if value is None and not has_ended:
                raise _missing(source, info, call)
            if value is None:
                masks.append(_all_legal(space))
            else:
                convert = _from_list if source.reading == LIST else _checked
                masks.append(convert(value, space, source, self.is_any_size))
        return self._together(masks)

    def read_rows(self, observations: Any, infos: Any, ended: Any = None) -> Any:
        """Does the same for a batch. `infos` is a list, a vector env's dict of arrays, or None."""
        if isinstance(infos, Mapping):
            return self.read_stacked(observations, infos, len(observations), ended)
        if infos is not None and len(infos) != len(observations):
            raise ValueError(
                f"infos: expected one for each of {len(observations)} observations, found {len(infos)}"
            )
        rows = zip(
            observations if self.has_functions else range(len(observations)),
            repeat(None) if infos is None else infos,
            repeat(False) if ended is None else ended,
            strict=False,
        )
        return self.stack([self.read(observation, info, None, end) for observation, info, end in rows])

    def read_stacked(
        self, observations: Any, infos: Mapping[str, Any], count: int, ended: Any = None, call: Any = None
    ) -> Any:
        """Takes a vector env's infos. `call` gives one result for each env.

        Only functions read `observations`, which is a column.
        """
        stacked: list[Any] = [
            None if s.function else call(s.name) if call and s.kind == "env" else in_info(infos, s)
            for s in self.sources
        ]
        present = [infos.get(f"_{source.name}", np.True_) for source in self.sources]
        if all(
            isinstance(space, spaces.Box)
            and getattr(masks, "shape", None) == (count, *space.shape)
            and source.reading != LIST
            for masks, space, source in zip(stacked, self.mask_spaces, self.sources, strict=True)
        ) and all(map(np.all, present)):
            return self._together([masks.astype(np.float32) for masks in stacked])
        rows = []
        for row, observation in enumerate(observations if self.has_functions else range(count)):
            info = {
                source.name: row_of_infos(masks, row)
                for source, masks, has in zip(self.sources, stacked, present, strict=True)
                if masks is not None and np.broadcast_to(has, count)[row]
            }
            info = row_of_infos(infos, row) | info if self.has_functions else info or dict.fromkeys(infos)
            rows.append(self.read(observation, info, has_ended=ended is not None and ended[row]))
        return self.stack(rows)

    def with_fixed_shapes(self, info: dict[str, Any]) -> dict[str, Any]:
        """Copies the info so that a buffer can store it: masks of varying length are filled up with zeros.

        In the packed layout they are left out, since they would cost what the padding does.
        """
        if any(source.kind == FUNCTION or source.reading in (LIST, SHORT) for source in self.sources):
            return _as_objects(info)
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
            raise SpaceError(f"{source.subject}: expected masks for {list(space)}, found {brief(value)}")
        return {key: _checked(fields[key], part, source, is_any_size) for key, part in space.items()}
    try:
        array = np.array(value, np.float32)
    except (TypeError, ValueError):
        raise SpaceError(f"{source.subject}: expected zeros and ones, found {brief(value)}") from None
    if isinstance(space, spaces.Box):
        expected = space.shape
        if source.reading == SHORT and (not array.size or array.ndim == len(expected)):
            array = array if array.size else np.zeros(expected, np.float32)
            array = np.pad(array, [(0, max(a - b, 0)) for a, b in zip(expected, array.shape, strict=True)])
        fits = array.ndim == len(expected) and array.shape[is_any_size:] == expected[is_any_size:]
    else:
        row, most = space.feature_space.shape, getattr(space, "max_len", MOST_ITEMS)
        array = array.reshape(0, *row) if array.shape == (0,) else array
        fits = array.ndim > 0 and array.shape[1:] == row and (is_any_size or len(array) <= most)
        expected = (most, *row)
    if not fits:
        raise SpaceError(f"{source.subject}: expected shape {expected}, found {array.shape}")
    return array


def result_of(source: Source, observation: Any, info: Any) -> Any:
    try:
        return source.function(observation, info)  # type: ignore[misc]
    except Exception as error:
        error.add_note("(in the function that action_mask was given)")
        raise


def _from_list(value: Any, space: Any, source: Source, is_any_size: bool) -> np.ndarray:
    """Gives the mask in which the listed actions are legal. If its space is a list, it ends with the last."""
    is_fixed, rank = isinstance(space, spaces.Box), len(source.firsts)
    try:
        listed = np.array(list(value))
    except (TypeError, ValueError):
        listed = np.array([None])
    if listed.size and (listed.dtype.kind not in "iu" or listed.size != rank * len(listed)):
        expected = "whole numbers" if rank == 1 else f"rows of {rank} whole numbers"
        raise SpaceError(f"{source.subject}: expected {expected}, found {brief(value)}")
    choices = listed.reshape(-1, rank).astype(np.int64) - source.firsts
    widths = space.shape if is_fixed else (MOST_ITEMS if is_any_size else space.max_len,)
    if (wrong := ((choices < 0) | (choices >= widths)).any(1)).any():
        lasts = np.add(source.firsts, widths) - 1
        ranges = " and ".join(f"[{first}, {last}]" for first, last in zip(source.firsts, lasts, strict=True))
        raise SpaceError(f"{source.subject}: expected values in {ranges}, found {listed[wrong][0].tolist()}")
    mask = np.zeros(widths if is_fixed else choices.max(initial=-1) + 1, np.float32)
    mask[tuple(choices.T)] = 1
    return mask


def _as_objects(value: Any) -> Any:
    """Makes each list and array in an info one cell, since any of them may be a list of legal actions."""
    if isinstance(value, dict):
        return {key: _as_objects(part) for key, part in value.items()}
    if not (isinstance(value, list | tuple | set | range) or np.ndim(value)):
        return value
    (cell := np.empty(1, object))[0] = value  # Tianshou would unpack an array without an axis
    return cell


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
    if source.function:
        return SpaceError(f"{source.subject}: it returned None, although the episode goes on.")
    if source.kind == "env":
        advice = "it returned None" if call else f"pass its result as info={{{source.name!r}: ...}}"
        return SpaceError(f"The mask comes from {source}(): {advice}.")
    found = f"an info with {list(info.keys())}" if hasattr(info, "keys") else "no info"
    return SpaceError(f"The mask is at {source}, at reset and after each step. Found {found}.")

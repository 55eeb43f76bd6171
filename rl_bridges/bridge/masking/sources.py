"""Finds the masks that `action_mask=` names."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from rl_bridges.bridge.acting.pieces import plain_path
from rl_bridges.bridge.masking.forms import LIST, SHORT, split_reading
from rl_bridges.bridge.observing.places import places_in
from rl_bridges.spaces.bounds import below
from rl_bridges.spaces.nodes.base import Node
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode

MaskFunction = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class LegalList:
    """Tells `action_mask` that `source` gives a list of the legal actions, and not zeros and ones.

    `source` is "info.KEY", "env.METHOD", or a function of the observation and the info.
    """

    source: str | MaskFunction


ActionMask = str | MaskFunction | LegalList | Mapping[Any, str | MaskFunction | LegalList] | bool | None
FUNCTION = "function"

USUAL_KEYS = ("action_mask", "action_masks", "legal_action_mask", "avail_actions")
USUAL_METHODS = ("action_masks", "action_mask")
MASKS, OBSERVATIONS = "action_mask", "observations"
"""These are the keys of an observation that masks have joined, as in RLlib's own masking module."""


class Source(NamedTuple):
    kind: str
    """It is "obs", "info", "env" or FUNCTION."""
    name: str
    """For a function it is the path of the action."""
    reading: str = ""
    firsts: tuple[int, ...] = ()
    """For a list of legal actions, it has each component's lowest value."""
    function: MaskFunction | None = None

    @classmethod
    def parsed(cls, text: str) -> "Source":
        """Reverses `stored`."""
        place, is_list, firsts = text.partition(f":{LIST} from ")
        kind, _, name = place.partition(".")
        return (
            cls(kind, name, LIST, tuple(map(int, firsts.split())))
            if is_list
            else cls(kind, *split_reading(name))
        )

    def __str__(self) -> str:
        return f"{self.kind}.{self.name}" if self.name else self.kind

    @property
    def stored(self) -> str:
        """Gives all but its function as text."""
        return self.read_at(str(self)) + (f" from {' '.join(map(str, self.firsts))}" if self.firsts else "")

    @property
    def subject(self) -> str:
        """Begins an error's sentence."""
        what = "The list of legal actions" if self.reading == LIST else "The mask"
        if self.kind != FUNCTION:
            return f"{what} at {self}"
        return f"{what} from the function{f' for {self.name!r}' if self.name else ''}"

    def read_at(self, path: str) -> str:
        """Tells how an ActionPlan is told of this mask, once it lies at `path` of the observation."""
        return f"{path}:{self.reading}" if self.reading else path


class Probe(NamedTuple):
    """Shows what an env's spaces do not."""

    first_info: Callable[[], Mapping[str, Any]]
    """It gives the first reset's info, and leaves the env's episodes as they would have been."""
    method: Callable[[str], Callable[[], Any] | None]
    first_observation: Callable[[], Any] = lambda: None
    known: Mapping[str, Any] = MappingProxyType({})
    """It has by name an example of a function's result, if one has been seen."""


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


def results_of_methods(env: Any, names: Iterable[str]) -> dict[str, Any]:
    """Gives the masks that a served policy finds in the info."""
    return {name: method() for name in names if needs_no_argument(method := method_of(env, name))}  # type: ignore[misc]


def method_for_agent(method: Any, agent: Any) -> Callable[[], Any]:
    """A multi-agent env's method either takes the agent, or gives a dict by agent."""
    if inspect.signature(method).parameters:
        return partial(method, agent)
    return lambda: masks[agent] if isinstance(masks := method(), dict) and agent in masks else masks


def needs_no_argument(method: Callable[..., Any] | None) -> bool:
    """Gymnasium's Taxi has an `action_mask(state)`, which does not give the present mask."""
    return method is not None and _takes(method, 0)


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*[None] * count)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # compiled code may have no signature
    return True


def sources_in(action_mask: object) -> dict[str, Source]:
    """Gives the sources by path of the action. True, False and None name none."""
    if action_mask is None or isinstance(action_mask, bool):
        return {}
    entries = action_mask.items() if isinstance(action_mask, Mapping) else [("", action_mask)]
    return {plain_path(path): _source_for(plain_path(path), given) for path, given in entries}


def _source_for(path: str, given: Any) -> Source:
    if isinstance(given, LegalList):
        if (source := _source_for(path, given.source)).kind == "obs" or source.reading:
            raise ValueError(
                f'LegalList: expected "info.KEY", "env.METHOD" or a function, found {given.source!r}. For a '
                "list in the observation, pass a function such as lambda obs, info: obs[KEY]."
            )
        return source._replace(reading=LIST)
    if callable(given):
        if not _takes(given, 2):
            raise TypeError(
                f"action_mask: a function must take the observation and the info, found {given!r}"
            )
        return Source(FUNCTION, path, function=given)
    source = Source.parsed(given if isinstance(given, str) else "")
    if source.kind not in ("obs", "info", "env") or not source.name or source.reading in (LIST, SHORT):
        raise ValueError(
            'action_mask: expected "obs.PATH", "info.KEY", "env.METHOD", a function, a LegalList, a dict of '
            f"these by the action's paths, or True; found {given!r}"
        )
    return source


def with_functions(sources: Iterable[Source], functions: Mapping[str, MaskFunction]) -> tuple[Source, ...]:
    return tuple(
        one._replace(function=functions.get(one.name)) if one.kind == FUNCTION else one for one in sources
    )


def functions_of(sources: Iterable[Source]) -> dict[str, MaskFunction]:
    return {one.name: one.function for one in sources if one.function}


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


def row_of_infos(infos: Any, row: int) -> Any:
    if isinstance(infos, dict):
        return {key: row_of_infos(part, row) for key, part in infos.items() if not str(key).startswith("_")}
    return infos[row]

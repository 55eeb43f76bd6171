"""Works out the space of each mask that comes from outside the observation."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rl_bridges.bridge.acting.pieces import Choices, Component
from rl_bridges.bridge.masking.forms import LIST, SHORT, forms_for
from rl_bridges.bridge.masking.outside import OutsideMasks, fields_of, result_of
from rl_bridges.bridge.masking.referee import subject_of
from rl_bridges.bridge.masking.sources import Probe, Source, in_info
from rl_bridges.bridge.masking.targets import Target, targets_at
from rl_bridges.spaces.bounded_sequence import BoundedSequence
from rl_bridges.spaces.bounds import join
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.nodes.discrete import MultiBinaryNode
from rl_bridges.spaces.nodes.ranges import ends


def _with_firsts(source: Source, choices: list[Choices], path: str) -> Source:
    if source.reading != LIST:
        return source
    target, *others = targets_at(choices, path)
    if others or target.piece.items or isinstance(target.piece.node, MultiBinaryNode):
        raise SpaceError(
            f"LegalList is for a Discrete, a MultiDiscrete or a Box of integers. {subject_of(path)} is none "
            "of those. Give each part a list of its own, as action_mask={PATH: LegalList(...)}, or a mask."
        )
    return source._replace(
        firsts=tuple(int(ends(one.piece.node)[0].flat[one.number]) for one in _listed(target))
    )


def _listed(target: Target) -> list[Component]:
    """Gives the choices of which each entry in a list of legal actions has a value."""
    piece, component = target
    numbers = range(len(piece.widths)) if component is None else [component]
    return target.axes or [Component(piece, number) for number in numbers]


def outside_masks(
    space: Space, choices: list[Choices], sources: Mapping[str, Source], probe: Probe | None
) -> tuple[dict[str, Source], OutsideMasks]:
    """Also completes the sources with what only the action and the env can tell."""

    def example(source: Source) -> Any:
        if probe is None:
            raise SpaceError(f"Without an env, the shape of the mask at {source} is not known. Set the env.")
        info = probe.first_info()
        if source.function:
            is_known = source.name in probe.known
            return (
                probe.known[source.name] if is_known else result_of(source, probe.first_observation(), info)
            )
        method = probe.method(source.name) if source.kind == "env" else None
        if (value := method() if method else in_info(info, source)) is None:
            raise SpaceError(f"The mask is at {source}, but the info after a reset has only {list(info)}.")
        return value

    mask_spaces, completed = {}, {}
    for path, source in sources.items():
        if source.kind == "env" and probe and not probe.method(source.name):
            raise SpaceError(f"action_mask: the env has no method {source.name!r} that needs no argument.")
        source = _with_firsts(source, choices, path)
        if source.kind != "obs":
            target, *others = targets_at(choices, path)
            if source.reading == LIST:
                # A pointer's mask ends with its last legal item, so that it fits any number of items.
                widths = tuple(one.width for one in _listed(target))
                mask_spaces[source] = flags_space(widths, bool(target.pointer) and len(widths) == 1)
            elif not others and target.axes and np.ndim(first := example(source)) > 1:
                source, mask_spaces[source] = _given_earlier_choices(source, target.axes, np.shape(first))
            else:
                mask_spaces[source] = _mask_space(choices, path, functools.partial(example, source))
        completed[path] = source
    return completed, OutsideMasks(space, tuple(mask_spaces), tuple(mask_spaces.values()))


def _given_earlier_choices(
    source: Source, axes: list[Component], shape: tuple[int, ...]
) -> tuple[Source, Space]:
    may_be_short = [bool(one.pointer and one.pointer.items.is_list) for one in axes]
    if len(shape) != len(axes) or not any(may_be_short):
        return source, flags_space(shape, False)
    sides = (
        one.width if is_short else side for one, is_short, side in zip(axes, may_be_short, shape, strict=True)
    )
    return source._replace(reading=SHORT), flags_space(tuple(sides), False)


def _mask_space(choices: list[Choices], path: str, example: Callable[[], Any]) -> Space:
    """Asks for an example only where the mask could have several forms."""
    targets = targets_at(choices, path)
    piece, component = targets[0]
    is_named = len(targets) == 1 and (component is not None or piece.path == path)
    if is_named and (component is not None or (not piece.node.shape and not piece.items)):
        return flags_space(forms_for(piece, component)[0].shape, _may_be_short(targets[0]))
    value = example()
    is_per_item = is_named and piece.items is not None
    if not is_per_item and (fields := fields_of(value)):
        return spaces.Dict(
            {key: _mask_space(choices, join(path, key), lambda v=v: v) for key, v in fields.items()}  # type: ignore[misc]
        )
    shape = np.shape(value)
    if len(targets) == 1 and piece.list_route is not None and piece.items and piece.items.is_list:
        row = forms_for(piece)[0].shape[1:] if shape == (0,) else shape[1:]
        if piece.items.is_open:
            return spaces.Sequence(spaces.Box(0, 1, row), stack=True)
        return flags_space((piece.items.slots, *row), True)
    if len(targets) == 1 and _may_be_short(targets[0]):
        return flags_space(forms_for(piece)[0].shape, True)
    return flags_space(shape, False)


def _may_be_short(target: Target) -> bool:
    return bool(target.pointer and target.pointer.items.is_list)


def flags_space(shape: tuple[int, ...], is_list: bool) -> Space:
    if is_list:
        return BoundedSequence(spaces.Box(0, 1, shape[1:]), shape[0], stack=True)
    return spaces.Box(0, 1, shape)

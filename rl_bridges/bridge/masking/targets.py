"""Tells which choices a mask applies to, and words what is wrong with one that does not fit them."""

from typing import NamedTuple

import numpy as np

from rl_bridges.bridge.acting.pieces import (
    Choices,
    Component,
    Pointer,
    lies_within,
    plain_path,
)
from rl_bridges.bridge.masking.forms import (
    Form,
    axes_of,
)
from rl_bridges.bridge.observing.places import Place
from rl_bridges.spaces.bounds import join
from rl_bridges.spaces.errors import SpaceError


class Target(NamedTuple):
    """Describes what one array of a mask applies to."""

    piece: Choices
    component: int | None

    @property
    def _is_single(self) -> bool:
        return self.component is not None or len(self.piece.widths) == 1

    @property
    def pointer(self) -> Pointer | None:
        """It is set if the piece is a single choice that names items."""
        return self.piece.pointers.get(self.component or 0) if self._is_single else None

    @property
    def axes(self) -> list[Component]:
        """Gives its earlier choices and then itself, if it is a single choice that depends on others."""
        axes = axes_of(self.piece, self.component or 0)
        return axes if self._is_single and len(axes) > 1 else []


class PlacedMask(NamedTuple):
    place: Place
    targets: list[Target]
    form: int | None
    """It numbers the form of a lone target. It is None if several lie end to end, or its length varies."""
    is_ambiguous: bool = False
    """It tells whether it was read as joint although it could also hold rows."""
    reading: Form | None = None
    """It is the form of a lone target, also where its length varies."""


class Length(NamedTuple):
    """A mask that is a list must have an entry for each choice, or end with the last item's."""

    path: str
    own: np.ndarray
    full: int
    items: np.ndarray | None
    first: int


def targets_at(choices: list[Choices], path: str) -> list[Target]:
    path = plain_path(path)
    if found := [Target(piece, None) for piece in choices if lies_within(piece.path, path)]:
        return found
    for piece in choices:
        for number in range(len(piece.widths)) if piece.node.shape and not piece.items else ():
            if join(piece.path, number) == path:
                return [Target(piece, number)]
    subject = f"its part {path!r}" if path else "it"
    raise SpaceError(
        f"action_mask does not fit the action: {subject} has no discrete choice outside a list or a OneOf. "
        "A list with one action for each item needs action_roles=PerItem(...)."
    )


def end_to_end_size(piece: Choices) -> int:
    return sum(piece.widths) * (piece.items.slots if piece.items else 1)


def number_of_form(
    forms: list[Form], shape: tuple[int, ...], place: Place, action_path: str, named: str | None = None
) -> int:
    """`named` counts only for an action that has such a form, as one mask may serve several parts."""
    named = named if any(form.name == named for form in forms) else None
    expected: dict[tuple[int, ...], str] = {}
    for number, form in enumerate(forms):
        if named not in (None, form.name):
            continue
        if form.shape == shape:
            return number
        expected.setdefault(form.shape, f"{form.shape} ({form.name})")
    subject = f"action {action_path!r}" if action_path else "the action"
    raise SpaceError(
        f"The mask at {place.path!r} does not fit {subject}: expected shape "
        f"{' or '.join(expected.values())}, found {shape}."
    )


def check_length(length: Length, flags: np.ndarray) -> None:
    found = flags[:, length.own - 2].sum(1)
    short = length.full if length.items is None else length.first + flags[:, length.items - 2].sum(1)
    if (wrong := (found != length.full) & (found != short)).any():
        expected = sorted({length.full, int(np.broadcast_to(short, found.shape)[wrong][0])})
        raise length_error(length.path, expected, found[wrong][0])


def length_error(path: str, expected: list[int], found: int) -> SpaceError:
    return SpaceError(
        f"The mask at {path!r}: expected {' or '.join(map(str, expected))} entries, found {found}."
    )


def no_mask_error(path: str, found: float) -> SpaceError:
    return SpaceError(
        f"The mask at {path!r}: expected zeros and ones, found {found:g}. "
        "If it is no mask, pass action_mask=False to use_spaces."
    )

"""Joins the choices that depend on each other into one, whose alternatives are their combinations.

So masks, probabilities and entropies need nothing new, and are exact. Only the scores are made part by part.
"""

import dataclasses
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from rl_bridges.bridge.acting.pieces import Choices, Component, Piece
from rl_bridges.spaces.errors import SpaceError


def joined_pieces(parts: list[Piece]) -> list[Piece]:
    """Gives the pieces that a network chooses. Any other piece that depends on choices is copied."""
    _require_an_order(parts)
    groups: dict[Piece, tuple[Any, ...]] = {}
    for part in (one for one in parts if one.given):
        linked: set[Piece] = {one.piece for own in part.given.values() for one in own}
        linked |= {part} if isinstance(part, Choices) else set()
        linked |= {member for one in linked for member in groups.get(one, ())}
        groups |= dict.fromkeys(linked, tuple(one for one in parts if one in linked))
    wholes = {members[0]: _joined(list(members)) for members in groups.values()}
    places = {old: new for whole in wholes.values() for old, new in components_of(whole).items()}

    def within_the_whole(given: list[Component]) -> list[Component]:
        return sorted({places[one] for one in given}, key=lambda one: one.number)

    pieces: list[Piece] = []
    for part in parts:
        if whole := wholes.get(part):
            pieces.append(whole)
            for old, new in components_of(whole).items():
                if old.number in old.piece.given:
                    whole.given[new.number] = within_the_whole(old.piece.given[old.number])
        elif part.given and part not in groups:
            pieces.append(dataclasses.replace(part, given={None: within_the_whole(part.given[None])}))
        elif part not in groups:
            pieces.append(part)
    return pieces


def components_of(whole: Choices) -> dict[Component, Component]:
    """Maps each component of its members to its own."""
    own = [Component(one, number) for one in whole.members or [whole] for number in range(len(one.widths))]
    return {one: Component(whole, number) for number, one in enumerate(own)}


def chain(piece: Choices) -> None:
    """Lets each component depend on all that come before it."""
    piece.given = {
        number: [Component(piece, earlier) for earlier in range(number)]
        for number in range(1, len(piece.widths))
    }


def _joined(members: list[Choices]) -> Choices:
    own = [Component(one, number) for one in members for number in range(len(one.widths))]
    return Choices(
        " and ".join(one.path for one in members),
        (),
        None,
        (len(own),),
        widths=[one.width for one in own],
        start=np.concatenate([np.broadcast_to(one.start, len(one.widths)) for one in members]),
        pointers={number: one.pointer for number, one in enumerate(own) if one.pointer},
        is_joint=True,
        members=members,
    )


def _require_an_order(parts: list[Piece]) -> None:
    earlier = {
        (part.path, number): [(one.piece.path, one.number) for one in own]
        for part in parts
        for number, own in part.given.items()
    }
    try:
        TopologicalSorter(earlier).prepare()
    except CycleError as error:
        paths = sorted({path for path, _ in error.args[1]})
        subject = f"the parts {paths}" if any(paths) else "the components"
        raise SpaceError(
            f"action_roles: among {subject}, a choice is given itself. One must come first."
        ) from None

"""Lists the shapes that a mask can have, and which of its entries belongs to which choice.

Nothing here sees a mask's values. `bits` holds the numbers of its entries, in its shape.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from rl_bridges.bridge.acting.pieces import Choices, Component, Pointer
from rl_bridges.spaces.nodes.base import Shape
from rl_bridges.spaces.nodes.discrete import MultiBinaryNode

ALWAYS, NEVER = 0, 1
"""These are the numbers of two bits that no observation changes."""
JOINT = "one entry for each combination"
ROWS = "one row for each component"
BY_CHOICE, BY_ITEM, FOR_EACH_ITEM = "one entry for each choice", "one entry for each item", "for each item"
LIST = "list"
"""Such a mask was made from a list of legal actions. If it is a list itself, it may end early."""
SHORT = "short"
"""Such a mask depends on earlier choices, and each of its sides may end with a list's last item."""
TABLE = "table"
"""If such a mask is joint, no component's score depends on another component."""
GIVEN = "for each earlier choice"
READINGS = {"joint": JOINT, "rows": ROWS, LIST: JOINT, SHORT: None, TABLE: None}
"""A mask's place may end in a colon and one of these words. The first two pick between those forms."""


class Form(NamedTuple):
    name: str
    shape: Shape
    arrange: Callable[[np.ndarray], np.ndarray]
    """It turns its bits into those of the choices: `(..., components, width)`, end to end, or joint."""


def forms_for(piece: Choices, component: int | None = None) -> list[Form]:
    """Lists the mask forms of a piece, or of one component. The first that has a mask's shape counts."""
    if component is not None or (len(piece.widths) == 1 and not piece.items):
        number = component or 0
        is_binary = component is None and isinstance(piece.node, MultiBinaryNode)
        own = _of_one_choice(piece.widths[number], piece.pointers.get(number))
        forms = [_as_component(form, piece, number) for form in own] + _of_components(piece) * is_binary
        return forms + _given_earlier_choices(axes_of(piece, number))
    if not piece.items:
        return _of_components(piece)
    slots, each = piece.items.slots, _of_components(piece)
    forms = [Form(f"{FOR_EACH_ITEM}, {form.name}", (slots, *form.shape), form.arrange) for form in each]
    total = sum(piece.widths)
    end_to_end = Form(
        "all end to end", (slots * total,), lambda bits: _rows(bits.reshape(slots, -1), piece.widths)
    )
    return [*forms, end_to_end]


def axes_of(piece: Choices, number: int) -> list[Component]:
    """Gives the choices that a component depends on, and then itself."""
    return [*piece.given.get(number, ()), Component(piece, number)]


def _given_earlier_choices(axes: list[Component]) -> list[Form]:
    """Each side has an entry for each choice, or for each item. They are arranged by choice."""

    def arrange(by_item: tuple[bool, ...], bits: np.ndarray) -> np.ndarray:
        for axis, one in enumerate(axes):
            if by_item[axis] and one.pointer:
                bits = np.apply_along_axis(of_items_alone, axis, bits, one.pointer)
        return bits

    sides = [{False: one.width} | ({True: one.pointer.items.slots} if one.pointer else {}) for one in axes]
    return [
        Form(
            GIVEN, tuple(own[key] for own, key in zip(sides, by_item, strict=True)), partial(arrange, by_item)
        )
        for by_item in (product(*sides) if len(axes) > 1 else ())
    ]


def split_reading(text: str) -> tuple[str, str]:
    """Gives a mask's place without its ending, and that ending's word, or ""."""
    place, _, word = text.rpartition(":")
    return (place, word) if word in READINGS else (text, "")


def filled(bits: np.ndarray, length: int, axis: int = -1) -> np.ndarray:
    """Cuts a mask to `length`, or fills it up with illegal entries."""
    bits = np.moveaxis(bits, axis, 0)[:length]
    missing = np.full((length - len(bits), *bits.shape[1:]), NEVER)
    return np.moveaxis(np.concatenate([bits, missing]), 0, axis)


def of_items_alone(bits: np.ndarray, pointer: Pointer) -> np.ndarray:
    choices = np.full(pointer.width, ALWAYS)
    choices[pointer.choices] = bits[pointer.slots]
    return choices


def _of_one_choice(width: int, pointer: Pointer | None) -> list[Form]:
    forms = [Form(BY_CHOICE, (width,), lambda bits: bits)]
    if pointer:
        shape = (pointer.items.slots,)
        forms.append(Form(BY_ITEM, shape, lambda bits: of_items_alone(bits, pointer)))
    return forms


def _as_component(form: Form, piece: Choices, number: int) -> Form:
    def arrange(bits: np.ndarray) -> np.ndarray:
        if piece.is_uneven:
            behind = sum(piece.widths[number + 1 :])
            return np.pad(form.arrange(bits), (piece.firsts[number], behind), constant_values=ALWAYS)
        grid = np.full((len(piece.widths), max(piece.widths)), ALWAYS)
        grid[number, : piece.widths[number]] = form.arrange(bits)
        return grid

    return form._replace(arrange=arrange)


def _of_components(piece: Choices) -> list[Form]:
    widths, shape = piece.widths, piece.node.shape
    count, widest, lead = len(widths), max(widths), (piece.items.slots,) if piece.items else ()

    def as_rows(bits: np.ndarray) -> np.ndarray:
        rows = bits.reshape(*lead, count, widest)
        return rows[np.arange(widest) < np.array(widths)[:, None]] if piece.is_uneven else rows

    def switches(bits: np.ndarray) -> np.ndarray:
        bits = bits.reshape(*lead, count)
        return np.stack([np.full_like(bits, ALWAYS), bits], -1)

    forms = [
        Form(
            "the components' masks end to end",
            (sum(widths),),
            lambda bits: bits if piece.is_uneven else _rows(bits, widths),
        ),
        Form(ROWS, (*shape, widest), as_rows),
        Form(ROWS, (count, widest), as_rows),
    ]
    if isinstance(piece.node, MultiBinaryNode):
        may_be_on = [shape, ()] if count == 1 and piece.items else [shape]
        return [*(Form("whether each bit may be on", one, switches) for one in may_be_on), *forms]
    if piece.items:
        return forms
    if len(set(widths)) == 1:
        forms.append(Form("one mask for all", (widest,), lambda bits: np.tile(bits, (count, 1))))
    joint = Form(JOINT, tuple(widths), lambda bits: bits.reshape(widths))
    return [joint, *forms, joint._replace(shape=(math.prod(widths),))]


def _rows(bits: np.ndarray, widths: list[int]) -> np.ndarray:
    shares = np.split(bits, np.cumsum(widths)[:-1], -1)
    return np.stack([filled(share, max(widths)) for share in shares], -2)

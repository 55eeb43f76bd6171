"""Words the rules of the pieces that name items or act for them, for any number of items."""

from typing import NamedTuple

import numpy as np

from rl_bridges.bridge.acting.pieces import Choices, Piece, Pointer
from rl_bridges.bridge.acting.ragged_actions import node_at
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.masking.forms import ALWAYS, BY_CHOICE, BY_ITEM, FOR_EACH_ITEM, NEVER
from rl_bridges.bridge.masking.targets import PlacedMask
from rl_bridges.bridge.observing.places import Place
from rl_bridges.nests import Keys
from rl_bridges.spaces.nodes.array import ArrayNode
from rl_bridges.spaces.nodes.ranges import ends
from rl_bridges.spaces.nodes.sequence import ListNode


class Pick(NamedTuple):
    """Describes one component of a piece that has a pointer."""

    piece: Choices
    number: int
    pointer: Pointer | None
    ordinary: np.ndarray
    """These are its choices that name no item."""
    possible: np.ndarray
    """It tells which of those can be legal at all."""
    by_choice: list[Place]
    by_item: list[Place]
    """These masks have an entry for each choice, and for each item."""

    @property
    def behind(self) -> np.ndarray:
        """Tells which ordinary choices lie behind the items."""
        return self.ordinary >= (self.pointer.choices.stop if self.pointer else np.inf)


class ItemRule(NamedTuple):
    """Describes a piece with one value for each item."""

    piece: Piece
    route: Keys
    """It leads to the list or the array that holds those values."""
    possible: np.ndarray
    """It has an entry for each alternative of one item, and none if the piece has no choices."""
    masks: list[tuple[Place, np.ndarray]]
    """Each has for every alternative the number of its bit in an item's row, counted from 2."""


def has_ragged_rules(plan: ActionPlan) -> bool:
    """Is False if any such piece is tied to the number of slots, as under a joint mask."""
    pieces = [piece for piece in plan.pieces if piece.item_lists]
    masks = [mask for mask in plan.masks if any(piece.item_lists for piece, _ in mask.targets)]
    return (
        bool(pieces) and all(_is_ragged(plan, piece) for piece in pieces) and all(map(_follows_items, masks))
    )


def _follows_items(mask: PlacedMask) -> bool:
    return mask.reading is not None and mask.reading.name.startswith((BY_CHOICE, BY_ITEM, FOR_EACH_ITEM))


def _is_ragged(plan: ActionPlan, piece: Piece) -> bool:
    if piece.given or getattr(piece, "members", None):
        return False
    node = node_at(plan.actions, _route_of(piece))
    if isinstance(piece, Choices) and not piece.items:
        return isinstance(node, ArrayNode) and all(
            one.first >= 0 and (one.items.is_open or one.first + one.items.slots <= one.width)
            for one in piece.pointers.values()
        )
    if isinstance(node, ArrayNode):  # for a list, it would have a row for each slot
        return not piece.item_lists[0].is_list and all((end == end[0]).all() for end in ends(node))
    return isinstance(node, ListNode)


def _route_of(piece: Piece) -> Keys:
    return piece.route if piece.list_route is None else piece.list_route


def picks_of(plan: ActionPlan) -> list[Pick]:
    picks = []
    for piece in (one for one in plan.choices if one.pointers):
        for number, width in enumerate(piece.widths):
            pointer, ordinary = piece.pointers.get(number), np.arange(width)
            possible = np.ones(width, bool)
            if pointer:
                if pointer.is_end_known:
                    possible[pointer.choices.stop : pointer.first + (pointer.items.most or 0)] = False
                ordinary = np.delete(ordinary, slice(pointer.choices.start, pointer.choices.stop))
            masks = [
                m
                for m in plan.masks
                if m.targets[0].piece is piece and (m.targets[0].component or 0) == number
            ]
            by_name = (
                [m.place for m in masks if m.reading and m.reading.name == n] for n in (BY_CHOICE, BY_ITEM)
            )
            picks.append(Pick(piece, number, pointer, ordinary, possible[ordinary], *by_name))
    return picks


def item_rules_of(plan: ActionPlan) -> list[ItemRule]:
    rules = []
    for piece in (one for one in plan.pieces if one.items):
        widths = np.array(piece.widths if isinstance(piece, Choices) else [], int)
        possible, masks = (np.arange(widths.max(initial=0)) < widths[:, None]).ravel(), []
        for mask in plan.masks:
            if mask.targets[0].piece is piece and (form := mask.reading):
                bits = form.arrange(2 + np.arange(np.prod(form.shape)).reshape(form.shape))[0].ravel()
                possible = possible & (bits != NEVER)
                masks.append((mask.place, np.where(bits == NEVER, ALWAYS, bits)))
        rules.append(ItemRule(piece, _route_of(piece), possible, masks))
    return rules

"""Tells which actions an encoded observation allows. It needs no torch, so envs and networks share it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.bridge.acting.action_map import ActionMap
from rl_bridges.bridge.acting.dependent import chain, components_of, joined_pieces
from rl_bridges.bridge.acting.logits import require_few_logits
from rl_bridges.bridge.acting.pieces import (
    Choices,
    Component,
    ItemList,
    pieces_of,
)
from rl_bridges.bridge.masking.forms import (
    ALWAYS,
    GIVEN,
    JOINT,
    LIST,
    NEVER,
    READINGS,
    ROWS,
    TABLE,
    Form,
    filled,
    forms_for,
    split_reading,
)
from rl_bridges.bridge.masking.targets import (
    Length,
    PlacedMask,
    Target,
    check_length,
    end_to_end_size,
    no_mask_error,
    number_of_form,
    targets_at,
)
from rl_bridges.bridge.observing.places import Flags, Place, places_in
from rl_bridges.nests import part_at, row_count
from rl_bridges.roles import Adjacency, Role
from rl_bridges.spaces.bounds import join
from rl_bridges.spaces.codec import Codec, plain_roles, plan_of, root_of
from rl_bridges.spaces.errors import SpaceError, brief_list
from rl_bridges.spaces.nodes.record import RecordNode
from rl_bridges.spaces.nodes.sequence import ListNode
from rl_bridges.spaces.nodes.views import ENTRIES
from rl_bridges.spaces.ragged import Packed

MOST_IN_A_TABLE = 4096
"""Up to so many combinations of plain choices, a logit for each is cheap, and can prefer any of them."""


class Rule(NamedTuple):
    """Holds the arrays that lead from an encoded observation to its legal choices, for NumPy or for torch."""

    columns: Any
    """These flat columns hold the flags."""
    needed: Any
    """Each column of this has the numbers of the flags that one choice needs."""
    unneeded: Any
    """It is true where `needed` is only filled up."""
    possible: Any


class ActionPlan:
    """`legal` gives one vector of booleans for each observation. `spans` tells where each piece's are.

    Every entry is the conjunction of a few flags of the observation, such as a mask's bit and a slot's. So
    `table` describes it all: each row holds the numbers of one entry's flags, where 0 is always true, 1 is
    never, and the others count through the arrays of `flags`.
    """

    def __init__(
        self,
        codec: Codec,
        actions: ActionMap,
        roles: Mapping[str, Role],
        masks: Mapping[str, str],
        with_items: bool = True,
    ) -> None:
        """`masks` maps a path of the action to one of the observation, which may end in a reading.

        Unless `with_items`, it leaves out the pieces that name items or act for them.
        """
        self.codec, self.actions, self.roles, self.mask_paths = codec, actions, dict(roles), dict(masks)
        self.parts = pieces_of(actions, plan_of(codec), roles, list(masks))
        """These are the pieces before those that depend on each other are joined. Masks apply to them."""
        self._all_choices = [piece for piece in self.parts if isinstance(piece, Choices)]
        self.pieces = [piece for piece in joined_pieces(self.parts) if with_items or not piece.item_lists]
        require_few_logits(self.pieces)
        self.choices = [piece for piece in self.pieces if isinstance(piece, Choices)]
        self.whole_of = {member: piece for piece in self.choices for member in piece.members or [piece]}
        self.has_rules = bool(roles or masks)
        self.flags: list[Flags] = []
        self.masks: list[PlacedMask] = []
        self._places = places_in(root_of(codec)) if self.has_rules else {}
        self._bits: dict[str, np.ndarray] = {}
        self.lengths: list[Length] = []
        self.inner_lengths: dict[str, int] = {}
        """It has the entries that each list needs which holds a mask within the items of another."""
        self.may_end_early: set[str] = set()
        """These masks are lists whose missing entries are illegal."""
        self._conditions: dict[Choices, list[np.ndarray]] = {piece: [] for piece in self.whole_of}
        self._joint: dict[Choices, list[tuple[list[Component], np.ndarray]]] = defaultdict(list)
        for action_path, text in masks.items():
            path, reading = split_reading(text)
            self._assign(action_path, self._place(path), reading)
        require_few_logits(self.pieces)  # again, as only now is it known which are joint

        pointed = [pointer.items for piece in self.choices for pointer in piece.pointers.values()]
        self.items = list(dict.fromkeys([*pointed, *(piece.items for piece in self.pieces if piece.items)]))
        entries: dict[Choices | ItemList, list[np.ndarray]] = {one: [self._used(one)] for one in self.items}
        entries |= {piece: self._entries(piece) for piece in self.choices}
        self.spans: dict[Choices | ItemList, slice] = {}
        self.table = np.full((0, max(map(len, entries.values()), default=1)), ALWAYS)
        for owner, conditions in entries.items():
            rows = np.stack([condition.ravel() for condition in conditions], 1)
            self.spans[owner] = slice(len(self.table), len(self.table) + len(rows))
            rows = np.pad(rows, ((0, 0), (0, self.table.shape[1] - rows.shape[1])), constant_values=ALWAYS)
            self.table = np.concatenate([self.table, rows])
        columns = np.concatenate([np.zeros(0, np.intp), *(one.columns.ravel() for one in self.flags)])
        numbers = np.ascontiguousarray(self.table.T)
        self.rule = Rule(columns, np.maximum(numbers - 2, 0), numbers == ALWAYS, (numbers != NEVER).all(0))
        self._is_plain_mask = np.array_equal(numbers, [2 + np.arange(len(columns))])

    @property
    def lone_choice(self) -> Choices | None:
        """Gives the piece if the whole action is one Discrete."""
        piece = self.choices[0] if self.choices else None
        return piece if piece and not piece.route and piece.shape == () else None

    @property
    def acts_per_item(self) -> bool:
        return any(piece.items for piece in self.pieces)

    def legal(self, encoded: Any) -> np.ndarray:
        """Takes a NumPy batch in any layout, and raises for what cannot be a mask."""
        if not self.flags:
            return np.tile(
                self.rule.possible, (encoded.count if isinstance(encoded, Packed) else row_count(encoded), 1)
            )
        values = self.flags_in(encoded, self.rule, np.asarray, np.concatenate)
        if np.count_nonzero(wrong := values != (flags := values != 0)):
            row, column = np.argwhere(wrong)[0]
            path = next(path for path, own in self._bits.items() if column + 2 in own)
            raise no_mask_error(path, values[row, column])
        for length in self.lengths:
            check_length(length, flags)
        return self.allowed_by(flags, self.rule)

    def flags_in(
        self, encoded: Any, rule: Rule, as_array: Callable[..., Any], concatenate: Callable[..., Any]
    ) -> Any:
        if isinstance(encoded, Packed):
            return concatenate([one.padded_from(encoded) for one in self.flags], 1)
        if not isinstance(encoded, dict | tuple):
            return as_array(encoded).reshape(-1, encoded.shape[-1])[:, rule.columns]
        arrays = [as_array(part_at(encoded, one.keys)).reshape(-1, one.columns.size) for one in self.flags]
        return concatenate(arrays, 1)

    def allowed_by(self, flags: Any, rule: Rule) -> Any:
        return (
            flags if self._is_plain_mask else (flags[:, rule.needed] | rule.unneeded).all(1) & rule.possible
        )

    def _place(self, path: str) -> Place:
        if path not in self._places:
            raise SpaceError(
                f"action_mask: the observation has no part {path!r}. It has {brief_list(self._places)}."
            )
        return self._places[path]

    def _assign(self, action_path: str, place: Place, reading: str) -> None:
        if isinstance(place.node, ListNode):
            self.may_end_early |= {place.path} if reading == LIST else set()
            return self._assign(action_path, self._place(join(place.path, "*")), reading)
        if isinstance(self.codec.roles.get(place.path), Adjacency) and isinstance(place.node, RecordNode):
            return self._assign(action_path, self._place(join(place.path, ENTRIES)), reading)
        if isinstance(place.node, RecordNode):
            for key in place.node.fields:
                self._assign(join(action_path, key), self._place(join(place.path, key)), reading)
            return
        targets = targets_at(self._all_choices, action_path) if place.may_be_flags() else []
        is_given = len(targets) == 1 and len(place.shape) == len(targets[0].axes) > 0
        if not place.may_be_flags() or (len(place.lists) > 1 and not is_given):
            raise SpaceError(
                f"action_mask: {place.path!r} is {place.node.summary()}, and no array of zeros and ones."
            )
        if targets[0].piece not in self._conditions:
            return None
        bits = self._bits_of(place.flags())
        if len(targets) > 1:
            return self._assign_end_to_end(targets, place, bits)
        ((piece, component),) = targets
        forms, number = forms_for(piece, component), None
        if place.lists and is_given:
            form, bits = self._given_in_a_list(targets[0], forms, place, bits)
        elif place.lists:
            form, bits = self._of_a_list(targets[0], forms, place, bits)
        else:
            number = number_of_form(forms, bits.shape, place, action_path, READINGS.get(reading))
            form = forms[number]
        fitting = {one.name for one in forms if one.shape == bits.shape}
        self.masks.append(PlacedMask(place, targets, number, not reading and {JOINT, ROWS} <= fitting, form))
        if form.name == GIVEN:
            self._joint[piece].append((targets[0].axes, form.arrange(bits)))
        elif form.name == JOINT:
            self._joint[piece].append((list(components_of(piece)), form.arrange(bits)))
            whole = self.whole_of[piece]
            whole.is_joint = True
            if not whole.given and reading != TABLE and (piece.pointers or bits.size > MOST_IN_A_TABLE):
                chain(whole)
        else:
            self._add_condition(piece, form.arrange(bits))

    def _given_in_a_list(
        self, target: Target, forms: list[Form], place: Place, bits: np.ndarray
    ) -> tuple[Form, np.ndarray]:
        """Reads a mask within the items of the earlier choice, or of the later one, or a list of rows."""
        axes = target.axes
        names = [one.pointer and one.pointer.items.name for one in axes]
        order = (
            [1, 0] if len(axes) == 2 and names[0] != names[1] == place.lists[0] else list(range(len(axes)))
        )
        by_item = [False] * len(axes)
        for axis, path in zip(order, place.lists, strict=False):
            pointer = axes[axis].pointer
            by_item[axis] = bool(pointer and pointer.items.is_list)
            length = pointer.items.slots if pointer and by_item[axis] else axes[axis].width
            bits = filled(bits, length, order.index(axis))
            if path != names[axis]:
                self.inner_lengths[path] = length
        bits, own = bits.transpose(order), [form for form in forms if form.name == GIVEN]
        own = own[::-1] if any(by_item) else own
        return own[number_of_form(own, bits.shape, place, target.piece.path)], bits

    def _of_a_list(
        self, target: Target, forms: list[Form], place: Place, bits: np.ndarray
    ) -> tuple[Form, np.ndarray]:
        piece, pointer = target.piece, target.pointer
        items = piece.items or (pointer.items if pointer else None)
        is_within_items = items is not None and place.lists == (items.name,)
        if is_within_items and pointer:
            forms = forms[1:]
        elif not piece.items:
            forms = [form for form in forms if len(form.shape) == 1][:1]
        bits = filled(bits, forms[0].shape[0], 0)
        if not is_within_items and place.lists[0] not in self.may_end_early:
            own = self._bits_of(self._places[place.lists[0]].flags())
            used = self._used(items) if items and items.is_list else None
            self.lengths.append(Length(place.lists[0], own, len(bits), used, pointer.first if pointer else 0))
        return forms[number_of_form(forms, bits.shape, place, piece.path)], bits

    def _assign_end_to_end(self, targets: list[Target], place: Place, bits: np.ndarray) -> None:
        sizes = [end_to_end_size(piece) for piece, _ in targets]
        if bits.shape != (sum(sizes),) or place.lists:
            paths = [piece.path for piece, _ in targets]
            raise SpaceError(
                f"The mask at {place.path!r}: expected shape {(sum(sizes),)}, with the masks of {paths} end "
                f"to end, found {bits.shape}. For one part, pass action_mask={{{paths[0]!r}: ...}}."
            )
        self.masks.append(PlacedMask(place, targets, None))
        for (piece, _), share in zip(targets, np.split(bits, np.cumsum(sizes)[:-1]), strict=True):
            form = next(form for form in forms_for(piece) if form.shape == share.shape)
            self._add_condition(piece, form.arrange(share))

    def _add_condition(self, piece: Choices, bits: np.ndarray) -> None:
        """The masks of different components make one condition, or the table would grow with their square."""
        earlier = self._conditions[piece]
        if earlier and ((earlier[-1] == ALWAYS) | (bits == ALWAYS)).all():
            bits = np.maximum(earlier.pop(), bits)
        earlier.append(bits)

    def _bits_of(self, flags: Flags) -> np.ndarray:
        if flags.path not in self._bits:
            first = 2 + sum(one.columns.size for one in self.flags)
            self.flags.append(flags)
            self._bits[flags.path] = first + np.arange(flags.columns.size).reshape(flags.columns.shape)
        return self._bits[flags.path]

    def _used(self, items: ItemList) -> np.ndarray:
        path = items.name if items.is_list else plain_roles(self.codec)[items.name].used  # type: ignore[attr-defined]
        return np.full(items.slots, ALWAYS) if path is None else self._bits_of(self._places[path].flags())

    def _entries(self, piece: Choices) -> list[np.ndarray]:
        conditions = self._of_combinations(piece) if piece.is_joint else self._of_components(piece)
        needed = [one for one in conditions if (one != ALWAYS).any()] or conditions[:1]
        if piece.is_joint:
            return [np.broadcast_to(one, piece.widths).reshape(piece.grid) for one in needed]
        return [np.broadcast_to(one, piece.grid) for one in needed]

    def _of_components(self, piece: Choices) -> list[np.ndarray]:
        if piece.is_uneven:
            possible = np.full(sum(piece.widths), ALWAYS)
        else:
            possible = np.where(np.arange(max(piece.widths)) < np.array(piece.widths)[:, None], ALWAYS, NEVER)
        for number, pointer in piece.pointers.items():
            possible[number, pointer.choices] = self._used(pointer.items)[pointer.slots]
            if pointer.is_end_known:
                possible[number, pointer.choices.stop : pointer.first + (pointer.items.most or 0)] = NEVER
        conditions = [possible, *self._conditions[piece]]
        return [*conditions, self._used(piece.items)[:, None, None]] if piece.items else conditions

    def _of_combinations(self, whole: Choices) -> list[np.ndarray]:
        """Gives arrays with an axis for each component, which is 1 long where a condition ignores it."""
        places, conditions = components_of(whole), []
        for piece in whole.members or [whole]:
            own = []
            for grid in self._of_components(piece):
                rows = np.split(grid, piece.firsts[1:]) if piece.is_uneven else grid
                own += [([Component(piece, i)], row[: piece.widths[i]]) for i, row in enumerate(rows)]
            for axes, bits in own + self._joint[piece]:
                numbers = [places[one].number for one in axes]
                shape = [width if number in numbers else 1 for number, width in enumerate(whole.widths)]
                conditions.append(bits.transpose(np.argsort(numbers)).reshape(shape))
        return conditions

    def __deepcopy__(self, memo: dict[int, Any]) -> "ActionPlan":
        return self

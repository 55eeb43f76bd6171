"""Tells which actions a packed batch allows, at the cost of its real items. It serves NumPy and torch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rl_bridges.bridge.acting.pieces import ItemList
from rl_bridges.bridge.acting.ragged_actions import RaggedActionMap, node_at
from rl_bridges.bridge.masking.action_plan import ActionPlan, Rule
from rl_bridges.bridge.masking.forms import ALWAYS
from rl_bridges.bridge.masking.ragged_rules import ItemRule, Pick, has_ragged_rules, item_rules_of, picks_of
from rl_bridges.bridge.masking.targets import length_error, no_mask_error
from rl_bridges.bridge.observing.places import Place, places_in
from rl_bridges.spaces.codec import plan_of, root_of
from rl_bridges.spaces.errors import SpaceError
from rl_bridges.spaces.packed.parts import all_rows, real_rows
from rl_bridges.spaces.packed.rows import Reader, cut, joined
from rl_bridges.spaces.ragged import Packed, Ragged, constant_like, library_of

NARROW = 64
"""Up to so many choices, a grid has the action's own width, so that a seed draws as in the other layouts."""


class Entries(NamedTuple):
    """Lists the choices of a pick: the ordinary ones of all rows, and then the items."""

    rows: Any
    choices: Any
    width: Any
    """A grid of this width holds them all."""


@dataclass
class Legal:
    lead: tuple[Any, ...]
    count: Any
    items: dict[str, Ragged]
    """It has the real items of each list."""
    slots: dict[str, Ragged]
    """It has the same, but all rows of Rows."""
    entries: list[Entries]
    table: Any = None
    """It is `ActionPlan.legal` for the pieces that are not ragged."""
    flags: Any = None
    """It has for each pick a flag for each entry, and then for each rule a row for each item."""


class PackedPlan:
    """If all pieces that follow items are ragged, `fixed` plans the others. Otherwise it plans them all."""

    _latest: tuple[Packed, Legal] | None = None

    def __init__(self, plan: ActionPlan) -> None:
        self.plan, self.is_ragged = plan, has_ragged_rules(plan)
        self.fixed, self.picks, self.rules = plan, list[Pick](), list[ItemRule]()
        if self.is_ragged:
            self.fixed = ActionPlan(plan.codec, plan.actions, plan.roles, plan.mask_paths, with_items=False)
            self.picks, self.rules = picks_of(plan), item_rules_of(plan)
        self.routes = list(dict.fromkeys(rule.route for rule in self.rules))
        self._places = places_in(root_of(plan.codec)) if plan.items else {}
        self._rows = {rows.path: rows.node for rows in plan_of(plan.codec).rows}
        self.choosers: list[Pick | ItemRule] = [*self.picks, *self.rules]
        self.pinned = {one.name for one in self.fixed.items} | {
            pick.pointer.items.name
            for pick in self.picks
            if pick.pointer and pick.pointer.items.is_list and pick.behind.any()
        }
        """These cannot have more slots than in training, since the meaning of a choice depends on that."""

    @cached_property
    def any_size_actions(self) -> RaggedActionMap:
        pointers = list(dict.fromkeys(pick.piece for pick in self.picks))
        return RaggedActionMap(self.plan.actions.slotted, self.routes, pointers)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedPlan":
        return self

    def legal(self, packed: Packed) -> Legal:
        """Takes a batch that still has its masks, or one whose rows keep the result in their place."""
        if packed.rest is None:
            return self._legal(packed)
        latest = self._latest
        if latest is None or latest[0] is not packed:
            latest = self._latest = packed, self._legal(packed)
        return latest[1]

    def _legal(self, packed: Packed) -> Legal:
        legal = self._outline(packed)
        if packed.rest is None or not self.plan.masks:
            legal.flags = [
                self._pick_flags(p, e, packed, legal) for p, e in zip(self.picks, legal.entries, strict=True)
            ]
            legal.flags += [self._item_flags(rule, packed, legal) for rule in self.rules]
            legal.table = self._traced_table(packed) if packed.is_traced else self.fixed.legal(packed)
            return legal
        shares = self.shares(legal, len(self.fixed.table), [len(rule.possible) for rule in self.rules])
        sizes = sum(counts for own in shares for counts in own).tolist()  # type: ignore[union-attr]
        rest = [bytes(size) if row is None else row for row, size in zip(packed.rest, sizes, strict=True)]
        table, *flags = read_shares(rest, shares, np.dtype(bool))
        legal.table, picks = table.reshape(legal.count, len(self.fixed.table)), len(self.picks)
        legal.flags = flags[:picks] + [
            own.reshape(len(legal.items[rule.piece.item_lists[0].name].owners), len(rule.possible))
            for rule, own in zip(self.rules, flags[picks:], strict=True)
        ]
        return legal

    def stored(self, packed: Packed, is_any_size: bool) -> list[bytes] | None:
        """Checks a new batch, and gives what each row must keep in place of its masks."""
        self._check_lengths(packed, is_any_size)
        if not self.plan.masks:
            return None
        legal = self.legal(packed)
        self._check_masks(packed, legal, is_any_size)
        shares = self.shares(legal, len(self.fixed.table), [len(rule.possible) for rule in self.rules])
        return write_shares([legal.table, *legal.flags], shares)

    def shares(self, legal: Legal, fixed: int, per_item: list[int]) -> list[list[np.ndarray]]:
        """Counts each row's numbers: for the fixed pieces, for each pick's two parts and for each rule."""
        shares = [[np.full(legal.count, fixed)]]
        for pick in self.picks:
            items = [legal.items[pick.pointer.items.name].lengths] if pick.pointer else []
            shares.append([np.full(legal.count, len(pick.ordinary))] * bool(len(pick.ordinary)) + items)
        for rule, size in zip(self.rules, per_item, strict=True):
            shares.append([legal.items[rule.piece.item_lists[0].name].lengths * size])
        return shares

    def _traced_table(self, packed: Packed) -> Any:
        fixed, torch = self.fixed, library_of(None)
        rule = Rule(*map(torch.tensor, fixed.rule))
        if not fixed.flags:
            return rule.possible[None].expand(packed.count, -1)
        return fixed.allowed_by(fixed.flags_in(packed, rule, torch.as_tensor, torch.cat) != 0, rule)

    def _outline(self, packed: Packed) -> Legal:
        legal = Legal(packed.lead, packed.count, {}, {}, [])
        for name in (one.name for one in self.plan.items if self.is_ragged):
            legal.items[name], legal.slots[name] = self._items(packed, name)
        legal.entries = [_entries(pick, legal) for pick in self.picks]
        return legal

    def _items(self, packed: Packed, name: str) -> tuple[Ragged, Ragged]:
        if rows := self._rows.get(name):
            return real_rows(packed.values, rows), all_rows(packed.values, rows)
        items = packed.find(self._places[name].keys, into_rows=False).values
        return items, items

    def _pick_flags(self, pick: Pick, entries: Entries, packed: Packed, legal: Legal) -> Any:
        arrays = library_of(entries.rows)
        flags = [arrays.tile(constant_like(pick.possible, entries.rows), (legal.count,))] * bool(
            len(pick.ordinary)
        )
        if pick.pointer:
            own = legal.items[pick.pointer.items.name].owners >= 0
            for place in pick.by_item:
                own = own & (_of_items(place, pick.pointer.items, packed, legal) != 0)
            flags.append(own)
        allowed = arrays.concatenate(flags)
        for place in pick.by_choice:
            mask = _mask(place, packed)
            allowed = allowed & (mask.at(mask.values, entries.rows, entries.choices) != 0)
        return allowed

    def _item_flags(self, rule: ItemRule, packed: Packed, legal: Legal) -> Any:
        (items,) = rule.piece.item_lists
        owners = legal.items[items.name].owners
        allowed = (owners >= 0)[:, None] & constant_like(rule.possible, owners)
        for place, bits in rule.masks:
            rows = _of_items(place, items, packed, legal, items.is_open)
            rows = rows.reshape(rows.shape[0], int(np.prod(rows.shape[1:])))[
                :, constant_like((bits - 2).clip(0), owners)
            ]
            allowed = allowed & ((rows != 0) | constant_like(bits == ALWAYS, owners))
        return allowed

    @cached_property
    def _nameable(self) -> dict[str, int]:
        """Gives the most items that the action has room for, for each list without a bound."""
        limits = [(one, one.slots) for one in self.fixed.items]
        for piece in self.plan.parts:
            limits += [(one.items, one.width - one.first) for one in getattr(piece, "pointers", {}).values()]
        for rule in self.rules:
            if most := getattr(node_at(self.plan.actions, rule.route), "own_bound", None):
                limits.append((rule.piece.item_lists[0], most))
        return {items.name: most for items, most in sorted(limits, key=lambda one: -one[1]) if items.is_open}

    def _check_lengths(self, packed: Packed, is_any_size: bool) -> None:
        for name, most in self._nameable.items():
            if (not is_any_size or name in self.pinned) and (
                found := self._items(packed, name)[0].width
            ) > most:
                raise SpaceError(
                    f"{name or 'obs'!r} holds {found} items, but the action can name only {most}. Give the "
                    "env's action space room for the longest list. Values that name no item cost nothing."
                )

    def _check_masks(self, packed: Packed, legal: Legal, is_any_size: bool) -> None:
        masks: list[tuple[Place, ItemList | None, int, int]] = []
        for pick in self.picks:
            items, first = pick.pointer[:2] if pick.pointer else (None, 0)
            masks += [(place, items, first, pick.piece.widths[pick.number]) for place in pick.by_choice]
            masks += [(place, items, 0, items.slots) for place in pick.by_item if items]
        for rule in self.rules:
            masks += [(place, one, 0, one.slots) for place, _ in rule.masks for one in rule.piece.item_lists]
        for place, items, first, full in masks:
            values = packed.find(place.keys).values
            if (wrong := (values != 0) & (values != 1)).any():
                raise no_mask_error(place.path, values[wrong][0])
            if (items and place.lists == (items.name,)) or self.plan.may_end_early.intersection(place.lists):
                continue
            mask, sizes = _mask(place, packed), legal.slots[items.name].lengths if items else 0
            if items and items.is_list:
                least: Any = first + sizes
                fits = ((mask.lengths == full) | (mask.lengths == least) | is_any_size) & (
                    mask.lengths >= least
                )
                if items.is_open and full == 1:
                    fits |= (mask.lengths == 1) & mask.at(mask.values, np.arange(legal.count), 0).reshape(
                        legal.count, -1
                    ).all(1)
            else:
                least = np.broadcast_to(full + sizes - (items.slots if items else 0), legal.count)
                fits = mask.lengths == least
            if not fits.all():
                row = fits.argmin()
                is_open_ended = items and items.is_list and full > least[row]
                expected = [int(least[row]), full] if is_open_ended else [int(least[row])]
                raise length_error(place.lists[0] if place.lists else place.path, expected, mask.lengths[row])


def packed_plan_of(plan: ActionPlan) -> PackedPlan:
    """Makes it only once a packed batch turns up."""
    if "packed" not in vars(plan):
        vars(plan)["packed"] = PackedPlan(plan)
    return vars(plan)["packed"]


def _entries(pick: Pick, legal: Legal) -> Entries:
    like = next(iter(legal.items.values())).lengths
    arrays, pointer, width = library_of(like), pick.pointer, pick.piece.widths[pick.number]
    rows, choices = [], []
    if len(pick.ordinary):
        grid = 0 * like[:, None] + constant_like(pick.ordinary, like)
        if pointer and not pointer.items.is_list:  # the choices behind the rows move with their number
            growth = legal.slots[pointer.items.name].lengths - pointer.items.slots
            grid = grid + growth[:, None] * constant_like(pick.behind * 1, like)
        rows.append((0 * grid + arrays.arange(legal.count)[:, None]).reshape(-1))
        choices.append(grid.reshape(-1))
    if pointer:
        items = legal.items[pointer.items.name]
        rows.append(items.owners)
        choices.append(items.slots + pointer.first)
        if not (pointer.items.is_list and pick.behind.any()):
            needed = len(pick.ordinary) + items.width
            is_narrow = arrays is np and pointer.items.is_list and width <= NARROW
            width = max(needed, width) if is_narrow else needed
    owners, values = (one[0] if len(one) == 1 else arrays.concatenate(one) for one in (rows, choices))
    return Entries(owners, values, width)


def _mask(place: Place, packed: Packed) -> Ragged:
    """Gives a mask that lies beside the items, as a list."""
    values, levels, _ = packed.find(place.keys)
    return Ragged(values, levels[0].lengths) if levels else Ragged.of_rows(values)


def _of_items(place: Place, items: ItemList, packed: Packed, legal: Legal, may_be_one: bool = False) -> Any:
    """Gives a mask's row for each real item. An episode's last step may have one row of ones for all."""
    if place.lists == (items.name,):
        return packed.find(place.keys).values
    mask, real = _mask(place, packed), legal.items[items.name]
    slots = real.slots * (mask.lengths[real.owners] != 1) if may_be_one else real.slots
    return mask.at(mask.values, real.owners, slots)


def write_shares(arrays: list[np.ndarray], shares: list[list[np.ndarray]]) -> list[bytes]:
    """Gives each row its numbers of all arrays."""
    columns = []
    for array, own in zip(arrays, shares, strict=True):
        rest = array.ravel()
        for counts in own:
            if size := counts.sum():
                columns.append(cut(rest[:size], counts))
                rest = rest[size:]
    return joined(*columns) if columns else [b""] * len(shares[0][0])


def read_shares(rows: list[bytes], shares: list[list[np.ndarray]], dtype: np.dtype) -> list[np.ndarray]:
    reader, nothing = Reader(rows), np.zeros(0, dtype)
    return [
        np.concatenate([nothing, *(reader.take(one, dtype) for one in own if one.any())]) for own in shares
    ]

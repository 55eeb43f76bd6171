"""Refuses masks and pointers that could mean two things. A stored policy keeps the meaning that it had."""

from collections.abc import Mapping

from rl_bridges.bridge.acting.pieces import Choices, lies_within
from rl_bridges.bridge.masking.action_plan import ActionPlan
from rl_bridges.bridge.masking.forms import ALWAYS, JOINT, ROWS
from rl_bridges.bridge.masking.sources import Source
from rl_bridges.spaces.errors import SpaceError

_MOST_CHOICES_BEHIND = 8
"""A few values behind a list's slots are choices such as "wait". Many are items that the bound leaves out."""


def require_one_meaning(plan: ActionPlan, sources: Mapping[str, Source]) -> None:
    for mask in plan.masks:
        if mask.is_ambiguous:
            piece = mask.targets[0].piece
            path, source = next((p, source) for p, source in sources.items() if lies_within(piece.path, p))
            if source.function:
                raise SpaceError(
                    f"{source.subject} has shape {mask.place.shape}, which is ambiguous. Return a tuple of "
                    "the components' masks, or the joint mask as one vector."
                )
            joint, rows = (f'"{source}:{word}"' for word in ("joint", "rows"))
            joint, rows = (f"{{{path!r}: {text}}}" if path else text for text in (joint, rows))
            raise SpaceError(
                f"The mask at {source} has shape {mask.place.shape}, which is ambiguous. If it has {JOINT}, "
                f"pass action_mask={joint}. If it has {ROWS}, pass action_mask={rows}."
            )
    for piece in plan.choices:
        for number in piece.pointers:
            _require_known_items(plan, piece, number)


def _require_known_items(plan: ActionPlan, piece: Choices, number: int) -> None:
    pointer = piece.pointers[number]
    items, behind = pointer.items, pointer.width - pointer.choices.stop
    if not behind or pointer.is_end_known:
        return
    flags = plan.table[plan.spans[piece]].reshape(*piece.grid, -1)
    if piece.is_joint:
        is_masked = any(
            plan.whole_of[target.piece] is piece for mask in plan.masks for target in mask.targets
        )
    else:
        is_masked = (flags[number, pointer.choices.stop : pointer.width] != ALWAYS).any()
    are_few = behind <= _MOST_CHOICES_BEHIND and behind < items.slots
    if plan.codec.overflow == "truncate" or not (is_masked or are_few):
        raise SpaceError(
            f"IndexOf({items.name!r}): the action has {behind} values behind the list's {items.slots} slots, "
            f"which may name items that the policy does not see. If they do, raise max_len to "
            f"{items.slots + behind}. If not all do, say how many items the env can have: declare the list "
            "as rl_bridges.BoundedSequence(item_space, most). The values behind those are ordinary choices."
        )

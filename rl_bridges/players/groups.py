"""Decides which seats share a policy."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from rl_bridges.players.games import Rules
from rl_bridges.spaces.compare import diff_but_key_order
from rl_bridges.spaces.errors import SpaceError, brief, brief_list

Groups = dict[str, list[int]]


def groups_of(rules: Rules, chosen: Mapping[str, Iterable[Any]] | None) -> Groups:
    """Gives each group's seats. Those that `chosen` leaves out share one with all whose spaces are equal."""
    if not isinstance(chosen, Mapping | None):
        raise TypeError(f"groups: expected a dict from a name to a list of seats, found {brief(chosen)}")
    groups = {name: _checked(rules, name, seats) for name, seats in (chosen or {}).items()}
    counts = Counter(seat for seats in groups.values() for seat in seats)
    if twice := [rules.seats[seat] for seat, count in counts.items() if count > 1]:
        raise ValueError(f"groups: {brief_list(twice)} can be in only one group.")
    alike: list[list[int]] = []
    for seat in (seat for seat in range(len(rules.seats)) if seat not in counts):
        if (seats := next((one for one in alike if not _difference(rules, one[0], seat)), None)) is None:
            alike.append(seats := [])
        seats.append(seat)
    stems = [re.sub(r"[_ -]?\d+$", "", str(rules.seats[seats[0]])) or "player" for seats in alike]
    for stem, seats in zip(stems, alike, strict=True):
        name = stem if stems.count(stem) == 1 and stem not in groups else str(rules.seats[seats[0]])
        if name in groups:
            raise ValueError(f"groups: the name {name!r} is that of a seat which is not in that group.")
        groups[name] = seats
    return groups


def seats_named(rules: Rules, groups: Groups, name: Any, keyword: str) -> list[int]:
    return groups[name] if name in groups and name not in rules.seats else [seat_number(rules, name, keyword)]


def seat_number(rules: Rules, seat: Any, keyword: str) -> int:
    """A seat is named as in the env, or by its number."""
    if seat in rules.seats:
        return rules.seats.index(seat)
    if type(seat) is int and 0 <= seat < len(rules.seats):
        return seat
    raise ValueError(f"{keyword}: there is no seat {brief(seat)}. The seats are {brief_list(rules.seats)}.")


def _checked(rules: Rules, name: Any, seats: Any) -> list[int]:
    if not isinstance(name, str) or isinstance(seats, str) or not (isinstance(seats, Iterable) and seats):
        raise TypeError(f"groups: expected a name and a list of seats, found {brief({name: seats})}")
    numbers = sorted(seat_number(rules, seat, "groups") for seat in seats)
    for seat in numbers:
        if difference := _difference(rules, numbers[0], seat):
            raise SpaceError(
                f"groups[{name!r}]: {rules.seats[numbers[0]]!r} and {rules.seats[seat]!r} cannot share a "
                f"policy, since their spaces differ: {difference}"
            )
    return numbers


def _difference(rules: Rules, first: int, other: int) -> str | None:
    for name, spaces in ("obs", rules.observation_spaces), ("action", rules.action_spaces):
        if spaces[first] is not spaces[other]:
            for mismatch in diff_but_key_order(spaces[first], spaces[other]):
                return f"{name}{'' if mismatch.path else ': '}{mismatch}"
    return None

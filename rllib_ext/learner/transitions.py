"""Defines the episodes in a replay buffer, as chains of slots."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rllib_ext.learner.joining import concatenated
from rllib_ext.learner.slots import Field

# In place of a link, in the slot of an episode's last observation and in an unused one.
UNFINISHED, TERMINATED, TRUNCATED, FREE = -1, -2, -3, -4


class Tail(NamedTuple):
    """Describes where an unfinished episode goes on."""

    slot: int
    t: int
    number: int


class Transitions:
    """A slot holds an observation, the action and reward that followed it, and the slot of the next one.

    Chunks of many episodes arrive in turns and whole episodes leave, so an episode's slots lie anywhere.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.fields: dict[str, Field] = {}
        self.links = np.zeros(0, np.int32)
        self.tags = np.zeros(0, np.uint16)
        """It has each slot's episode number, in as few bits as tell the stored episodes apart."""
        self.num_steps = self.num_slots_used = self.num_episodes_added = self.num_episodes = 0
        # Each episode's first slot. The stored ones are the last `num_episodes`.
        self._firsts = array("i")
        self._tails: dict[str, Tail] = {}
        self._free: list[int] = []

    def add(self, chunks: Sequence[Any]) -> np.ndarray:
        """Returns the slots of the new steps. No chunk may be empty."""
        data = {
            name: concatenated([getattr(chunk, name) for chunk in chunks])
            for name in ("observations", "actions", "rewards")
        }
        self.fields = self.fields or {name: Field.like(values) for name, values in data.items()}
        for name, values in data.items():
            self.fields[name].check(name, values)

        slots, numbers, lengths, endings = [], [], [], []
        for chunk in chunks:
            tail = self._tails.pop(chunk.id_, None)
            # After a lost chunk the steps do not join up, so what follows is another episode.
            if tail is None or tail.t != chunk.t_started:
                tail = self._begin_episode()
            slots.append(tail.slot)
            slots += self._take_slots(len(chunk))
            numbers.append(tail.number)
            lengths.append(len(chunk) + 1)
            endings.append(
                TERMINATED if chunk.is_terminated else TRUNCATED if chunk.is_truncated else UNFINISHED
            )
            if endings[-1] == UNFINISHED:
                self._tails[chunk.id_] = Tail(slots[-1], chunk.t, tail.number)
        self._make_room()

        states, is_step = np.array(slots), np.ones(len(slots), bool)
        is_step[np.cumsum(lengths) - 1] = False
        steps = states[is_step]
        self.links[states[~is_step]] = endings
        self.links[steps] = states[1:][is_step[:-1]]
        self.tags[states] = np.repeat(numbers, lengths)
        for name, values in data.items():
            self.fields[name].write(states if name == "observations" else steps, values)
        self.num_steps += len(steps)
        return steps

    def evict(self) -> list[int]:
        """Drops the oldest episodes until the steps fit, and of the last one its oldest steps.

        Returns their slots.
        """
        freed: list[int] = []
        link_of, has_dropped_a_tail = self.links.item, False
        while self.num_steps > self._capacity and self.num_episodes > 1:
            slot, before = self._firsts[-self.num_episodes], len(freed)
            while slot >= 0:
                freed.append(slot)
                slot = link_of(slot)
            has_dropped_a_tail |= slot == UNFINISHED
            self.num_steps -= len(freed) - before - 1
            self.num_episodes -= 1
        while self.num_steps > self._capacity:
            freed.append(self._firsts[-1])
            self._firsts[-1] = link_of(freed[-1])
            self.num_steps -= 1
        if has_dropped_a_tail:
            oldest = self.num_episodes_added - self.num_episodes
            self._tails = {id_: tail for id_, tail in self._tails.items() if tail.number >= oldest}
        if len(self._firsts) > self.num_episodes * 9 // 8:
            del self._firsts[: -self.num_episodes]
        self.links[freed] = FREE
        self._free += freed
        return freed

    def follow(self, slots: np.ndarray, n_steps: np.ndarray, longest: int) -> np.ndarray:
        """Row k has the slots k steps on. A column stops after its `n_steps`, or at its episode's end."""
        path = [slots]
        for step in range(longest):
            following = self.links[path[-1]]
            path.append(np.where((following >= 0) & (step < n_steps), following, path[-1]))
        return np.array(path)

    def get_state(self) -> dict[str, Any]:
        return {
            "fields": {name: field.get_state() for name, field in self.fields.items()},
            "links": self.links.copy(),
            "tags": self.tags.copy(),
            "counts": (self.num_steps, self.num_slots_used, self.num_episodes_added, self.num_episodes),
            "firsts": self._firsts.tolist(),
            "tails": {id_: tuple(tail) for id_, tail in self._tails.items()},
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.fields = {name: Field.from_state(field) for name, field in state["fields"].items()}
        self.links, self.tags = state["links"].copy(), state["tags"].copy()
        self.num_steps, self.num_slots_used, self.num_episodes_added, self.num_episodes = state["counts"]
        self._firsts = array("i", state["firsts"])
        self._tails = {id_: Tail(*tail) for id_, tail in state["tails"].items()}
        self._free = np.flatnonzero(self.links[: self.num_slots_used] == FREE).tolist()

    def _begin_episode(self) -> Tail:
        (slot,) = self._take_slots(1)
        self._firsts.append(slot)
        self.num_episodes += 1
        self.num_episodes_added += 1
        return Tail(slot, 0, self.num_episodes_added - 1)

    def _take_slots(self, count: int) -> list[int]:
        slots = self._free[-count:]
        del self._free[-count:]
        if missing := count - len(slots):
            slots += range(self.num_slots_used, self.num_slots_used + missing)
            self.num_slots_used += missing
        return slots

    def _make_room(self) -> None:
        if self.num_episodes > np.iinfo(self.tags.dtype).max:
            self._widen_tags()
        before, needed = len(self.links), self.num_slots_used
        if needed > before:
            # Past the capacity only the episodes' last observations need room, so the steps are small.
            size = max(min(needed * 5 // 4, self._capacity), needed * 101 // 100)
            for field in self.fields.values():
                field.resize(size)
            self.links = np.concatenate([self.links, np.full(size - before, FREE, np.int32)])
            self.tags = np.concatenate([self.tags, np.zeros(size - before, self.tags.dtype)])

    def _widen_tags(self) -> None:
        oldest = self.num_episodes_added - self.num_episodes
        self.tags = (oldest + (self.tags.astype(np.int64) - oldest) % 2**16).astype(np.uint32)

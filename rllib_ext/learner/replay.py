"""Defines replay buffers that keep columns, and give train batches."""

from operator import itemgetter
from typing import Any

import numpy as np
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_list

from rl_bridges.nests import map_arrays
from rllib_ext._upstream.replay import ReplayMetrics, StockReplayState
from rllib_ext.learner.priorities import PriorityTree
from rllib_ext.learner.transitions import TERMINATED, TRUNCATED, Transitions

FORMAT = 1
NStep = int | tuple[int, int]
_MOST_DRAWS_AT_ONCE = 2**16


class ColumnarReplayBuffer:
    """Replaces RLlib's EpisodeReplayBuffer. Each stored step is as likely as any other."""

    def __init__(self, capacity: int, metrics_window: int = 100, seed: int | None = None) -> None:
        if not 1 <= capacity < 2**30:
            raise ValueError(f"The replay buffer's capacity: expected 1 to 2**30 steps, found {capacity!r}")
        self.capacity, self.rng = capacity, np.random.default_rng(seed)
        self._stored = Transitions(int(capacity))
        self._metrics = ReplayMetrics(metrics_window)
        self._num_added = self._num_sampled = 0
        self._share_accepted = 1.0
        self._spaces: dict[str, Any] = {}

    def add(self, episodes: Any) -> None:
        self._add(force_list(episodes))

    def train_batch(self, size: int, n_step: NStep, gamma: float, beta: float = 0.0) -> dict[str, Any]:
        """Gives the columns that RLlib's learner connectors make of its own buffer's sample."""
        if not len(self):
            raise ValueError("The replay buffer is empty.")
        path = self._stored.follow(self._draw(size), self._n_steps(n_step, size), longest_run(n_step))
        stored, first, last, moves = self._stored, path[0], path[-1], path[1:] != path[:-1]
        rewards = np.where(moves, stored.fields["rewards"].read(path[:-1]), 0)
        batch = {
            Columns.OBS: stored.fields["observations"].read(first),
            Columns.NEXT_OBS: stored.fields["observations"].read(last),
            Columns.ACTIONS: stored.fields["actions"].read(first),
            Columns.REWARDS: (gamma ** np.arange(len(rewards)) @ rewards).astype(np.float32),
            Columns.TERMINATEDS: stored.links[last] == TERMINATED,
            Columns.TRUNCATEDS: stored.links[last] == TRUNCATED,
            "n_step": moves.sum(axis=0),
            "weights": self._weights(first, beta),
        }
        self._num_sampled += size
        episodes, steps = len(set(stored.tags[first].tolist())), len(set(first.tolist()))
        self._metrics.log_sample(size, episodes, steps, int(moves.sum()) / size)
        return batch

    def sample(
        self, num_items: int, *, n_step: NStep | None = 1, gamma: float = 0.99, beta: float = 0.0, **_: Any
    ) -> list[SingleAgentEpisode]:
        """Gives an episode of one step for each transition, as RLlib's buffers do."""
        batch = self.train_batch(num_items, n_step or 1, gamma, beta or 0.0)
        return [
            SingleAgentEpisode(
                observations=[row[Columns.OBS], row[Columns.NEXT_OBS]],
                actions=[row[Columns.ACTIONS]],
                rewards=[row[Columns.REWARDS]],
                terminated=bool(row[Columns.TERMINATEDS]),
                truncated=bool(row[Columns.TRUNCATEDS]),
                extra_model_outputs={key: [row[key]] for key in ("n_step", "weights")},
                len_lookback_buffer=0,
                **self._spaces,
            )
            for row in (map_arrays(itemgetter(index), batch) for index in range(num_items))
        ]

    def update_priorities(self, priorities: Any, module_id: Any = None) -> None:
        """Takes those of the last sample's rows. A uniform buffer has no use for them."""

    def __len__(self) -> int:
        return self._stored.num_steps

    def get_num_timesteps(self, module_id: Any = None) -> int:
        return len(self)

    def get_num_episodes(self, module_id: Any = None) -> int:
        return self._stored.num_episodes

    def get_added_timesteps(self, module_id: Any = None) -> int:
        return self._num_added

    def get_sampled_timesteps(self, module_id: Any = None) -> int:
        return self._num_sampled

    def get_metrics(self) -> dict[str, Any]:
        return self._metrics.reduce()

    def get_state(self) -> dict[str, Any]:
        counts = self._num_added, self._num_sampled
        return {"columnar_format": FORMAT, "transitions": self._stored.get_state(), "counts": counts}

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes its own state, or that of either of RLlib's buffers."""
        if state.get("columnar_format", FORMAT) != FORMAT:
            raise ValueError(
                f"This replay buffer has the format {state['columnar_format']}, and this release of "
                f"rl-bridges reads {FORMAT}. Upgrade rl-bridges."
            )
        stored = Transitions(int(self.capacity))
        if "columnar_format" in state:
            stored.set_state(state["transitions"])
            counts, priorities = state["counts"], state.get("priorities")
            steps = np.flatnonzero(stored.links >= 0)
        else:
            stock = StockReplayState(state)
            counts, priorities = stock.counts, stock.priorities()
            steps = stored.add(stock.episodes) if stock.episodes else np.zeros(0, int)
        self._stored, (self._num_added, self._num_sampled) = stored, counts
        self._restore_priorities(steps, priorities)

    def _add(self, episodes: list[Any]) -> tuple[np.ndarray, list[int]]:
        """Returns the slots that were filled, and those that were then freed."""
        stored, chunks = self._stored, [chunk for chunk in episodes if len(chunk)]
        episodes_before = stored.num_episodes
        if chunks:  # for learner connectors
            self._spaces = {name: getattr(chunks[0], name) for name in ("observation_space", "action_space")}
        steps = stored.add(chunks) if chunks else np.zeros(0, int)
        most_episodes, most_steps = stored.num_episodes, stored.num_steps
        freed = stored.evict()
        self._num_added += len(steps)
        self._metrics.log_add(
            stored=(stored.num_episodes, stored.num_steps),
            added=(most_episodes - episodes_before, len(steps)),
            evicted=(most_episodes - stored.num_episodes, most_steps - stored.num_steps),
        )
        return steps, freed

    def _draw(self, size: int) -> np.ndarray:
        """Draws the slots of `size` steps. Free ones and those of last observations are drawn in vain."""
        found, missing = [], size
        while missing:
            count = min(int(1.15 * missing / self._share_accepted) + 16, _MOST_DRAWS_AT_ONCE)
            slots = self.rng.integers(self._stored.num_slots_used, size=count)
            slots = slots[self._stored.links[slots] >= 0]
            self._share_accepted = (len(slots) + 1) / (count + 1)
            found.append(slots[:missing])
            missing -= len(found[-1])
        return np.concatenate(found)

    def _n_steps(self, n_step: NStep, count: int) -> np.ndarray:
        if isinstance(n_step, tuple | list):
            return self.rng.integers(n_step[0], n_step[1], count)
        return np.full(count, n_step)

    def _weights(self, slots: np.ndarray, beta: float) -> np.ndarray:
        return np.ones(len(slots), np.float32)

    def _restore_priorities(self, steps: np.ndarray, priorities: tuple[np.ndarray, float] | None) -> None:
        pass


class PrioritizedColumnarReplayBuffer(ColumnarReplayBuffer):
    """Replaces RLlib's PrioritizedEpisodeReplayBuffer, which never draws an episode's last n - 1 steps."""

    def __init__(
        self, capacity: int, alpha: float, metrics_window: int = 100, seed: int | None = None
    ) -> None:
        super().__init__(capacity, metrics_window, seed)
        self._alpha, self._max_priority = alpha, 1.0
        self._tree = PriorityTree(np.zeros(1))
        self._last_sampled = np.zeros(0, int)

    def add(self, episodes: Any, weight: float | None = None) -> None:
        steps, freed = self._add(force_list(episodes))
        self._tree = self._tree.with_room_for(len(self._stored.links))
        self._tree.set(steps, self._raised(self._max_priority if weight is None else weight))
        if freed:
            self._tree.set(np.array(freed), 0.0)

    def update_priorities(self, priorities: Any, module_id: Any = None) -> None:
        priorities, slots = np.asarray(priorities, np.float64).ravel(), self._last_sampled
        if len(priorities) != len(slots):
            raise ValueError(f"Expected a priority for each of {len(slots)} rows, found {len(priorities)}")
        if not np.isfinite(priorities).all():
            raise ValueError(
                "A TD error is NaN or infinite. Look for such a reward or observation, or lower lr."
            )
        # An `add` since the sample may have freed some.
        self._tree.set(slots, self._raised(priorities) * (self._stored.links[slots] >= 0))
        self._max_priority = float(priorities.max(initial=self._max_priority))
        self._last_sampled = slots[:0]

    def get_state(self) -> dict[str, Any]:
        priorities = self._tree.priorities[np.flatnonzero(self._stored.links >= 0)]
        return super().get_state() | {"priorities": (priorities, self._max_priority)}

    def _raised(self, priorities: Any) -> Any:
        # RLlib's floor, and one that keeps a float32 above 0.
        return np.maximum(np.maximum(priorities, 1e-12) ** self._alpha, 1e-37)

    def _draw(self, size: int) -> np.ndarray:
        self._last_sampled = self._tree.draw(self.rng, size)
        return self._last_sampled

    def _weights(self, slots: np.ndarray, beta: float) -> np.ndarray:
        ratios = self._tree.priorities[slots].astype(np.float64) / self._tree.minimum()
        return (ratios**-beta).astype(np.float32)

    def _restore_priorities(self, steps: np.ndarray, priorities: tuple[np.ndarray, float] | None) -> None:
        by_slot = np.zeros(len(self._stored.links) + 1)
        by_slot[steps], self._max_priority = priorities or (1.0, 1.0)
        self._tree, self._last_sampled = PriorityTree(by_slot), steps[:0]


def longest_run(n_step: NStep) -> int:
    return n_step[1] - 1 if isinstance(n_step, tuple | list) else n_step

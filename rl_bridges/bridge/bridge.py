"""Both directions between an env and a network, for a batch."""

from collections.abc import Callable
from typing import Any

from rl_bridges.bridge.acting.action_map import ActionMap, scaling
from rl_bridges.bridge.masking.sources import MASKS, OBSERVATIONS
from rl_bridges.bridge.observing.finite import require_finite
from rl_bridges.bridge.observing.frames import Frames
from rl_bridges.bridge.observing.normalize import Normalizer
from rl_bridges.bridge.spec import Encoding
from rl_bridges.spaces.codec import as_column, check_format, root_of
from rl_bridges.spaces.nodes.record import StackedRecords

FORMAT_VERSION = 1

Legal = Callable[[Any], Any]


class Bridge:
    """Observations go through `frames`, `encoding` and `normalizer`. Actions are scaled for `actions`.

    A stage that is None is left out: RLlib runs some stages in the env and the others in its connectors.
    `scale` and `clip` are RLlib's `normalize_actions` and `clip_actions`.
    """

    checks_observations = True
    """Off inside RLlib's envs, since only the runner knows which connectors follow."""

    def __init__(
        self,
        encoding: Encoding | None,
        actions: ActionMap,
        *,
        frames: Frames | None = None,
        normalizer: Normalizer | None = None,
        scale: bool = False,
        clip: bool = False,
    ) -> None:
        self.frames, self.encoding, self.normalizer, self.actions = frames, encoding, normalizer, actions
        self.scaling = scale, clip
        self._to_bounds = scaling(actions.space, scale, clip)

    def observe(
        self,
        observations: Any,
        update: bool = False,
        *,
        infos: Any = None,
        masks: Any = None,
        legal: Legal | None = None,
    ) -> Any:
        """The network's input for a list of raw observations. With `update` they join the statistics.

        Masks from outside the observations are read from `infos`, a list or a dict of arrays, unless the
        caller has read them already. `legal` is a referee's `note`, which sees the encoded batch.
        """
        batch = as_column(observations)
        if self.frames:
            batch = self.frames.checked(batch)
        if self.encoding and (outside := self.encoding.outside):
            if masks is None and isinstance(infos, dict):
                masks = outside.read_stacked(infos, len(batch))
            elif masks is None:
                masks = outside.stack([outside.read(info) for info in ([None] if infos is None else infos)])
            root: Any = root_of(self.encoding.codec)
            batch = StackedRecords(root, [root.fields[MASKS].column_of(masks), batch])
        return self._finished(self.encoding.batch(batch) if self.encoding else batch, update, legal)

    def observe_stacked(
        self, batch: Any, update: bool = False, *, masks: Any = None, legal: Legal | None = None
    ) -> Any:
        """The same for observations that a vector env has stacked."""
        if self.frames:
            batch = self.frames(batch)
        if masks is not None:
            batch = {MASKS: masks, OBSERVATIONS: batch}
        return self._finished(self.encoding.stacked(batch) if self.encoding else batch, update, legal)

    def act(self, actions: Any) -> list[Any]:
        """The env's action for each row of the network's."""
        return self.actions.each(self._scaled(actions), _row_count(actions))

    def act_stacked(self, actions: Any) -> Any:
        """The same, in the form that a vector env takes."""
        if self.actions.changes_nothing:
            return self._scaled(actions)
        return self.actions.stacked(self._scaled(actions), _row_count(actions))

    def _finished(self, encoded: Any, update: bool, legal: Legal | None) -> Any:
        if legal:
            legal(encoded)
        if self.encoding and self.checks_observations:
            self.encoding.require_finite(encoded, self.normalizer.measurements if self.normalizer else ())
        return self.normalizer(encoded, update) if self.normalizer else encoded

    def _scaled(self, actions: Any) -> Any:
        require_finite(actions, "action")
        return self._to_bounds(actions) if self._to_bounds else actions

    def __getstate__(self) -> dict[str, Any]:
        recipe: dict[str, Any] = {"encoding": self.encoding, "actions": self.actions, "frames": self.frames}
        recipe |= {"scale": self.scaling[0], "clip": self.scaling[1]}
        normalizer = self.normalizer and {"exact": self.normalizer.exact, **self.normalizer.get_state()}
        return {"version": FORMAT_VERSION, "recipe": recipe, "statistics": normalizer}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_format("bridge", state["version"], FORMAT_VERSION)
        Bridge.__init__(self, **state["recipe"])
        if self.encoding and (statistics := state["statistics"]):
            self.normalizer = Normalizer(self.encoding.codec, self.encoding.flat, statistics["exact"])
            self.normalizer.set_state(statistics)


def _row_count(actions: Any) -> int:
    while isinstance(actions, dict | tuple):
        actions = next(iter(actions.values() if isinstance(actions, dict) else actions))
    return len(actions)

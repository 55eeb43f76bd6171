"""Normalises for `use_spaces(config, normalize=True)`, and pools the runners' statistics."""

import uuid
from typing import Any

from gymnasium import Space
from ray.rllib.utils.spaces.space_utils import batch, unbatch

from rl_bridges.bridge.observing.measurements import measurements_of
from rl_bridges.bridge.observing.normalize import Normalizer, Statistics, merged_statistics
from rl_bridges.bridge.spec import Spec, spec_of
from rllib_ext.connectors.observations import BatchedConnector
from rllib_ext.module.scripted import is_scripted

ByAgent = dict[Any, Statistics]


class NormalizeObservations(BatchedConnector):
    """Keeps running statistics for each module. The driver's copy merges those of all runners.

    RLlib may deliver a state late, twice or never. So a runner reports all that it has seen, and the
    driver keeps the newest report of each and numbers its merges. Loading a saved state begins a new *era*,
    in which earlier reports count for nothing: the loaded statistics replace them.
    """

    def __init__(self, *spaces: Space | None, **options: Any) -> None:
        self.normalizers: dict[Any, Normalizer] = {}
        """A lone agent's key is None. A loaded state may also give each of several agents its own."""
        self._agent_of: dict[Any, Any] = {}
        """It has for each key an agent whose space that normaliser reads."""
        self._specs: dict[Any, Spec] = {}
        self.frozen = False
        self._name = uuid.uuid4().hex
        # As a runner: the era that it reports in, and what it had seen in it by the last broadcast.
        self._era_followed: str | None = None
        self._seen: ByAgent = {}
        self._batches = 0
        self._newest_merge = 0
        # As the driver: its era, the statistics at its beginning, and each runner's newest report.
        self._era_led: str | None = None
        self._loaded: ByAgent = {}
        self._reports: dict[str, dict[str, Any]] = {}
        super().__init__(*spaces, **options)

    def prepare(self, spaces_by_agent: dict[Any, Space]) -> dict[Any, Space]:
        outputs = {}
        for agent, space in spaces_by_agent.items():
            if (spec := spec_of(space)) is None:
                raise ValueError(
                    "normalize=True needs the encoded observations of use_spaces, but found others."
                )
            self._specs[agent] = spec
            outputs[agent] = spec.noting(_normalizer_for(spec).output_space(space))
        if not self.multi_agent:
            self._make(None, None)
        return outputs

    def statistics_of(self, module_id: str, agent: Any) -> dict[str, Any] | None:
        """Gives None for a module that has seen nothing yet."""
        key = self._key(module_id, agent) if self.multi_agent else None
        if key not in self.normalizers and (
            agents := [one for one in self.normalizers if one in self._specs]
        ):
            raise ValueError(f"This run normalises each agent alone: pass agent_id, one of {agents}")
        return self.normalizers[key].get_state() if key in self.normalizers else None

    def transform_batch(self, observations: Any, agent: Any = None) -> Any:
        self._batches += 1
        codec = self._specs[self._agent_of[agent]].for_critic.codec
        return self.normalizers[agent].of_encoded(observations, codec, update=not self.frozen)

    def transform_each(self, observations: list[Any], agent: Any) -> list[Any]:
        return unbatch(self.transform_batch(batch(observations), agent))

    def transform_for_module(self, observations: list[Any], agent: Any, module_id: Any, modules: Any) -> Any:
        if not self.multi_agent:
            return self.transform_each(observations, None)
        if modules is not None and module_id in modules and is_scripted(type(modules[module_id])):
            return None
        self._make(key := self._key(module_id, agent), agent)
        return self.transform_each(observations, key)

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # Pairs, since the key of a single agent is None, which not every checkpoint format allows.
        agents = [[agent, normalizer.get_state()] for agent, normalizer in self.normalizers.items()]
        seen = [[agent, list(map(list, statistics))] for agent, statistics in self._all_seen().items()]
        report = {"name": self._name, "era": self._era_followed, "batches": self._batches, "seen": seen}
        return {"agents": agents, "era": self._era_led, "report": report, "read_as": self._read_as()}

    def set_state(self, state: dict[str, Any]) -> None:
        merge = state.get("merge", 0)
        goes_on = merge and state["era"] == self._era_followed
        if goes_on and merge <= self._newest_merge:
            return
        if self.multi_agent and not merge:  # a module that the state lacks had seen nothing
            self.normalizers, self._agent_of = {}, {}
        self._make_all(state)
        seen = self._all_seen()
        for agent, moments in state.get("agents", ()):
            self.normalizers[agent].set_state(moments)
        if not goes_on:
            seen = {agent: normalizer.no_statistics() for agent, normalizer in self.normalizers.items()}
            self._name = uuid.uuid4().hex  # or an empty report would replace one that still counts
        self._seen, self._era_followed, self._newest_merge = seen, state.get("era"), merge
        if not merge:
            self._era_led, self._reports = uuid.uuid4().hex, {}
            self._loaded = {agent: normalizer.shared for agent, normalizer in self.normalizers.items()}

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        self._era_followed = self._era_led
        for state in states:
            self._make_all(state)
        for report in (state["report"] for state in (*states, self.get_state())):
            known = self._reports.get(report["name"], report)
            if report["era"] == self._era_led and report["batches"] >= known["batches"]:
                self._reports[report["name"]] = report
        seen = [dict(report["seen"]) for report in self._reports.values()]
        agents = []
        for agent, normalizer in self.normalizers.items():
            total = merged_statistics(self._loaded[agent], *(one[agent] for one in seen if agent in one))
            moments = {"shared": total, "own": normalizer.no_statistics()}
            agents.append([agent, {part: list(map(list, values)) for part, values in moments.items()}])
        merged = {"agents": agents, "era": self._era_led, "merge": self._newest_merge + 1}
        merged["read_as"] = self._read_as()
        # APPO and IMPALA only pass the result on to their runners, yet save this copy.
        self.set_state(merged)
        return merged

    def _key(self, module_id: Any, agent: Any) -> Any:
        return agent if agent in self.normalizers else f"module {module_id}"

    def _make(self, key: Any, agent: Any) -> None:
        if key not in self.normalizers:  # RLlib sets the spaces again whenever the pipeline changes
            self.normalizers[key], self._agent_of[key] = _normalizer_for(self._specs[agent]), agent
            self._seen[key] = self._loaded[key] = self.normalizers[key].no_statistics()

    def _make_all(self, state: dict[str, Any]) -> None:
        read_as = dict(state.get("read_as", ()))
        for key, _ in state.get("agents", ()):
            self._make(key, read_as.get(key, key))

    def _read_as(self) -> list[list[Any]]:
        return list(map(list, self._agent_of.items()))

    def _all_seen(self) -> ByAgent:
        return {
            agent: merged_statistics(self._seen[agent], one.own) for agent, one in self.normalizers.items()
        }


def _normalizer_for(spec: Spec) -> Normalizer:
    return Normalizer(measurements_of(spec.codec) + spec.state_measurements, spec.flat)


def normalizer_among(pieces: list[Any]) -> NormalizeObservations | None:
    return next((piece for piece in pieces if isinstance(piece, NormalizeObservations)), None)

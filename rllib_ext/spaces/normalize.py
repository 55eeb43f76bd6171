"""The connector behind `use_spaces(config, normalize=True)`."""

from typing import Any

from gymnasium import Space
from ray.rllib.utils.spaces.space_utils import batch, unbatch

from rl_bridges.spaces.normalize import Normalizer
from rllib_ext.connectors import BatchedConnector
from rllib_ext.spaces.encoding import encoding_of, noted


class NormalizeObservations(BatchedConnector):
    """Keeps running statistics per agent. RLlib merges those of all runners between iterations."""

    def __init__(self, *spaces: Space | None, **options: Any) -> None:
        self.normalizers: dict[Any, Normalizer] = {}
        super().__init__(*spaces, **options)

    def prepare(self, spaces_by_agent: dict[Any, Space]) -> dict[Any, Space]:
        outputs = {}
        for agent, space in spaces_by_agent.items():
            encoding = encoding_of(space)
            if encoding is None:
                raise ValueError(
                    "normalize=True needs the encoded observations of use_spaces, but found others."
                )
            if agent not in self.normalizers:  # RLlib sets the spaces again whenever the pipeline changes
                self.normalizers[agent] = Normalizer(encoding.codec, encoding.flat)
            outputs[agent] = noted(self.normalizers[agent].output_space(space), encoding)
        return outputs

    def transform_batch(self, observations: Any, agent: Any = None) -> Any:
        return self.normalizers[agent](observations)

    def transform_each(self, observations: list[Any], agent: Any) -> list[Any]:
        return unbatch(self.transform_batch(batch(observations), agent))

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # Pairs, since the key of a single agent is None, which not every checkpoint format allows.
        return {"agents": [[agent, normalizer.get_state()] for agent, normalizer in self.normalizers.items()]}

    def set_state(self, state: dict[str, Any]) -> None:
        for agent, moments in state.get("agents", ()):
            self.normalizers[agent].set_state(moments)

    def merge_states(self, states: list[dict[str, Any]]) -> dict[str, Any]:
        known = [dict(state["agents"]) for state in states]
        return {"agents": [[a, n.merged(one[a] for one in known)] for a, n in self.normalizers.items()]}

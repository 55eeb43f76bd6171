"""ConnectorV2 pieces that check and encode observations."""

from typing import Any

from ray.rllib.connectors.connector_v2 import ConnectorV2


class BatchedConnector(ConnectorV2):
    """An env-to-module piece that BatchedEnvRunner can run on all sub-envs at once."""

    def transform_batch(self, observations: Any) -> Any:
        """The newest observations of all sub-envs, batched, as this piece rewrites them."""
        raise NotImplementedError

"""Reaches the private methods of the high-level API's env factories."""

from typing import Any

from tianshou.highlevel.env import EnvFactory


def envpool_arguments(
    factory: Any, task: str, kwargs: dict[str, Any], mode: Any
) -> tuple[str, dict[str, Any]]:
    """Calls the two methods that subclasses of Tianshou's EnvPoolFactory override."""
    return factory._transform_task(task), factory._transform_kwargs(kwargs, mode)


class MakesOnlyVectorEnvs(EnvFactory):
    def _create_env(self, mode: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} makes only vector envs. Call create_venv.")

from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401

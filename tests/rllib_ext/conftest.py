import os
from pathlib import Path

import pytest
import ray

REPOSITORY = str(Path(__file__).parents[2])


@pytest.fixture(scope="module")
def importable_in_workers():
    """Processes that Ray starts inherit this PYTHONPATH, so they find `tests` and `examples`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", REPOSITORY, prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def local_ray(importable_in_workers):
    # Building an algorithm without this fixture may have left a Ray running.
    ray.shutdown()
    ray.init(address="local", num_cpus=6, include_dashboard=False, object_store_memory=300 * 2**20)
    yield
    ray.shutdown()

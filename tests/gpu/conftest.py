import pytest
import torch

from tests.rllib_ext.conftest import importable_in_workers, local_ray  # noqa: F401


@pytest.fixture(autouse=True, scope="session")
def a_gpu():
    assert torch.cuda.is_available(), f"torch {torch.__version__} finds no GPU"

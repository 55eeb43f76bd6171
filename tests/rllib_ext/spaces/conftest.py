import pytest

from tests.rllib_ext.spaces.support import Spy


@pytest.fixture
def spy():
    Spy.start()
    yield Spy
    Spy.stop()

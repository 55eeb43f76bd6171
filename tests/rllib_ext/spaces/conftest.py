import pytest

from tests.rllib_ext.spaces.support import Spy


@pytest.fixture
def spy():
    hook = Spy.start()
    yield Spy
    hook.remove()

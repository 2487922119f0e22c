import pytest

from tests.support.machines import Machines


@pytest.fixture
def machines():
    with Machines() as machines:
        yield machines

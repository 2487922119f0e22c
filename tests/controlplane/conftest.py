import pytest

from tests.support.control_plane import ControlPlane


@pytest.fixture
def plane(tmp_path):
    with ControlPlane(tmp_path) as plane:
        yield plane

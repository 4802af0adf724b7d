import pytest

from support.processes import Workplace


@pytest.fixture
def workplace(tmp_path):
    place = Workplace(tmp_path)
    yield place
    place.clean_up()

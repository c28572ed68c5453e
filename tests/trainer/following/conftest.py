import pytest

from tests.trainer.traffic.scripted import Traffic


@pytest.fixture
def traffic(tmp_path):
    return Traffic(tmp_path)

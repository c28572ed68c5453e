import pytest

from actserve_policy import Store
from tests.docs.pages import blocks, follow
from tests.programs import program


@pytest.mark.slow
def test_the_walk_from_a_trained_policy_to_a_served_one(tmp_path):
    program("curl")
    printed = follow(blocks("docs/trained-policy.md"), tmp_path)
    assert '"action":1,' in printed, "the pole is falling to the right"
    assert Store(tmp_path / "models").manifest("pole", 1).score.mean_return > 100
    assert (tmp_path / "pole.onnx").exists()

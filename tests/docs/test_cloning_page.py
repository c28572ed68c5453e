import pytest

from tests.commands import ROOT
from tests.docs.pages import blocks, follow


@pytest.mark.slow
def test_cloning_a_teacher(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    briefly = {"ACTSERVE_STEPS": "300", "ACTSERVE_GRADIENT_STEPS": "20"}
    follow(blocks("docs/cloning.md", "console"), tmp_path, **briefly)

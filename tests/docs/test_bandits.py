import shutil

import pytest

from actserve_policy import Store
from tests.commands import ROOT
from tests.docs.pages import blocks, follow
from tests.programs import program


@pytest.mark.slow
def test_the_walk_from_a_csv_file_to_a_watched_canary(tmp_path):
    program("node")
    shutil.copytree(ROOT / "examples" / "offers", tmp_path / "examples" / "offers")
    print(follow(blocks("docs/bandits.md"), tmp_path))
    store = Store(tmp_path / "models")
    assert store.current("offers").live == 2
    assert store.manifest("offers", 2).score.mean_return == pytest.approx(0.3, abs=0.08), "the best possible is 0.3"

import shutil

import pytest

from tests.commands import ROOT
from tests.docs.pages import blocks, follow


@pytest.mark.slow
def test_from_a_game_to_an_opponent(tmp_path):
    shutil.copytree(ROOT / "examples/games", tmp_path, dirs_exist_ok=True)
    briefly = {"ACTSERVE_STEPS": "4000", "ACTSERVE_SCORE_EPISODES": "10", "ACTSERVE_EVAL_EPISODES": "10"}
    printed = follow(blocks("docs/games.md"), tmp_path, first="exec < /dev/null", **briefly)
    assert "You gave up." in printed

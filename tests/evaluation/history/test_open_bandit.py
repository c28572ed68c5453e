"""The Open Bandit Dataset's sample: real logs with under 70 clicks each. `make test-slow` installs it."""

import importlib.util
from pathlib import Path

import numpy as np
import pandas
import pytest

from actserve_evaluation.estimates import CannotTell, estimate
from actserve_evaluation.history import Columns, import_history
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import element_count
from tests.bundles import network_bundle

OBP = importlib.util.find_spec("obp")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(OBP is None, reason="obp is not installed")]


@pytest.mark.parametrize("campaign", ["all", "men", "women"])
@pytest.mark.parametrize("logged", ["random", "bts"])
def test_it_imports_as_it_is_and_gives_no_confident_verdict(tmp_path, logged, campaign):
    path = Path(OBP.origin).parent / "dataset" / "obd" / logged / campaign / f"{campaign}.csv"
    frame = pandas.read_csv(path)
    observation = ("position", *(column for column in frame if column.startswith("user")))
    columns = Columns(
        observation=observation, action=("item_id",), reward="click", probability="propensity_score", time="timestamp"
    )
    assert import_history(path, tmp_path / "log", "obd", columns, models=tmp_path / "models").added == 10_000
    log = DecisionLog(tmp_path / "log", "obd")

    # The hardest case is to show everyone the item that did best in this very log, by luck.
    luckiest = (frame["click"] / frame["propensity_score"]).groupby(frame["item_id"]).sum().idxmax()
    weights = np.zeros((element_count(log.spaces[0]), log.spaces[1].n))
    weights[0, luckiest] = 1
    lucky = network_bundle(*log.spaces, hidden=(), weights=[weights])
    for name, bundle, sample in (
        ("luckiest", lucky, False),
        ("any", network_bundle(*log.spaces), False),
        ("drawn", lucky, True),
    ):
        try:
            found = estimate(bundle.open("obd", 1), log, RewardRules(), sample=sample)
        except CannotTell as refusal:
            print(logged, campaign, name, refusal)
            continue
        print(logged, campaign, name, f"{found.mean_low:.4f} to {found.mean_high:.4f}, logged {found.logged_return}")
        assert found.logged_return == frame["click"].mean()
        assert found.verdict == "unclear"
        assert found.mean_high - found.mean_low > found.logged_return / 2

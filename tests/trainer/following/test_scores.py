"""How long a version stays live to earn a score."""

import numpy as np

from actserve_trainer.following.scores import Scores
from tests.trainer.traffic.played import episodes_of


def five_episodes_of(version):
    steps = episodes_of([[(0, 0, 0.5, 1)] * 10] * 5)
    steps.versions[:] = version
    return steps, np.ones(5, bool)


def test_versions_of_long_episodes_are_held_for_a_score_now_and_then():
    """Each version would otherwise play five episodes."""
    scores = Scores({})
    live = 0
    played = []
    for _ in range(200):
        if not scores.is_held(live):
            scores.begin(live := live + 1)
        scores.add(*five_episodes_of(live))
        played.append(live)
    scored = list(filter(scores.is_scored, scores.versions))
    assert scores.best == scored[-1] > live - 15
    assert 0.25 < np.isin(played, scored).mean() <= 1 / 3


def test_a_budget_ends_with_a_recent_version_scored():
    """30 episodes take 300 of the 1,000 steps."""
    scores = Scores({})
    live = 0
    for steps_left in range(1000, 0, -50):
        if not scores.is_held(live):
            scores.begin(live := live + 1, steps_left)
        scores.add(*five_episodes_of(live))
    assert (scores.best, live) == (11, 15)

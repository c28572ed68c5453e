"""A policy with Dict actions, in format 3, and the log of one episode of it. The samples are never edited."""

import json
from pathlib import Path

import pytest

from actserve_policy import Store
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.reward_rules import RewardRules

SAMPLES = Path(__file__).parent / "nested"
ANSWERS = json.loads((SAMPLES / "answers.json").read_text())


def elements(action):
    feed, coolant = action["cut"].values() if isinstance(action["cut"], dict) else action["cut"]
    return [*feed, coolant, action["tool"]]


def test_the_bundle_gives_the_answers_that_it_gave():
    policy = Store(SAMPLES / "models").load("workshop")
    assert policy.manifest.format == 3
    for step, case in enumerate(ANSWERS):
        greedy = policy.predict(case["observation"], case["mask"])
        drawn = policy.sample(case["observation"], case["mask"], seed=7, step=step)
        for name, action in ("greedy", greedy.action), ("drawn", drawn.action), ("unclipped", drawn.unclipped_action):
            assert elements(action) == pytest.approx(elements(case[name]), abs=1e-5)
        assert drawn.log_prob == pytest.approx(case["log_prob"], abs=1e-5)


def test_the_log_is_read_as_it_was_played():
    log = DecisionLog(SAMPLES / "log", "workshop")
    steps = newest_episodes(log, ["mask", "unclipped_action", "log_prob"], rules=RewardRules()).steps
    for row, case in zip(steps.to_pylist(), ANSWERS, strict=True):
        assert elements(row["action"]) == elements(case["drawn"])
        assert elements(row["unclipped_action"]) == elements(case["unclipped"])
        assert (row["mask"], row["log_prob"]) == (case["mask"], case["log_prob"])

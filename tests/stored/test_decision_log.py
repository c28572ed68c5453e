"""A decision log that a server wrote during a canary, and what its callers were answered. They are never edited."""

import json
from pathlib import Path

from actserve_policy.decisions.columns import from_column
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.reward_rules import RewardRules

SAMPLE = Path(__file__).parent / "decision-log"


def test_its_whole_episodes_are_read_as_they_were_played():
    log, answers = DecisionLog(SAMPLE / "log", "shop"), json.loads((SAMPLE / "answers.json").read_text())
    columns = ["observation", "mask", "log_prob", "chosen_by", "canary_percent"]
    steps, tally, pending = newest_episodes(log, columns, rules=RewardRules())
    assert (tally.settled + pending, tally.gaps, tally.unfinished + pending) == (4, 0, 1)
    assert steps.select(list(answers[0])).to_pylist() == answers
    assert steps["chosen_by"].to_pylist() == ["draw", "stream"] * 3
    assert steps["canary_percent"].to_pylist() == [50] * 6
    stock, camera, day = from_column(log.spaces[0], steps["last_observation"][-1:])
    assert (stock.tolist(), camera.shape, camera.mean(), day.tolist()) == ([[2, 2.5]], (1, 20, 20, 3), 2, [2])
    assert from_column(log.spaces[0], steps["observation"])[0].tolist() == [[0, 0.5], [1, 1.5]] * 3


def test_its_rewards_have_no_ids():
    (rewards,) = DecisionLog(SAMPLE / "log", "shop").batches("rewards", ["time", "reward_id", "step"])
    assert rewards.column_names == ["time", "reward_id", "step"]
    assert set(rewards["reward_id"].to_pylist()) == {None}

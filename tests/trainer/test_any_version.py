"""`--from` a version whose weights do not fit: here a table, which always takes the second action."""

import numpy as np
import pytest

from actserve_policy import InvalidInput, Store
from actserve_trainer import train_on_traffic
from tests.bundles import table_bundle
from tests.logs import LogWriter
from tests.trainer.deep.tasks import Wages, advance, learning

TABLE = table_bundle(np.array([[0.0, 1.0], [0.0, 1.0]]))
TWO_DAYS = {"env_kwargs": {"days": 2}, "hidden": (8,), "discount": 0.5}


def test_ppo_starts_as_a_clone_with_a_critic_that_knows_its_returns():
    with learning(Wages, "ppo", steps=400, envs=2, rollout_steps=20, **TWO_DAYS) as learner:
        learner.start_from(TABLE)
        outputs = learner.outputs(learner.parameters())([np.array([0, 1])])
    assert outputs["value"] == pytest.approx([1 + 3 / 2, 3], abs=0.1)
    assert outputs["logits"].argmax(1).tolist() == [1, 1]


def test_sac_keeps_its_clone_until_its_critics_are_warm():
    settings = {"steps": 200, "warm_up_steps": 24, "critic_hidden": (8,), "batch_size": 8, "start_from": "wages"}
    with learning(Wages, "sac", **TWO_DAYS, **settings) as learner:
        learner.start_from(TABLE)
        cloned = learner.parameters()["actor_output.weight"]
        assert learner.outputs(learner.parameters())([np.array([0, 1])])["logits"].argmax(1).tolist() == [1, 1]
        advance(learner, (learner.steps + 48) / 200)
        assert learner.algorithm.critic_steps == 24
        np.testing.assert_array_equal(learner.parameters()["actor_output.weight"], cloned)
        advance(learner, (learner.steps + 8) / 200)
        assert not np.array_equal(learner.parameters()["actor_output.weight"], cloned)


@pytest.fixture
def log(tmp_path):
    """Another policy wrote it, which always took the first action."""
    Store(tmp_path).publish("wages", TABLE)
    writer = LogWriter(tmp_path / "log", "wages", (TABLE.manifest.observation_space, TABLE.manifest.action_space))
    for number in range(60):
        writer.episode(f"e{number}", [1.0, 3.0], log_prob=-0.7)
    writer.flush()
    return tmp_path / "log"


@pytest.mark.slow
def test_on_a_log_the_version_is_cloned_and_not_the_logged_actions(log, tmp_path):
    settings = {"hidden": (8,), "learning_rate": 1e-12, "passes": 1, "epochs": 1}
    learnt = train_on_traffic("ppo", log, start_from="wages", models=tmp_path, **settings)
    assert Store(tmp_path).load("wages", learnt.version).predict_batch(np.array([0, 1])).actions.tolist() == [1, 1]


def test_a_follower_says_how_to_start_from_it(log, tmp_path):
    with pytest.raises(InvalidInput, match="Train once from it without `follow=True`"):
        train_on_traffic("ppo", log, start_from="wages", name="new", follow=True, models=tmp_path)

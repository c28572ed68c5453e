import json
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

from actserve_cli.main import main
from actserve_evaluation.episodes import OneAtATime
from actserve_evaluation.rules import rule_actor
from actserve_policy import InvalidInput, Store, load
from actserve_policy.spaces import Box, Discrete
from actserve_trainer import train, train_on_traffic
from actserve_trainer.sources.teacher import labelled
from tests.bundles import cartpole_bundle, cliff_bundle
from tests.commands import ROOT
from tests.logs import LogWriter
from tests.trainer.deep.tasks import Tolls, advance, learning
from tests.trainer.traffic.played import episodes_of, fit, served, setup_for

SMALL = {"hidden": (16,), "learning_rate": 0.03, "evaluations": 1}
RULES = """
class First:
    def __init__(self):
        self.first = None

    def __call__(self, observation):
        if self.first is None:
            self.first = observation
        return self.first - 1


total = 0


def summing(observation):
    global total
    total += int(observation)
    return total
"""


@pytest.fixture
def rules(tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    return tmp_path / "rules.py"


def test_a_teacher_with_memory_sees_each_episode_in_order_and_apart(rules):
    steps = episodes_of([[(seen, 0, 1, 0) for seen in episode] for episode in ([1, 2, 3], [2], [3, 1])])
    first, summing = (rule_actor(f"{rules}:{name}", Discrete(4), Discrete(9)) for name in ("First", "summing"))
    assert isinstance(summing, OneAtATime)
    assert labelled(steps, first, Discrete(4), np.arange(3)).actions.tolist() == [0, 0, 0, 1, 2, 2]
    assert labelled(steps, summing, Discrete(4), np.arange(3)).actions.tolist() == [1, 3, 6, 2, 3, 4]


def test_a_rule_with_memory_becomes_a_version_and_both_scores_are_shown(rules, tmp_path, capsys):
    cue = f"{ROOT}/tests/trainer/deep/tasks.py:Cue"
    options = "--memory gru --memory-size 8 --sequence-steps 8 --hidden 16 --steps 200 --gradient-steps 60 --json"
    options += f" --learning-rate 0.03 --evaluations 1 --models {tmp_path} --teacher {rules}:First"
    assert main(["train", "bc", cue, *options.split()]) == 0
    done = json.loads(capsys.readouterr().out)
    assert (done["version"], done["live"], done["score"]["mean_return"], done["teacher_return"]) == (1, 1, 1, 1)


@pytest.mark.slow
def test_a_table_can_teach(tmp_path):
    Store(tmp_path).publish("cliff", cliff_bundle(row=2))
    settings = SMALL | {"steps": 400, "gradient_steps": 100, "max_episode_steps": 30}
    trained = train("bc", "CliffWalking-v1", teacher="cliff", models=tmp_path, **settings)
    assert trained.score.mean_return == trained.teacher_return == -13


def best_lanes(batch):
    gates = ({name: values[row] for name, values in batch.observations.items()} for row in range(len(batch.slots)))
    return np.array([Tolls.best(gate) for gate in gates])


def test_the_pupil_drives_and_learns_what_the_teacher_would_have_done():
    """It learns next to nothing here, so its own choices are dearer than those that it is taught."""
    with learning(Tolls, "bc", steps=200, gradient_steps=4, hidden=(4,), learning_rate=1e-9) as pupil:
        pupil.teacher = best_lanes
        advance(pupil)
        lessons = pupil._lessons
    entries = dict(zip(Tolls.observation_space, lessons.observations, strict=True))
    gates = [{name: values[row] for name, values in entries.items()} for row in range(len(lessons))]
    assert lessons.actions.tolist() == [Tolls.best(gate) for gate in gates]
    is_cheapest = np.isclose(-lessons.rewards, [Tolls.costs(gate)[Tolls.best(gate) - 1] for gate in gates])
    assert is_cheapest[:20].all()
    assert is_cheapest[50:].mean() < 0.8


def test_a_run_resumes_exactly():
    settings = {"steps": 100, "gradient_steps": 20, "hidden": (4,), "frames": 2}
    with learning(Tolls, "bc", **settings) as whole, learning(Tolls, "bc", **settings) as resumed:
        whole.teacher = best_lanes
        resumed.teacher = best_lanes
        advance(whole, 0.5)
        resumed.restore(whole.state())
        assert advance(resumed) == advance(whole)
        np.testing.assert_equal(resumed.state(), whole.state())


@pytest.mark.parametrize("unit", [0.001, 1000])
def test_a_log_without_rewards_or_probabilities_is_cloned_whatever_the_size_of_its_actions(unit, tmp_path):
    log = LogWriter(tmp_path / "log", "valve", (Box.of(0, 1, [1]), Box.of(-np.inf, np.inf, [1])))
    for step, level in enumerate(np.linspace(0, 1, 100)):
        log.decide("day", step, observation=[level], action=[unit * (5 + level)])
    log.flush()
    settings = {"hidden": (16,), "learning_rate": 0.03, "gradient_steps": 200}
    train_on_traffic("bc", tmp_path / "log", name="valve", models=tmp_path, **settings)
    found = load(tmp_path / "valve@1").predict_batch(np.float32([[0.1], [0.8]])).actions
    assert found[:, 0] / unit == pytest.approx([5.1, 5.8], abs=0.03)


def test_one_odd_episode_among_those_held_out_does_not_end_the_learning_early():
    held_out = np.random.default_rng(0).permutation(100)[0]
    episodes = [[(seen, seen ^ (number == held_out), 1, 0) for seen in (0, 1, 0, 1)] for number in range(100)]
    switch = SimpleNamespace(observation_space=spaces.Discrete(2), action_space=spaces.Discrete(2))
    setup = setup_for("bc", switch, hidden=(16,), learning_rate=0.01, gradient_steps=200)
    fit(setup.learner, episodes_of(episodes))
    assert served(setup).predict_batch([0, 1], details=True).details.probabilities.diagonal().min() > 0.995


@pytest.mark.slow
def test_the_clone_of_a_random_policy_has_its_probabilities_and_not_its_luck(tmp_path):
    rng = np.random.default_rng(0)
    log = LogWriter(tmp_path / "log", "coin", (Box.of(0, 1, [8]), Discrete(2)))
    for number in range(600):
        log.decide(f"e{number}", 0, observation=rng.random(8).tolist(), action=int(rng.random() < 0.7))
    log.flush()
    train_on_traffic("bc", tmp_path / "log", name="coin", models=tmp_path, learning_rate=0.01, gradient_steps=200)
    decisions = load(tmp_path / "coin@1").predict_batch(rng.random((100, 8), np.float32), details=True)
    assert np.abs(decisions.details.probabilities[:, 1] - 0.7).mean() < 0.1


@pytest.mark.parametrize(
    ("teacher", "cause"),
    [(None, "needs `teacher=`"), ("pole", "pole cannot teach in Pendulum-v1: it has the observation space")],
)
def test_a_teacher_that_does_not_fit_is_named(teacher, cause, tmp_path):
    Store(tmp_path).publish("pole", cartpole_bundle())
    with pytest.raises(InvalidInput, match=cause):
        train("bc", "Pendulum-v1", teacher=teacher, models=tmp_path, on_progress=pytest.fail)

"""Learning from a log as it is."""

import signal
from datetime import UTC, datetime

import numpy as np
import pytest

from actserve_policy.errors import InvalidInput, NotFound
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Box, Discrete
from actserve_policy.store import load
from actserve_trainer import Interrupted, train_on_traffic
from actserve_trainer.algorithms.needs import Needs
from actserve_trainer.algorithms.ppo import PPO
from actserve_trainer.traffic.exploration import explores
from actserve_trainer.traffic.outcome import LeftOut
from tests.bundles import cliff_bundle
from tests.logs import LogWriter
from tests.trainer.traffic.scripted import SPACES


def learn(traffic, algorithm="q-learning", **options):
    return train_on_traffic(algorithm, traffic.folder / "log", models=traffic.store.root, **{"name": "shop"} | options)


def first_values(traffic, learnt):
    return traffic.store.load(learnt.name, learnt.version).predict(0, details=True).details.q_values


def test_the_new_version_keeps_what_callers_rely_on_and_does_not_go_live(traffic):
    traffic.store.publish("shop", cliff_bundle())
    for action in range(4):
        traffic.play(30, action % 3, action=action)
    traffic.play(5, 100, log_prob=None)
    learnt = learn(traffic, name=None, start_from="shop")
    assert (learnt.version, traffic.live, learnt.left_out) == (2, 1, LeftOut(greedy=5))
    assert first_values(traffic, learnt) == pytest.approx([0, 1, 2, 0], abs=1e-6)
    old, new = (traffic.store.load("shop", version).info for version in (1, 2))
    assert (new.env, new.action_names, new.example, new.score) == (old.env, old.action_names, old.example, None)
    assert learn(traffic, name="other", start_from="shop").version == 1
    assert traffic.store.current("other") is None


def test_only_the_newest_steps_are_read(traffic):
    traffic.play(500, 1, version=1)
    since = datetime.now(UTC)
    traffic.play(100, 3, version=1)
    assert learn(traffic, since=since).steps == 100
    learnt = learn(traffic, steps=100)
    assert (learnt.steps, first_values(traffic, learnt)[0]) == (100, pytest.approx(3))


def test_returns_may_come_from_elsewhere(traffic):
    for number in range(100):
        traffic.decide(str(number), 0, log_prob=-1.0)
        traffic.decide(str(number), 1, log_prob=-1.0, observation=1)
    traffic.flush()
    with pytest.raises(InvalidInput, match="100 of 100 episodes"):
        learn(traffic)
    learnt = learn(traffic, returns={str(number): 8.0 for number in range(100)}, discount=0.5)
    assert first_values(traffic, learnt)[0] == pytest.approx(4)


def test_without_its_last_observation_a_truncated_step_bootstraps_from_its_own(tmp_path):
    log = LogWriter(tmp_path / "log")
    for number in range(100):
        log.decide(f"told{number}", 0, log_prob=-1.0, observation=1)
        log.reward(f"told{number}", 0, 0, truncated=True, observation=0)
        log.decide(f"untold{number}", 0, log_prob=-1.0)
        log.reward(f"untold{number}", 0, 1, truncated=True)
    log.flush()
    train_on_traffic("sarsa", tmp_path / "log", name="shop", models=tmp_path, discount=0.5)
    assert load(tmp_path / "shop@1").model.q_values[:2, 0] == pytest.approx([2, 1])


@pytest.mark.parametrize(
    ("log_prob", "advice"),
    [
        (None, "in each of its 200 episodes.*use SampleAction"),
        (0.0, "0 of its 200 drawn.*100 are needed.*larger epsilon"),
    ],
)
def test_a_log_that_explores_too_little_is_refused(traffic, log_prob, advice):
    traffic.play(200, version=1, log_prob=log_prob)
    with pytest.raises(InvalidInput, match=f"explores too little to learn from: {advice}"):
        learn(traffic)
    assert traffic.store.versions("shop") == []


def test_a_wild_reward_is_named_and_left_out(traffic):
    traffic.play(1, -1e308, version=1)
    with pytest.raises(InvalidInput, match=r"reward has a value of size 1e\+308"):
        learn(traffic)
    traffic.play(100, version=1)
    traffic.play(1, 1e9, version=1)
    learnt = learn(traffic)
    assert (learnt.left_out, first_values(traffic, learnt)[0]) == (LeftOut(wild=2), pytest.approx(1))


def test_a_log_of_clicks_alone_is_refused_until_its_rules_are_set(traffic):
    traffic.store.publish("shop", cliff_bundle())
    traffic.show(1000, clicks={0: 0.02, 1: 0.1})
    with pytest.raises(InvalidInput, match=r"have no reward.*actserve rewards shop --one-step --missing 0"):
        learn(traffic, sparse_rewards=True)
    traffic.store.set_reward_rules("shop", RewardRules(one_step=True, missing=0, window=60))
    with pytest.raises(InvalidInput, match="1,000 wait for a reward that comes after their window"):
        learn(traffic)
    traffic.store.set_reward_rules("shop", RewardRules(one_step=True, missing=0, window=1))
    traffic.close_windows(1)
    assert first_values(traffic, learn(traffic, hold_back=0))[:2] == pytest.approx([0.02, 0.1])


def test_the_logs_returns_are_not_shown_as_the_new_versions(traffic):
    traffic.play(100, 280, version=1)
    shown = []
    learnt = learn(traffic, on_progress=shown.append)
    assert {progress.training_return for progress in shown} == {None}
    assert traffic.store.bundle("shop", learnt.version).history().training.returns == []


def test_a_signal_publishes_what_has_been_learnt(traffic):
    traffic.play(100, version=1)
    with pytest.raises(Interrupted) as stop:
        learn(traffic, on_progress=lambda _: signal.raise_signal(signal.SIGTERM))
    assert traffic.store.manifest("shop", 1).ending == "interrupted"
    assert traffic.store.current("shop") is None
    assert list(stop.value.published.run_folder.glob("events.out.tfevents.*"))


@pytest.mark.parametrize(
    ("needs", "steps"),
    [(Needs(), 100), (Needs(probabilities=False), 103), (Needs(rewards=False, probabilities=False), 105)],
)
def test_an_algorithm_is_shown_once_each_step_that_has_what_it_needs(traffic, monkeypatch, needs, steps):
    traffic.play(100, version=1)
    traffic.play(3, version=1, log_prob=None)
    traffic.decide("unrewarded", 0)
    traffic.decide("unrewarded", 1)
    traffic.flush()
    shown = []
    monkeypatch.setattr(PPO, "needs", needs)
    monkeypatch.setattr(PPO, "remember", lambda _, data: shown.append(int(data.valid.sum())))
    monkeypatch.setattr(PPO, "update", lambda *_: {})
    assert learn(traffic, "ppo").steps == sum(shown) == steps


@pytest.mark.parametrize("unmasked", [0, 1])
def test_a_version_needs_masks_if_every_call_had_one(traffic, unmasked):
    traffic.play(100, version=1, mask=[True, False, True, True])
    traffic.play(unmasked, version=1)
    assert traffic.store.manifest("shop", learn(traffic).version).needs_mask == (not unmasked)


def test_exploring_is_a_matter_of_probability_or_of_density_between_the_bounds():
    assert explores(np.log([0.5, 0.51, 0.01]), Discrete(2)).tolist() == [True, False, True]
    assert explores(np.log([0.09, 0.11]), Box.of(0, 1000, (1,))).tolist() == [True, False]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"algorithm": "a2c"}, InvalidInput, "a2c cannot learn from a log: use ppo"),
        ({"name": None}, InvalidInput, "`name=` or `start_from=` is needed"),
        ({"name": "shoe"}, NotFound, "no decisions of shoe; it has those of shop"),
        ({"eval_episodes": 3}, InvalidInput, "`eval_episodes=` has no use with `decisions=`"),
        ({"max_lag": 3}, InvalidInput, "`max_lag=` has no use without `follow=True`"),
        ({"canary": 10}, InvalidInput, "`canary=` has no use without `follow=True`"),
        ({"follow": True, "canary": 100}, InvalidInput, "above 0 and below 100"),
        ({"follow": True, "canary": 10, "keep": "best"}, InvalidInput, "`keep=` has no use with `canary=`"),
        ({"steps": 0}, InvalidInput, "setting steps"),
        (SPACES, InvalidInput, "the log holds the spaces"),
        ({"follow": True}, InvalidInput, "a new name needs `observation_space=`"),
        ({"follow": True, "action_space": "Discrete(2)"}, InvalidInput, "are needed together"),
        ({"follow": True, **SPACES, "action_space": "Tuple(Discrete(2))"}, InvalidInput, "needs Discrete actions"),
        ({"follow": True, **SPACES, "observation_space": "Box(0, 1, (2,))"}, InvalidInput, "is continuous.*ppo"),
    ],
)
def test_a_wrong_call_says_why_and_writes_nothing(traffic, options, error, message):
    traffic.play(1, version=1)
    with pytest.raises(error, match=message):
        learn(traffic, **options)
    assert not traffic.store.root.exists()

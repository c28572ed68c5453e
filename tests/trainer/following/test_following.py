"""`follow=True`, on a log that the test writes."""

import shutil
import time

import numpy as np
import pytest

from actserve_policy.bundle import Bundle
from actserve_policy.errors import InvalidInput, TooNew, Unreachable
from actserve_policy.reward_rules import RewardRules
from actserve_policy.store import Store
from actserve_trainer import Diverged, Overruled
from actserve_trainer.following import followed_policy, loop
from actserve_trainer.following.releasing import Ungated
from actserve_trainer.following.state import FollowerState
from actserve_trainer.traffic.outcome import LeftOut
from actserve_trainer.traffic.tables import TableTrafficLearner
from tests.bundles import cliff_bundle
from tests.commands import ROOT

TINY = {"envs": 1, "rollout_steps": 2, "epochs": 1, "minibatches": 1, "hidden": (4,), "memory_size": 4}


@pytest.fixture(autouse=True)
def few_versions(monkeypatch):
    monkeypatch.setattr(followed_policy, "KEPT_VERSIONS", 2)


def test_a_signal_saves_with_no_release_and_the_same_call_goes_on(traffic, monkeypatch):
    def script():
        assert traffic.store.load("shop").predict(0, details=True).details.q_values.tolist() == [0] * 4
        yield from traffic.earn(30, 9)
        yield from traffic.earn(30, 1)
        monkeypatch.setattr(Ungated, "wants_version", lambda *_: False)
        releases.append(traffic.store.current("shop"))
        traffic.play(30, 2)

    releases = []
    learnt = traffic.follow(script(), keep="best")
    assert (learnt.ending, learnt.steps, learnt.version, learnt.saved) == ("interrupted", 90, 3, 4)
    assert learnt.exploration == "it draws 99% of its actions at random"
    assert traffic.store.current("shop") == releases[0]
    monkeypatch.undo()
    learnt = traffic.follow(traffic.earn(10, 4))
    assert (learnt.steps, learnt.version) == (100, 5)
    assert traffic.store.load("shop").model.q_values[0, 0] == pytest.approx(4), "the mean of all 100"


@pytest.mark.parametrize(("options", "live", "kept"), [({}, 6, [5, 6]), ({"keep": "best"}, 2, [2, 5, 6])])
def test_at_the_end_of_a_budget_the_newest_stays_live_unless_the_best_is_asked_for(traffic, options, live, kept):
    def script():
        for reward in 1, 5, 4, 2, 3:
            yield from traffic.earn(30, reward)

    learnt = traffic.follow(script(), steps=150, **options)
    assert (learnt.ending, learnt.version, traffic.live) == ("budget", live, live)
    assert traffic.store.versions("shop") == kept
    assert learnt.logged_return == (5 if options else None)
    assert (traffic.follow(steps=150, **options).ending, traffic.live) == ("budget", live)


@pytest.mark.parametrize(
    ("options", "ending"),
    [({"steps": 40}, "budget"), ({"max_seconds": 0.5}, "budget"), ({"target_return": 1}, "target")],
)
def test_it_ends_by_itself(traffic, options, ending):
    def script():
        traffic.play(40)
        yield from range(1000)

    assert traffic.follow(script(), **options).ending == ending


def test_what_is_left_out_is_counted_and_teaches_nothing(traffic):
    def script():
        for _ in range(2):
            yield from traffic.earn(60)
        traffic.play(3, 100, version=1)
        traffic.play(2, 100, log_prob=None)
        traffic.play(4, 100, evaluation=True)
        traffic.decide("gap", 1, 3, log_prob=-1.0)
        traffic.reward("gap", 1, 100, terminated=True)
        traffic.episode("crashed", [100], 3, ends=False, log_prob=-1.0)
        traffic.reward("nobody", 0, 100)
        traffic.flush()
        for _ in range(2):
            yield
        yield from traffic.earn(1)

    learnt = traffic.follow(script(), max_lag=1, episode_timeout=0.1)
    assert (learnt.episodes, learnt.left_out) == (121, LeftOut(2, 1, 1, too_old=3, stray_rewards=1))
    assert (learnt.version, learnt.logged_return) == (4, None)
    assert traffic.store.load("shop").predict(0, details=True).details.q_values[0] == pytest.approx(1)


def test_an_episode_that_never_ends_is_learnt_from_in_pieces(traffic):
    def script():
        traffic.episode("endless", [1] * 25, ends=False, log_prob=-1.0, observation=0)
        traffic.flush("decisions")
        yield
        yield from traffic.earn(0)

    learnt = traffic.follow(script(), max_episode_steps=10, discount=0.5)
    assert (learnt.steps, learnt.history.training.returns) == (20, [10, 10])
    assert traffic.store.load("shop").predict(0, details=True).details.q_values[0] == pytest.approx(2)


def test_it_resumes_with_its_steps_scores_settings_and_open_episodes(traffic):
    def before():
        traffic.episode("long", [0, 0], ends=False, log_prob=-1.0, action=1)
        yield from traffic.earn(60, 7)
        yield from traffic.earn(30, 1)

    def after():
        assert traffic.live == 3
        traffic.decide("long", 2, 3, log_prob=-1.0, observation=2)
        traffic.reward("long", 2, 7, terminated=True)
        yield from traffic.earn(1, 400)

    traffic.follow_until_killed(before(), discount=0.25)
    with pytest.raises(InvalidInput, match="being learnt by q-learning"):
        traffic.follow(algorithm="sarsa")
    with pytest.raises(InvalidInput, match="it has the action space"):
        traffic.follow(action_space="Discrete(5)")
    learnt = traffic.follow(after(), observation_space=None, action_space=None)
    assert (learnt.steps, learnt.version) == (94, 4)
    assert traffic.store.manifest("shop", 4).settings["follower"]["scores"]["1"] == [427, 61, 60]
    assert len(learnt.history.training.returns) == 92
    assert traffic.store.manifest("shop", 4).settings["discount"] == 0.25
    assert traffic.store.load("shop", 4).model.q_values[0, 0] < 20, "the earlier steps still count"


def test_a_kill_between_publishing_and_releasing_does_not_cost_the_name(traffic, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Store, "promote", lambda *_, **__: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            traffic.follow()
    assert traffic.follow(traffic.earn(1)).steps == 1


def test_a_release_whose_answer_was_lost_is_still_its_own(traffic, monkeypatch):
    promote = Store.promote

    def lost(*arguments, **options):
        monkeypatch.undo()
        promote(*arguments, **options)
        raise Unreachable("the bucket does not answer")

    def script():
        monkeypatch.setattr(Store, "promote", lost)
        yield from traffic.earn(1)
        yield from traffic.earn(1)

    assert traffic.follow(script()).steps == 2


@pytest.mark.parametrize(
    "change", [lambda s: s.rollback("shop"), lambda s: s.canary("shop", 1, 10), lambda s: s.promote("shop", 2)]
)
def test_it_stops_at_a_release_that_it_did_not_write(traffic, change):
    def script():
        yield from traffic.earn(1)
        releases.append(change(traffic.store))
        traffic.play(1)

    releases = []
    with pytest.raises(Overruled, match="somebody else has changed shop"):
        traffic.follow(script())
    assert (traffic.store.current("shop"), traffic.store.versions("shop")) == (releases[0], [1, 2])
    with pytest.raises(InvalidInput, match="Pass `canary=10`"):
        traffic.follow()


def test_it_takes_no_name_of_others_but_may_go_on_from_one(traffic):
    traffic.store.publish("cliff", cliff_bundle(), release=False)
    with pytest.raises(InvalidInput, match="Pass `canary=10`"):
        traffic.follow(name="cliff")

    def script():
        assert traffic.store.publish("shop", cliff_bundle()) == 2
        for _ in range(3):
            yield from traffic.earn(1)
        assert np.array_equal(q_of("shop")[1:], q_of("cliff", 1)[1:])

    def q_of(*which):
        return traffic.store.load(*which).model.q_values

    traffic.follow(script(), start_from="cliff@1")
    assert traffic.store.versions("shop") == [2, 4, 5]


def test_pruning_spares_the_version_of_an_open_episode_with_memory(traffic, monkeypatch):
    def script():
        traffic.episode("open", [0], ends=False, log_prob=-1.0)
        for _ in range(4):
            yield from traffic.earn(60)
        assert traffic.store.versions("shop") == [1, 2, 3, 4, 5], "the log may not tell of every episode yet"
        monkeypatch.setattr(loop, "UNSEEN_SECONDS", 0)
        yield from traffic.earn(2)
        assert traffic.store.versions("shop") == [1, 5, 6]
        traffic.decide("open", 1, log_prob=-1.0)
        traffic.reward("open", 1, 0, terminated=True)
        yield from traffic.earn(2)

    traffic.follow(script(), "ppo", memory="gru", **TINY)
    assert traffic.store.versions("shop") == [6, 7]


def test_a_mask_in_the_observation_is_obeyed_from_the_first_version(traffic):
    space = "Dict({'place': Discrete(3), 'action_mask': MultiBinary(4)})"
    traffic.follow(algorithm="ppo", observation_space=space, **TINY)
    policy = traffic.store.load("shop")
    assert {policy.sample({"place": 0, "action_mask": [0, 0, 1, 0]}, seed=seed).action for seed in range(20)} == {2}


def test_while_nothing_comes_it_says_what_to_look_at_once(traffic, monkeypatch, caplog):
    def script():
        yield from range(3)
        traffic.episode("open", [0], ends=False)
        traffic.flush()
        yield from range(3)

    monkeypatch.setattr(loop, "_REPORT_SECONDS", 0)
    with caplog.at_level("INFO"):
        traffic.follow(script())
    first, second = (message for message in caplog.messages if "after 0 steps" in message)
    assert f"no server has logged a call of it to {traffic.folder / 'log'}" in first
    assert "a reward for every step" in second


def test_steps_that_a_network_still_held_back_are_read_again(traffic):
    def script():
        traffic.play(5)
        yield

    batch = TINY | {"rollout_steps": 8}
    assert traffic.follow(script(), "ppo", **batch).saved == 1
    assert traffic.follow(traffic.earn(3), "ppo", **batch).steps == 8


def test_a_server_with_a_slow_clock_is_learnt_from(traffic):
    traffic.clock_error = -600
    assert traffic.follow(traffic.earn(5)).episodes == 5
    assert traffic.follow(traffic.earn(5)).episodes == 10


@pytest.mark.parametrize("wild", [9999, 1e9, -1e31, 1e308])
def test_a_wild_reward_is_left_out_even_as_the_first(traffic, wild):
    def script():
        traffic.play(1, wild, action=1)
        yield from range(2)
        yield from traffic.earn(20)
        traffic.play(1, wild, action=2)
        yield from traffic.earn(20)

    assert traffic.follow(script()).left_out == LeftOut(wild=2)
    assert traffic.follow(traffic.earn(1)).left_out == LeftOut(wild=2)
    assert traffic.store.load("shop").model.q_values[0] == pytest.approx([1, 0, 0, 0], abs=1e-6)


def test_learning_that_diverges_goes_on_from_the_last_version(traffic, monkeypatch):
    learn = TableTrafficLearner.learn

    def diverging(learner, steps, *arguments):
        if steps.rewards.max() == 13:
            raise Diverged("the loss is no longer finite")
        return learn(learner, steps, *arguments)

    def script():
        yield from traffic.earn(5)
        traffic.play(3, 13)
        yield from range(2)
        yield from traffic.earn(5)

    def for_ever():
        while True:
            traffic.play(1, 13)
            yield

    monkeypatch.setattr(TableTrafficLearner, "learn", diverging)
    learnt = traffic.follow(script())
    assert (learnt.steps, learnt.left_out) == (10, LeftOut(diverged=3))
    with pytest.raises(Diverged):
        traffic.follow(for_ever())


def test_it_waits_for_a_damaged_file_to_be_deleted(traffic):
    def script():
        yield from traffic.earn(1)
        traffic.reward("lost", 0, 1)
        path = traffic.folder / "log" / traffic.flush()[0]
        path.write_bytes(b"no Parquet")
        yield from traffic.until(lambda: traffic.status.failing)
        assert path.name in traffic.status.failing
        path.unlink()
        yield from traffic.earn(1)
        assert traffic.status.failing is None

    assert traffic.follow(script()).steps == 2


def test_while_only_clicks_come_it_pauses_and_the_rules_then_apply_to_all_of_them(traffic):
    """Action 1 is clicked a tenth of the time, and action 0 a fiftieth."""

    def script():
        traffic.show(1000, clicks={0: 0.02, 1: 0.1})
        yield from traffic.until(lambda: traffic.status.paused)
        assert "actserve rewards shop --one-step --missing 0 --window 1s" in traffic.status.paused
        yield from range(3)
        assert traffic.store.versions("shop") == [1]
        traffic.store.set_reward_rules("shop", RewardRules(one_step=True, missing=0, window=1))
        traffic.close_windows(1)
        yield from traffic.until(lambda: traffic.live > 1)

    learnt = traffic.follow(script())
    assert (learnt.episodes, learnt.left_out, learnt.paused) == (1000, LeftOut(), None)
    assert traffic.store.load("shop").model.q_values[0, :2] == pytest.approx([0.02, 0.1])


def test_a_signal_during_a_pause_keeps_the_place_before_it(traffic):
    def script():
        traffic.show(50, clicks={0: 0.2})
        yield from traffic.until(lambda: traffic.status.paused)

    assert "have no reward" in traffic.follow(script()).paused
    assert traffic.store.versions("shop") == [1]


def test_an_episode_is_as_old_as_its_version_was_when_it_played(traffic):
    def script():
        traffic.decide("slow", 0, log_prob=-1.0)
        for _ in range(3):
            yield from traffic.earn(60)
        traffic.reward("slow", 0, 1, terminated=True)
        yield from traffic.earn(1)

    assert traffic.follow(script(), max_lag=1).episodes == 182


def test_a_version_needs_masks_while_every_call_has_one(traffic):
    def script():
        traffic.play(100, mask=[True, False, True, True])
        yield from traffic.earn(0)
        assert traffic.store.load("shop").info.needs_mask
        traffic.decide(None, 0)
        traffic.play(1, mask=[True] * 4)
        yield from traffic.earn(0)
        assert not traffic.store.load("shop").info.needs_mask

    traffic.follow(script())


@pytest.mark.parametrize("sample", ["following", "following-2"])
@pytest.mark.parametrize("rolled_back", [False, True])
def test_a_stored_run_resumes(traffic, sample, rolled_back):
    """Each learnt from 30 episodes, whose reward was 7."""

    def script():
        traffic.play(1, action=1)
        yield from range(2)

    shutil.copytree(ROOT / "tests" / "stored" / sample / "models", traffic.store.root)
    if rolled_back:
        traffic.store.rollback("shop")
    traffic.clock_error = traffic.store.manifest("shop", 2).created.timestamp() + 60 - time.time()
    learnt = traffic.follow(script(), canary=10 if rolled_back else None)
    assert (learnt.steps, learnt.saved, learnt.version) == (31, 3, 1 if rolled_back else 3)
    assert traffic.store.load("shop", 3).model.q_values[0, :2] == pytest.approx([7, 1])
    settings = traffic.store.manifest("shop", 3).settings
    assert settings["keep"] == "last"
    assert settings["follower"]["scores"]["1"][:2] == ([211, 31] if rolled_back else [210, 30])


def test_the_place_of_a_newer_actserve_is_refused():
    with pytest.raises(TooNew, match="a newer actserve wrote shop@3"):
        FollowerState.stored({"format": 3}, "shop@3")


def test_a_network_keeps_exploring_one_step_choices_unless_told_otherwise(traffic):
    traffic.store.set_reward_rules("shop", RewardRules(one_step=True))
    traffic.follow(algorithm="ppo", **TINY)
    traffic.follow(traffic.earn(2), "ppo", entropy_bonus=0.5)
    traffic.follow(traffic.earn(2), "ppo")
    assert [traffic.store.manifest("shop", v).settings["entropy_bonus"] for v in (2, 3)] == [0.5, 0.5]
    traffic.store.set_reward_rules("other", RewardRules(one_step=True))
    traffic.follow(algorithm="ppo", name="other", **TINY)
    assert traffic.store.manifest("other", 1).settings["entropy_bonus"] == 0.03


def test_a_stored_version_does_not_choose_the_encoder_that_is_run(traffic, tmp_path):
    traffic.follow(algorithm="ppo", **TINY)
    source = tmp_path / "encoder.py"
    source.write_text("raise AssertionError('it was run')")
    bundle = traffic.store.bundle("shop", 1)
    settings = bundle.manifest.settings | {"encoder": f"{source}:Encoder"}
    manifest = bundle.manifest.model_copy(update={"settings": settings})
    traffic.store.publish("shop", Bundle(manifest, bundle.files))
    with pytest.raises(InvalidInput, match="pass `encoder=` again"):
        traffic.follow(algorithm="ppo")

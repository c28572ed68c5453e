"""`follow=True` with `canary=`, where the test plays the gate."""

import time

import numpy as np
import pytest

from actserve_policy.errors import InvalidInput, NotFound
from actserve_policy.store import Store
from actserve_trainer.following import followed_policy, loop
from tests.bundles import cliff_bundle


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(followed_policy, "KEPT_VERSIONS", 2)
    monkeypatch.setattr(loop, "_REFRESH_SECONDS", 0)


def on_trial(traffic):
    canary = traffic.store.current("shop").canary
    return canary and canary.version


def next_trial(traffic, **columns):
    traffic.play(100, **columns)
    yield from traffic.until(lambda: on_trial(traffic))
    return on_trial(traffic)


def test_it_goes_on_from_any_names_live_version_and_only_puts_versions_on_trial(traffic):
    def script():
        assert traffic.store.versions("shop") == [1]
        assert (yield from next_trial(traffic)) == 2
        assert np.array_equal(traffic.store.load("shop", 2).model.q_values[1:], cliff[1:])
        assert traffic.store.manifest("shop", 2).epsilon == 0.05, "or the gate would judge its exploration"
        traffic.play(100)
        yield from range(3)
        assert traffic.store.versions("shop") == [1, 2], "a trial is not cut short"

    traffic.store.publish("shop", cliff_bundle())
    cliff = traffic.store.load("shop").model.q_values
    learnt = traffic.follow(script(), canary=5, observation_space=None, action_space=None)
    current = traffic.store.current("shop")
    assert (current.live, current.canary.version, current.canary.percent, learnt.saved) == (1, 2, 5, 3)
    assert traffic.follow(canary=5).steps == 200
    with pytest.raises(InvalidInput, match="would undo it"):
        traffic.follow()


def test_it_replaces_its_own_canary_once_it_has_learnt_from_four_times_as_many_steps(traffic):
    def after(steps):
        traffic.play(steps - traffic.status.steps)
        yield from traffic.until(lambda: traffic.status.steps == steps)
        for _ in range(3):
            time.sleep(0.1)  # versions are some way apart
            yield
        return on_trial(traffic)

    def script():
        assert (yield from next_trial(traffic)) == 2
        assert (yield from after(399)) == 2
        yield from after(400)
        yield from traffic.until(lambda: on_trial(traffic) == 3)
        assert (yield from after(1599)) == 3
        traffic.store.canary("shop", 3, 50)
        assert (yield from after(2000)) == 3, "somebody has taken this trial over"

    traffic.follow(script(), canary=10)
    assert traffic.live == 1


def test_it_prunes_no_rollback_target_and_learns_from_a_live_version_far_behind(traffic):
    def script():
        for number in range(15):
            version = yield from next_trial(traffic)
            if number < 2:
                traffic.store.promote("shop", version)
            else:
                traffic.store.rollback(f"shop@{version}")

    learnt = traffic.follow(script(), canary=10)
    assert (learnt.episodes, learnt.version) == (1500, 3)
    assert traffic.store.versions("shop") == [1, 2, 3, 15, 16]
    assert [traffic.store.rollback("shop").live for _ in range(2)] == [2, 1]


def test_after_a_rollback_it_goes_on_without_undoing_it(traffic):
    traffic.follow(traffic.earn(100))
    traffic.store.rollback("shop")

    def script():
        yield from range(3)
        assert not on_trial(traffic), "it has nothing but what was withdrawn"
        yield from next_trial(traffic)

    assert traffic.follow(script(), canary=10).steps == 200
    assert (traffic.live, on_trial(traffic)) == (1, 3)


def test_it_does_not_replace_a_trial_that_began_while_it_published(traffic, monkeypatch):
    canary = Store.canary

    def second(store, *arguments, **options):
        monkeypatch.setattr(Store, "canary", canary)
        store.canary("shop", 2, 50)
        return canary(store, *arguments, **options)

    for _ in range(2):
        traffic.store.publish("shop", cliff_bundle())
    monkeypatch.setattr(Store, "canary", second)
    traffic.follow(next_trial(traffic), canary=10)
    assert (on_trial(traffic), traffic.store.versions("shop")) == (2, [1, 2, 3])


def test_during_a_long_trial_it_saves_now_and_then(traffic, monkeypatch):
    def script():
        yield from next_trial(traffic)
        monkeypatch.setattr(loop, "_SAVE_SECONDS", 0)
        traffic.play(7)
        yield from traffic.until(lambda: traffic.status.saved == 3)

    traffic.follow_until_killed(script(), canary=10)
    assert traffic.store.manifest("shop", 3).settings["steps_used"] == 107
    assert on_trial(traffic) == 2


def test_it_refuses_a_name_that_it_could_put_nothing_on_trial_for(traffic):
    traffic.store.publish("shop", cliff_bundle(), release=False)
    with pytest.raises(NotFound, match="no version of shop is live yet"):
        traffic.follow(canary=10)
    traffic.store.promote("shop", 1)
    with pytest.raises(InvalidInput, match="may send an epsilon"):
        traffic.follow(algorithm="ppo", canary=10)

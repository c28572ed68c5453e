"""Promoting, canaries and rolling back, as writers and following servers see them."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from actserve_evaluation import gate
from actserve_policy import ActserveError, BrokenBundle, Incompatible, InvalidInput, NotFound, spaces
from tests.buckets import Hands
from tests.bundles import cliff_bundle, network_bundle, table_bundle
from tests.store.policies import Following, choosing, state, write_as_first_release

NEWEST = "demo/releases/3.json"
DAMAGES = {
    "truncated": lambda hands: hands.write(NEWEST, hands.read(NEWEST)[:40]),
    "empty": lambda hands: hands.write(NEWEST, b""),
    "newer format": lambda hands: hands.write(NEWEST, hands.read(NEWEST).replace(b'"format": 1', b'"format": 99')),
    "log missing": lambda hands: hands.remove("demo/releases"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_log_undoes_nothing_and_nobody_guesses(store, hands, damage, caplog):
    store.promote("demo", 3)
    store.promote("demo", 2)
    running = Following(store)
    whole = hands.contents("demo")
    DAMAGES[damage](hands)
    assert (running.answer(), running.alarms()) == ((2, 2), {"stale_workers"})
    assert caplog.messages.count("a policy's newest release is unknown") == 1
    fresh = Following(store)
    assert "it is not known which version of demo is live" in str(fresh.answer())
    assert fresh.answer(version=3) == (3, 3)
    before = hands.contents()
    for refused in (
        lambda: store.load("demo"),
        lambda: store.canary("demo", 1, 10),
        lambda: store.rollback("demo"),
        lambda: gate.promote(store, "demo", 1, force=True),
        lambda: store.publish("demo", choosing(4)),
    ):
        with pytest.raises(BrokenBundle, match="not known which version"):
            refused()
    assert hands.contents() == before
    hands.restore(whole)
    assert running.answer() == fresh.answer() == (2, 2)
    assert running.alarms() == set()


def test_a_server_outlasts_deleted_entries_and_follows_the_next_release(store, hands):
    for version in 2, 3, 2:
        store.promote("demo", version)
    server = Following(store)
    for number in 4, 3, 2:
        hands.remove(f"demo/releases/{number}.json")
        assert (server.answer(), server.alarms()) == ((2, 2), {"stale_workers"})
    store.promote("demo", 3)
    assert (server.answer(), server.alarms()) == ((3, 3), set())


def test_a_lost_log_does_not_make_a_version_of_the_first_release_live_again(new_store):
    hands = Hands(store := new_store())
    write_as_first_release(hands, "demo", 1, choosing(1))
    store.promote("demo", store.publish("demo", choosing(2)))
    server = Following(store)
    hands.remove("demo/releases")
    assert isinstance(Following(store).answer(), BrokenBundle)
    hands.remove("demo/.released")  # as if 0.1.0 had written the log too
    assert server.answer() == (2, 2)


def test_a_deleted_policy_stops_and_comes_back_as_it_was_though_its_log_arrives_last(new_store):
    hands = Hands(store := new_store())
    write_as_first_release(hands, "demo", 1, choosing(1))
    store.promote("demo", store.publish("demo", choosing(2)))
    server = Following(store)
    held = hands.remove("demo")
    assert isinstance(server.answer(), NotFound)
    assert isinstance(server.answer(version=2), NotFound)
    hands.restore({key: data for key, data in held.items() if key.startswith(("demo/1/", "demo/2/"))})
    assert (server.answer(), server.alarms()) == ((2, 2), {"stale_workers"})
    hands.restore(held)
    assert (server.answer(), server.alarms()) == ((2, 2), set())


def test_a_name_that_is_made_again_between_two_polls_is_the_new_one(store, hands, new_store):
    (older := new_store()).publish("demo", choosing(6))
    store.promote("demo", 3)
    server = Following(store)
    assert server.answer(version=2) == (2, 2)
    hands.remove("demo")
    for action in 4, 5:
        store.publish("demo", choosing(action))
    assert (server.answer(), server.answer(version=2)) == ((1, 4), (2, 5))
    hands.remove("demo")
    hands.restore(Hands(older).contents())  # its release is older than any that the server has seen
    assert server.answer() == (1, 6)
    hands.remove("demo")
    store.publish("demo", choosing(7, ending="interrupted"))
    assert isinstance(server.answer(), NotFound)


def test_a_release_that_servers_could_not_read_is_not_written(store):
    with pytest.raises(InvalidInput, match="servers could not read it"):
        store.promote("demo", 2, {"difference": float("nan")})
    assert state(store) == (1, None)


def test_a_broken_version_cannot_be_released(store, hands):
    hands.remove("demo/2/q_table.json")
    for refused in (lambda: store.promote("demo", 2, force=True), lambda: store.canary("demo", 2, 5, force=True)):
        with pytest.raises(BrokenBundle, match="demo@2"):
            refused()
    assert state(store) == (1, None)


def test_a_version_that_a_killed_writer_left_hidden_is_not_released(store):
    store.promote("demo", 2)
    store.promote("demo", 3)
    store.bundles("demo").hide(2)
    for refused in (lambda: store.promote("demo", 2), lambda: store.canary("demo", 2, 5)):
        with pytest.raises(NotFound, match="demo has no version 2"):
            refused()
    assert (state(store), store.rollback("demo").live) == ((3, None), 1)


def test_rolling_back_a_version_is_safe_to_repeat_and_to_race(store):
    store.promote("demo", 2)
    store.promote("demo", 3)
    start = threading.Barrier(8)

    def roll_back(_):
        start.wait()
        return store.rollback("demo@3")

    with ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(roll_back, range(8)))
    assert (winner.live, store.rollback("demo@3"), state(store)) == (2, None, (2, None))


def test_a_bare_rollback_that_loses_a_race_goes_back_no_further(store):
    store.promote("demo", 2)
    store.promote("demo", 3)

    def overtaken(key, data):
        del store.blobs.create
        store.rollback("demo")
        return store.blobs.create(key, data)

    store.blobs.create = overtaken
    assert (store.rollback("demo"), state(store)) == (None, (2, None))


def test_rollback_takes_the_canary_or_the_live_version_and_no_mistyped_one(store):
    store.promote("demo", 2)
    with pytest.raises(InvalidInput, match="demo@3 was never live or a canary"):
        store.rollback("demo@3")
    store.canary("demo", 3, 10)
    store.rollback("demo@3")
    assert state(store) == (2, None)
    store.canary("demo", 3, 10)
    store.rollback("demo@2")
    assert state(store) == (1, None)


def test_the_gate_never_compares_with_a_fallback(new_store):
    store = new_store()
    for row in 0, 2, 1:  # -17, -13 and -15
        store.publish("cliff", cliff_bundle(row))
    store.promote("cliff", 2)
    Hands(store).write("cliff/2/q_table.json", b"{")
    with pytest.raises(BrokenBundle, match=r"needs a comparison with the live version.*cliff@2"):
        gate.promote(store, "cliff", 3)
    assert "checksum" in gate.promote(store, "cliff", 3, force=True).release.evidence["error"]


def test_the_gate_releases_only_the_model_that_it_judged(new_store):
    hands = Hands(store := new_store())
    for version, row in (1, 1), (2, 2):
        write_as_first_release(hands, "cliff", version, cliff_bundle(row))

    def swapping(candidate, live):
        write_as_first_release(hands, "cliff", 2, cliff_bundle(0))
        return gate.compare(candidate, live)

    with pytest.raises(ActserveError, match="not those of the model"):
        gate.promote(store, "cliff", 2, swapping)
    assert state(store, "cliff") == (1, None)


@pytest.mark.parametrize(
    ("candidate", "reason"),
    [
        (lambda: table_bundle([[0, 1]], needs_mask=True), "it needs a mask with every call"),
        (lambda: network_bundle(spaces.Discrete(1)), "it refuses calls with an epsilon"),
    ],
)
def test_a_version_that_would_break_callers_is_released_only_by_force(new_store, candidate, reason):
    store = new_store()
    store.publish("demo", table_bundle([[0, 1]]))
    store.publish("demo", candidate())
    for refused in (lambda: gate.promote(store, "demo", 2, pytest.fail), lambda: store.canary("demo", 2, 5)):
        with pytest.raises(Incompatible, match=f"demo@2 would break the callers of demo@1: {reason}"):
            refused()
    assert store.canary("demo", 2, 5, force=True).evidence == {"forced": True}
    assert gate.promote(store, "demo", 2, force=True).release.evidence["forced"]
    assert store.promote("demo", 1).live == 1  # the other way round breaks nobody

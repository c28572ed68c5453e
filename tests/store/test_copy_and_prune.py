import json
from datetime import UTC, datetime, timedelta

import pytest

from actserve_policy import ActserveError, BrokenBundle, NotFound, Store
from actserve_policy.store.copying import DivergedStore, copy
from actserve_policy.store.pruning import prune
from tests.buckets import Hands
from tests.store.policies import FIRST_RELEASE, Following, choosing, state, write_as_first_release


def after_each_write(store, look):
    def create(key, data, create=store.blobs.create):
        created = create(key, data)
        look(key)
        return created

    store.blobs.create = create


def written_an_hour_ago(store, *keys):
    """A file's time of arrival cannot be set, so the store is told it. All other files are just under an hour old."""
    written = store.blobs.written
    store.blobs.written = lambda key: written(key) - timedelta(minutes=61 if key in keys else 50)


def created_an_hour_ago(hands, *keys):
    for key in keys:
        created = (datetime.now(UTC) - timedelta(minutes=61)).isoformat()
        hands.write(key, json.dumps(json.loads(hands.read(key)) | {"created": created}).encode())


def test_a_store_of_the_first_release_is_copied_byte_for_byte_and_back(new_store, tmp_path):
    source = Store(FIRST_RELEASE)
    target = new_store()
    back = Store(tmp_path / "back")
    assert [copied.name for copied in copy(source, target)] == source.names()
    list(copy(target, back))
    originals = {key: data for key, data in Hands(source).contents().items() if "/runs/" not in key}
    assert originals.items() <= Hands(back).contents().items()
    assert [state(back, name) for name in back.names()] == [(1, None), (2, 1), (1, None)]
    assert [(copied.versions, copied.releases) for copied in copy(source, target)] == [([], 0)] * 3


def test_a_server_on_the_target_sees_no_version_but_the_live_ones(new_store):
    source = new_store()
    target = new_store()
    seen = []
    write_as_first_release(Hands(source), "demo", 1, choosing(1))
    server = Following(target)
    after_each_write(target, lambda _: seen.append(server.answer()))
    for versions in (2, 3), (4, 5):
        for version in versions:
            source.promote("demo", source.publish("demo", choosing(version)))
        list(copy(source, target, ["demo"]))
    answers = [answer if isinstance(answer, tuple) else None for answer in seen]
    assert sorted(set(answers), key=answers.index) == [None, (3, 3), (5, 5)]
    assert answers == sorted(answers, key=lambda answer: answer or ())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda source, target: target.publish("demo", choosing(4)), "a version 4 of its own"),
        (lambda source, target: target.promote("demo", 2), "a release 2 of its own"),
        (lambda source, target: (source.promote("demo", 3), target.promote("demo", 2)), "release 2 is another"),
        (
            lambda source, target: (source.publish("demo", choosing(4)), target.publish("demo", choosing(5))),
            "version 4 is another model",
        ),
    ],
)
def test_a_target_that_has_diverged_gets_nothing(store, new_store, change, reason):
    list(copy(store, target := new_store()))
    change(store, target)
    store.publish("another", choosing(1))
    before = Hands(target).contents()
    with pytest.raises(DivergedStore, match=reason):
        list(copy(store, target))
    assert Hands(target).contents() == before


def test_a_copy_keeps_numbers_and_releases_nothing_that_the_target_cannot_serve(store, hands, new_store):
    hands.remove("demo/3")
    list(copy(store, target := new_store()))
    store.promote("demo", 2)
    Hands(target).write("demo/2/q_table.json", b"{")
    with pytest.raises(BrokenBundle, match="no release was copied"):
        list(copy(store, target))
    assert (state(target), target.publish("demo", choosing(4))) == ((1, None), 4)


def test_prune_keeps_what_may_yet_be_needed(store, hands):
    for version in range(4, 11):
        store.publish("demo", choosing(version % 8))
    for version in 2, 3, 4, 5, 6:
        store.promote("demo", version)
    store.rollback("demo@6")
    store.canary("demo", 7, 10)
    written_an_hour_ago(store, *(f"demo/releases/{number}.json" for number in range(1, 7)))
    before = hands.contents()
    planned = prune(store, "demo", 2, dry_run=True)
    assert hands.contents() == before
    assert prune(store, "demo", 2) == planned
    assert planned.deleted == [1, 2, 8]
    assert planned.kept == {
        3: "a rollback target",
        4: "a rollback target",
        5: "live",
        6: "released within the hour",
        7: "the canary",
        9: "among the newest",
        10: "among the newest",
    }
    assert store.versions("demo") == list(planned.kept)
    assert not hands.keys("demo/8")
    assert [store.rollback("demo").live for _ in range(3)] == [5, 4, 3]


def test_prune_counts_the_hour_from_when_a_release_was_copied(store, hands, new_store):
    created_an_hour_ago(hands, "demo/releases/1.json")
    list(copy(store, target := new_store()))
    for version in 2, 3:
        store.promote("demo", version)
    created_an_hour_ago(hands, "demo/releases/2.json", "demo/releases/3.json")
    list(copy(store, target))
    assert prune(target, "demo", 1).kept[1] == "released within the hour"


def test_prune_clears_up_after_a_dead_publisher_but_not_a_working_one(store, hands):
    def die(key):
        if key.endswith("q_table.json"):
            raise KeyboardInterrupt

    after_each_write(doomed := Store(store.root), die)
    for action in 4, 5:
        with pytest.raises(KeyboardInterrupt):
            doomed.publish("demo", choosing(action))
    written_an_hour_ago(store, "demo/.partial-4")
    prune(store, "demo", 9)
    assert (hands.keys("demo/4"), hands.keys("demo/5")) == ([], ["demo/5/q_table.json"])
    assert store.publish("demo", choosing(6)) == 6


def test_prune_spares_a_version_that_is_being_copied_in_again(store, new_store):
    list(copy(store, target := new_store()))
    assert prune(target, "demo", 1).deleted == [2]
    created_an_hour_ago(Hands(target), "demo/.claim-2")
    after_each_write(target, lambda key: key.endswith("q_table.json") and prune(Store(target.root), "demo", 1))
    list(copy(store, target))
    assert target.load("demo", 2).predict(0).action == 2


def test_a_promotion_that_races_a_prune_is_either_kept_or_reported(store):
    store.publish("demo", choosing(4))
    pruner = Store(store.root)

    def promote_first(key, data):
        del pruner.blobs.create
        store.promote("demo", 2)
        return pruner.blobs.create(key, data)

    pruner.blobs.create = promote_first
    assert prune(pruner, "demo", 1).deleted == [3]
    assert store.load("demo").info.version == 2

    store.publish("demo", choosing(5))
    with pytest.raises(ActserveError, match="demo@4 was deleted while it was being released"):
        store.promote("demo", 4, force=True, precondition=lambda _: prune(pruner, "demo", 1))
    assert store.load("demo").info.version == 2
    with pytest.raises(NotFound):
        store.load("demo", 4)

"""Which version answers, poll by poll."""

import gc
import json
import shutil
import weakref

import pytest

from actserve_policy import BrokenBundle, NotFound, Store
from actserve_policy.store.poller import Poller
from actserve_server.core.registry import Registry
from actserve_server.metrics.counters import Counters
from actserve_server.settings import Settings
from tests.server.load import telltale_bundle

DAMAGES = {
    "half copied": ("q_table.json", lambda data: data[: len(data) // 2]),
    "no manifest yet": ("manifest.json", lambda data: b""),
    "newer format": ("manifest.json", lambda data: json.dumps(json.loads(data) | {"format": 99}).encode()),
}


@pytest.fixture
def counters():
    return Counters()


@pytest.fixture
def registry(store, counters):
    registry = Registry(store, Settings(cached_versions=2), 1, counters)
    registry.poller = Poller(store)
    registry.refresh(registry.poller.poll())
    return registry


def live(registry, name="p"):
    registry.refresh(registry.poller.poll())
    served = registry.loaded(name)
    return served and served.version


def add(store, count=1):
    for _ in range(count):
        version = store.publish("p", telltale_bundle(store.versions("p")[-1] + 1))
    return version


def test_a_version_is_served_once_promoted_and_until_rolled_back(store, registry):
    add(store)
    assert live(registry) == 1
    store.promote("p", 2)
    assert live(registry) == 2
    store.rollback("p")
    assert live(registry) == 1


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_broken_release_is_counted_once_and_picked_up_when_whole(store, registry, counters, damage):
    store.promote("p", add(store))
    add(store)  # never released, so never a fallback
    name, change = DAMAGES[damage]
    path = store.folder("p", 2) / name
    whole = path.read_bytes()
    path.write_bytes(change(whole))
    assert [live(registry) for _ in range(3)] == [1, 1, 1]
    with pytest.raises(BrokenBundle, match="p@2"):
        registry.fetch("p", 2)
    assert {
        series.version: count for series, count in counters.take().items() if count and series.labels == ("failed",)
    } == {"2": 1}
    path.write_bytes(whole)
    assert live(registry) == 2


def test_in_a_bucket_a_broken_release_is_not_looked_at_again_at_every_poll(store, registry, monkeypatch):
    store.promote("p", add(store))
    path = store.folder("p", 2) / "manifest.json"
    whole = path.read_bytes()
    path.write_bytes(b"")
    assert live(registry) == 1
    path.write_bytes(whole)
    snapshot = registry.poller.poll()
    monkeypatch.setattr(type(store.blobs), "remote", True)
    for seconds, version in ((3600, 1), (0, 2)):
        monkeypatch.setattr("actserve_server.core.registry.RETRY_SECONDS", seconds)
        registry.refresh(snapshot)
        assert registry.loaded("p").version == version


def test_a_release_that_arrives_before_its_bundle_waits_for_it(store, registry, tmp_path):
    store.promote("p", add(store))
    shutil.move(store.folder("p", 2), tmp_path / "on its way")
    assert live(registry) == 1
    shutil.move(tmp_path / "on its way", store.root / "p" / "2")
    assert live(registry) == 2


def test_a_loaded_version_outlives_damage_to_its_files_and_a_lost_store(store, registry, tmp_path):
    (store.folder("p", 1) / "q_table.json").write_text("{")
    assert live(registry) == 1
    store.root.rename(tmp_path / "unmounted")
    assert live(registry) == 1


def test_a_deleted_policy_goes_and_one_trained_again_under_its_name_is_the_new_one(store, registry):
    shutil.rmtree(store.root / "p")
    store.publish("p", telltale_bundle(4))
    registry.refresh(registry.poller.poll())
    assert registry.loaded("p", 1).policy.predict(0).action == 4
    shutil.rmtree(store.root / "p")
    assert live(registry) is None
    assert registry.loaded("p", 1) is None


def test_a_policy_answers_before_the_poll_that_would_find_it(store, registry):
    store.publish("new", telltale_bundle(1))
    assert registry.fetch("new", 0).version == 1


def test_pinned_versions_leave_memory_least_recently_used_first(store, registry, counters):
    add(store, 5)
    policies = {}
    for version in (2, 3, 2, 4):
        served = registry.fetch("p", version)
        policies[version] = weakref.ref(served.policy.model)
    counters.take()
    gc.collect()
    assert [version for version, policy in policies.items() if policy()] == [2, 4]
    assert live(registry) == 1
    with pytest.raises(NotFound, match="p has no version 9; it has 6, 5"):
        registry.fetch("p", 9)


def test_a_replaced_version_outlasts_the_next_release_only_if_it_was_pinned(store, registry):
    for version in (2, 3, 4):
        store.promote("p", add(store))
        assert live(registry) == version
        assert registry.loaded("p", 1)
    assert [bool(registry.loaded("p", version)) for version in (1, 2, 3)] == [True, False, True]


def test_a_link_out_of_the_store_is_not_followed(store, registry, tmp_path):
    Store(tmp_path / "elsewhere").publish("secret", telltale_bundle(1))
    (store.root / "linked").symlink_to(tmp_path / "elsewhere" / "secret")
    assert live(registry, "linked") is None
    for version in (0, 1):
        with pytest.raises(BrokenBundle, match="leads out of the store"):
            registry.fetch("linked", version)


def test_a_canary_that_does_not_load_gets_no_episode(store, registry):
    store.canary("p", add(store), 100)
    (store.folder("p", 2) / "q_table.json").write_text("{")
    registry.refresh(registry.poller.poll())
    assert registry.released["p"].versions == {"live": 1}

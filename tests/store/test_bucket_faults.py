"""A bucket that throttles, conflicts and loses replies, and what an idle server costs."""

import json
import random
import time
from collections import Counter

import pytest

from actserve_cli.main import main
from actserve_policy import Store, Unreachable
from actserve_policy.store import bucket, changes, retrying
from actserve_policy.store.blobs import open_blobs
from actserve_policy.store.poller import Poller
from tests.bucket_proxy import FAULTS, BucketProxy
from tests.buckets import Hands
from tests.logs import LogWriter
from tests.policy.stored_rows import rows_stored
from tests.store.policies import choosing, state

SECONDS_A_MONTH = 31 * 86_400


@pytest.fixture
def proxy(s3, monkeypatch):
    with BucketProxy(s3) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT", proxy.env["AWS_ENDPOINT"])
        yield proxy


@pytest.fixture
def store(s3, proxy):
    """Three versions, released in turn."""
    store = Store(s3.new_url())
    for version in 1, 2, 3:
        store.promote("demo", store.publish("demo", choosing(version), release=False))
    return store


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_every_command_succeeds_once_while_a_third_of_the_requests_fail(s3, proxy, tmp_path, monkeypatch, capsys, seed):
    monkeypatch.setattr(retrying, "_FIRST_PAUSE", 0.001)
    rng = random.Random(seed)
    faults = Counter()

    def fault(method, _):
        chosen = rng.choice(FAULTS) if rng.random() < (0.5 if method == "PUT" else 0.3) else None
        faults[method, chosen] += 1
        return chosen

    proxy.fault = fault
    models, mirror, log = (s3.new_url() for _ in range(3))
    (table := tmp_path / "q.csv").write_text("1,0\n0,1\n")
    writer = LogWriter(log, "demo")
    for episode in "abc":
        writer.episode(episode, [1])
        writer.flush()
    store = "--models", models
    commands = [
        *[("import", table, "--name", "demo", *store)] * 3,
        ("promote", "demo@2", "--force", *store),
        ("promote", "demo@3", "--force", *store),
        ("rollback", "demo", *store),
        ("canary", "demo@3", "--percent", 10, "--force", *store),
        ("rewards", "demo", "--one-step", *store),
        ("copy", models, mirror),
        ("prune", "demo", "--keep", 1, *store),
        ("show", "demo", *store),
        ("log", "merge", "demo", "--decisions", log),
        ("log", "erase", "demo", "--decisions", log, "--episode", "b"),
    ]
    for command in commands:
        assert main(list(map(str, command))) == 0, capsys.readouterr().err
    assert all(faults["PUT", kind] for kind in FAULTS)
    for place in Store(models), Store(mirror):
        assert [(entry.change, entry.live) for entry in place.releases("demo").entries()] == [
            ("publish", 1),
            ("promote", 2),
            ("promote", 3),
            ("rollback", 2),
            ("canary", 2),
        ]
        assert place.bundles("demo").taken() == place.versions("demo") == [1, 2, 3]
    assert sorted(row[1] for row in rows_stored(writer.log).elements()) == ["a", "a", "c", "c"]


def test_throttling_is_waited_out_for_as_long_as_the_manual_says_and_a_refusal_is_not(store, proxy, monkeypatch):
    end = time.monotonic() + 2
    proxy.fault = lambda *_: "throttle" if time.monotonic() < end else None
    assert store.versions("demo") == [1, 2, 3]
    proxy.fault = lambda *_: "throttle"
    began = time.monotonic()
    with pytest.raises(Unreachable, match="SlowDown"):
        open_blobs(store.root, retry_seconds=0.5).list("")
    assert time.monotonic() - began >= 0.5
    proxy.fault = lambda *_: None
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-password")
    proxy.requests.clear()
    with pytest.raises(Unreachable, match="SignatureDoesNotMatch"):
        open_blobs(store.root).list("")
    assert proxy.requests == {"LIST": 1}


def test_a_rollback_whose_every_reply_is_lost_goes_back_once_and_says_so(store, proxy):
    proxy.fault = lambda method, path: "lose reply" if method == "PUT" and "/releases/" in path else None
    assert main(["rollback", "demo", "--models", store.root]) == 0
    assert state(store) == (2, None)


@pytest.mark.parametrize(("lost", "status", "words"), [(None, 0, "took effect, but"), ("lose reply", 1, "not known")])
def test_a_bucket_that_goes_away_at_a_release_is_no_plain_failure(
    store, proxy, monkeypatch, capsys, lost, status, words
):
    monkeypatch.setattr(bucket, "RETRY_SECONDS", 0)

    def fault(method, path):
        if method == "PUT" and "/releases/" in path:
            proxy.fault = lambda *_: "error"
            return lost
        return None

    proxy.fault = fault
    assert main(["rollback", "demo", "--models", store.root]) == status
    assert words in capsys.readouterr().err
    proxy.fault = lambda *_: None
    assert state(store) == (2, None)


def test_a_key_with_two_slashes_stops_no_listing(store, proxy, capsys):
    """MinIO takes no such key, so it is put into its listings."""
    prefix = store.root.removeprefix("s3://bucket/")
    expected = list(store.blobs.walk("demo/"))

    def listing(path, xml):
        odd = xml.partition(b"<Prefix>")[2].partition(b"</Prefix>")[0] + b"/"
        entry = b"<CommonPrefixes><Prefix>%s</Prefix></CommonPrefixes>"
        if "delimiter" not in path:
            entry = (
                b"<Contents><Key>%sx</Key><Size>0</Size><LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
            )
        assert odd.startswith(prefix.encode())
        return xml.replace(b"</ListBucketResult>", entry % odd + b"</ListBucketResult>")

    proxy.listing = listing
    assert list(store.blobs.walk("demo/")) == expected
    assert main(["rollback", "demo", "--models", store.root]) == 0
    assert main(["list", "--models", store.root, "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["live"] == 2


def test_a_walk_gives_the_keys_after_one_in_order_across_pages(new_store, monkeypatch):
    monkeypatch.setattr(bucket, "PAGE", 2)
    blobs = new_store().blobs
    keys = ["a-b", "a/b", "a/c/d", "a/c/e", "b"]
    for key in keys:
        blobs.create(f"top/{key}", key.encode())
    for after in "", "a", "a/b", "a/c", "a/c/d", "b":
        assert list(blobs.walk("top/", after)) == [key for key in keys if key > after]
    assert (blobs.get_end("top/a/c/d", 3), blobs.get_end("top/b", 3)) == (b"c/d", b"b")
    blobs.delete("top/missing", *(f"top/{key}" for key in keys))
    assert not list(blobs.walk("top/"))


def test_an_idle_server_costs_under_five_dollars_a_month_and_sees_a_release_at_its_next_poll(store, proxy):
    poller = Poller(store)
    first = poller.poll()
    proxy.requests.clear()
    assert all(poller.poll() is first for _ in range(120))
    assert proxy.dollars() / (120 * poller.interval) * SECONDS_A_MONTH < 3.5
    store.rollback("demo")
    assert poller.poll().policies["demo"].release.live == 2
    store.publish("other", choosing(1))
    assert poller.poll().policies["other"].release.live == 1


def test_a_release_that_came_with_no_notice_is_seen_in_rotation(store, monkeypatch):
    poller = Poller(store)
    poller.poll()
    monkeypatch.setattr(changes, "notify", lambda *_: None)
    store.rollback("demo")
    assert poller.poll().policies["demo"].release.live == 2


def test_a_name_with_many_pages_of_releases_is_read_again_that_much_more_rarely(store, proxy, monkeypatch):
    monkeypatch.setattr("actserve_policy.store.poller.PAGE", 1)
    poller = Poller(store, polls_per_turn=1)
    poller.poll()
    listed = []
    proxy.fault = lambda _, path: listed.append(path) if "releases" in path else None
    for _ in range(22):
        poller.poll()
    assert len(listed) == 2


def test_falling_back_reads_no_more_releases_than_it_must(tmp_path):
    store = Store(tmp_path)
    for _ in range(12):
        store.promote("demo", store.publish("demo", choosing(0), release=False))
    for version in {*range(1, 12)} - {2, 10}:
        Hands(store).remove(f"demo/{version}")
    assert [release.live for _, release in store.fallbacks("demo")] == [12, 10, 2]
    assert [release.live for _, release in store.fallbacks("demo", most=5)] == [12, 10]
    Hands(store).remove("demo/2")
    Hands(store).write("demo/releases/9.json", b"not read")
    assert [release.live for _, release in store.fallbacks("demo")] == [12, 10]

"""What only a folder has: links, permissions, mounts, and a kernel that can kill a writer or refuse it room."""

import errno
import itertools
import multiprocessing
import os
import resource
import shutil
import sys
import threading

import pytest

from actserve_policy import BrokenBundle, NotFound, Store, Unreachable
from tests.buckets import Hands
from tests.store.policies import Following, choosing, state, write_as_first_release

pytestmark = pytest.mark.parametrize("new_store", ["folder"], indirect=True)


@pytest.mark.parametrize("linked", ["demo", "demo/1", "demo/1/q_table.json"])
def test_a_link_out_of_the_store_is_not_followed(store, tmp_path, linked):
    (store.root / linked).symlink_to((store.root / linked).rename(tmp_path / "outside"))
    with pytest.raises(BrokenBundle, match="a link that leads out"):
        store.load("demo")


def test_a_link_inside_the_store_is_followed(store):
    store.promote("demo", 3)
    (store.root / "demo" / "releases").symlink_to((store.root / "demo" / "releases").rename(store.root / ".logs"))
    assert Following(store).answer() == (3, 3)
    assert store.rollback("demo").live == 1


def test_a_store_stays_where_it_is_when_the_working_directory_changes(store, tmp_path, monkeypatch):
    monkeypatch.chdir(store.root.parent)
    relative = Store(store.root.name)
    monkeypatch.chdir(store.root / "demo")
    assert relative.publish("demo", choosing(4)) == store.versions("demo")[-1] == 4


@pytest.mark.parametrize(
    ("root", "folders", "files"), [(0o755, 0o755, 0o644), (0o750, 0o750, 0o640), (0o700, 0o700, 0o600)]
)
def test_whoever_reads_the_store_can_read_what_a_private_umask_writes(new_store, root, folders, files):
    (store := new_store()).root.chmod(root)
    earlier = os.umask(0o077)
    try:
        store.publish("demo", choosing(1))
    finally:
        os.umask(earlier)
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in store.root.rglob("*")} == {
        (True, folders),
        (False, files),
    }


def test_a_link_that_succeeds_and_reports_that_it_exists_counts_once(store, monkeypatch):
    def link_as_nfs_may(source, target, link=os.link):
        link(source, target)
        raise FileExistsError

    store.promote("demo", 2)
    store.promote("demo", 3)
    monkeypatch.setattr(os, "link", link_as_nfs_may)
    assert store.rollback("demo").live == 2
    assert store.publish("demo", choosing(4)) == 4
    assert store.releases("demo").numbers() == [1, 2, 3, 4]


def test_a_file_system_without_hard_links_is_named(store, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(Unreachable, match=r"cannot write to .*demo/releases/2.json: the file system has no hard links"):
        store.promote("demo", 2)


@pytest.mark.parametrize("how", ["gone", "another folder", "emptied"])
def test_a_lost_mount_is_an_outage_and_not_a_deletion(store, tmp_path, how):
    store.promote("demo", 3)
    server = Following(store)
    away = tmp_path / "away"
    if how == "emptied":
        shutil.copytree(store.root, away)
        for entry in store.root.iterdir():
            shutil.rmtree(entry)
    else:
        store.root.rename(away)
    if how == "another folder":
        store.root.mkdir()
    assert (server.answer(), server.alarms()) == ((3, 3), {"store_unreachable"})
    assert server.registry.stored_versions("demo") == (1, 2, 3)
    assert isinstance(refusal := server.answer(version=2), Unreachable)
    assert str(tmp_path) not in str(refusal)
    shutil.copytree(away, store.root, dirs_exist_ok=True)
    store.rollback("demo")
    assert (server.answer(), server.alarms()) == ((1, 1), set())


def test_a_store_of_the_first_release_tells_the_two_apart_too(new_store, tmp_path):
    write_as_first_release(Hands(store := new_store()), "demo", 1, choosing(1))
    server = Following(store)
    store.root.rename(tmp_path / "away")
    store.root.mkdir()
    assert (server.answer(), state(store)) == ((1, 1), None)
    (tmp_path / "away").rename(store.root)
    assert (server.answer(), server.alarms()) == ((1, 1), set())
    shutil.rmtree(store.root / "demo")
    assert isinstance(server.answer(), NotFound)


def publish_leaving_copies(root, copies):
    """Publishes and promotes. Before each time that it touches the store, it copies what a kill would leave there."""
    bundle = choosing(4)
    numbers = itertools.count()
    copying = threading.Lock()

    def keep_copy(event, arguments):
        if str(root) in str(arguments) and not copying.locked():
            with copying:
                shutil.copytree(root, copies / str(next(numbers)))

    sys.addaudithook(keep_copy)
    Store(root).promote("demo", Store(root).publish("demo", bundle))


def in_a_process(target, *arguments):
    """Neither an audit hook nor a hard limit can be taken back."""
    process = multiprocessing.get_context("spawn").Process(target=target, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def test_a_publisher_killed_at_any_point_leaves_every_version_whole(store, tmp_path):
    assert in_a_process(publish_leaving_copies, store.root, tmp_path / "copies") == 0
    outcomes = set()
    for copy in map(Store, (tmp_path / "copies").iterdir()):
        versions = copy.versions("demo")
        assert [copy.load("demo", version).predict(0).action for version in versions] == versions
        outcomes.add((len(versions), copy.load("demo").info.version))
        assert copy.publish("demo", choosing(5)) > len(versions)
    assert outcomes == {(3, 1), (4, 1), (4, 4)}


def write_with_no_room(root):
    """The kernel refuses to grow any file past 100 bytes, part of the way through a write, as a full disk does."""
    bundle = choosing(4)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    for write in (lambda: Store(root).publish("demo", bundle), lambda: Store(root).promote("demo", 2)):
        with pytest.raises(Unreachable, match=f"cannot write to {root}/demo/.*: File too large"):
            write()


def test_a_full_disk_leaves_the_store_as_it_was(store):
    def files():
        return {path: path.read_bytes() for path in store.root.rglob("*") if path.is_file()}

    before = files()
    assert in_a_process(write_with_no_room, store.root) == 0
    assert files() == before

"""Following a log's files."""

import random
from collections import Counter

import pytest

from actserve_policy.decisions import merging, tailing
from actserve_policy.decisions.keys import LogFile
from actserve_policy.decisions.reading import DecisionLog, in_microseconds
from actserve_policy.decisions.tailing import LogTail
from actserve_policy.decisions.tidying import erase, merge_log
from tests.logs import LogWriter, at

HOUR = 3600


def micro(seconds):
    return in_microseconds(at(seconds))


def tail_of(folder, since=0):
    return LogTail(DecisionLog(folder, "shop"), "decisions", ["time", "episode_id"], since)


def drained(tail, until=None):
    ids = []
    while True:
        table = tail.poll(until)
        ids += table["episode_id"].to_pylist() if table else []
        if tail.caught_up:
            return ids


def store(writer, seconds, episode=None, **columns):
    writer.now = seconds
    writer.decide(episode or str(seconds), 0, **columns)
    return writer.flush()


@pytest.mark.parametrize("skew", [-25 * HOUR, -HOUR, -600, 600, HOUR, 10**9])
def test_the_files_of_a_wrong_clock_are_found_and_hide_no_others(tmp_path, monkeypatch, skew):
    class Now(tailing.datetime):
        @classmethod
        def now(cls, _):
            return at(100)

    monkeypatch.setattr(tailing, "datetime", Now)
    right = LogWriter(tmp_path)
    wrong = LogWriter(tmp_path)
    tail = tail_of(tmp_path)
    for second in range(3):
        store(right, second)
        assert drained(tail) == [str(second)]
        store(wrong, second + skew)
        assert drained(tail) == [str(second + skew)]


def test_rows_are_given_from_since_and_up_to_until_from_merged_files_too(tmp_path):
    writer = LogWriter(tmp_path)
    for minute in range(200):
        store(writer, 60 * minute)
    merge_log(writer.log, before=at(2 * HOUR))
    tail = tail_of(tmp_path, micro(600))
    assert drained(tail, micro(720)) == ["600", "660", "720"]
    assert tail.position == micro(720)
    store(writer, 610)
    assert drained(tail, micro(720)) == ["610"]
    assert drained(tail, micro(9000)) == [str(second) for second in range(780, 9001, 60)]
    merge_log(writer.log)
    erase(writer.log, episodes=["9060"])
    assert drained(tail) == [str(second) for second in range(9120, 12000, 60)]


@pytest.mark.parametrize("seed", range(6))
def test_each_row_is_given_once_whatever_is_merged_between_polls(tmp_path, monkeypatch, seed):
    for name, value in {"_ROWS_PER_POLL": 3, "_FILES_AT_ONCE": 2, "_LONGEST_BACKLOG": 5}.items():
        monkeypatch.setattr(tailing, name, value)
    rng = random.Random(seed)
    writer = LogWriter(tmp_path)
    tail = tail_of(tmp_path)
    given = Counter()
    now = 0
    for number in range(80):
        now += rng.choice([1, 1, 600, 30 * HOUR if seed % 2 else 1])
        store(writer, now - rng.choice([0, 0, 0, 600, 2 * HOUR]), f"e{number}")
        if rng.random() < 0.15:
            monkeypatch.setattr(merging, "MOST_ROWS", rng.choice([2, 100]))
            merge_log(writer.log)
        if rng.random() < 0.3 and (table := tail.poll(rng.choice([None, micro(now - HOUR)]))):
            given.update(table["episode_id"].to_pylist())
    given.update(drained(tail))
    assert given == Counter(f"e{number}" for number in range(80))


def test_a_merged_file_that_holds_nothing_new_is_not_fetched(tmp_path, monkeypatch):
    writer = LogWriter(tmp_path)
    store(writer, 1)
    store(writer, 2)
    log = DecisionLog(tmp_path, "shop")
    tail = LogTail(log, "decisions", ["time", "episode_id"], 0)
    assert drained(tail) == ["1", "2"]
    merge_log(writer.log)
    monkeypatch.setattr(log.blobs, "get", None)
    assert drained(tail) == []


def test_a_poll_lists_no_more_on_average_as_the_hours_folder_grows(tmp_path):
    writer = LogWriter(tmp_path)
    log = DecisionLog(tmp_path, "shop")
    for number in range(30_000):  # earlier than the tail's start, so they are only listed
        path = tmp_path / LogFile(at(120 + number / 10), "w", number, "shop", "decisions").key
        path.parent.mkdir(parents=True, exist_ok=True) if number == 0 else None
        path.touch()
    tail = LogTail(log, "decisions", ["time", "episode_id"], micro(3500))
    tail.poll()
    store(writer, 3600)
    before = log.blobs.listed
    given = [table for _ in range(40) if (table := tail.poll())]
    assert [table["episode_id"].to_pylist() for table in given] == [["3600"]]
    assert (log.blobs.listed - before) / 40 < 30_000 / 2


def test_a_broken_link_holds_up_neither_a_follower_nor_a_merger(tmp_path):
    writer = LogWriter(tmp_path)
    path = tmp_path / store(writer, 1)[0]
    store(writer, 2)
    path.unlink()
    path.symlink_to(tmp_path / "nothing")
    assert drained(tail_of(tmp_path)) == ["2"]
    assert merge_log(writer.log)[:2] == (1, 1)

"""Merging a log and erasing from it, and what readers see meanwhile."""

import itertools
import json
import random
from collections import Counter
from datetime import timedelta

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from actserve_cli.main import main
from actserve_policy import BrokenBundle, InvalidInput
from actserve_policy.decisions import merging
from actserve_policy.decisions.keys import KINDS
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.selecting import Selection, select_decisions
from actserve_policy.decisions.tidying import erase, merge_log
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Discrete
from actserve_server.recording.upkeep import expire
from tests.logs import LogWriter, at
from tests.policy.stored_rows import Killed, interrupted, rows_read, rows_stored, texts_stored


@pytest.fixture
def writer(tmp_path):
    """Twelve episodes of two steps, a file each, over two hours. Ann has every third."""
    writer = LogWriter(tmp_path)
    for number in range(12):
        writer.now = 20 * number
        writer.episode(f"episode-{number:02}", [1, 2], episode_key="bob" if number % 3 else "ann-smith")
        writer.flush()
    return writer


ALL = Counter((kind, f"episode-{number:02}", step) for kind in KINDS for number in range(12) for step in range(2))
BOBS = Counter(row for row in ALL if int(row[1][-2:]) % 3)


def files(folder):
    return sorted(folder.glob("shop/*/*/*.parquet"))


def test_an_hour_becomes_one_file_with_the_same_rows(writer, tmp_path, capsys):
    writer.decide("late", 0, seed=2**64 - 1)
    writer.flush()
    query = f"select * from '{tmp_path}/shop/decisions/*/*.parquet' order by time, episode_id, step"
    before = duckdb.sql(query).to_arrow_table()
    assert main(["log", "merge", "shop", "--decisions", str(tmp_path)]) == 0
    assert capsys.readouterr().out == "shop: merged 25 files into 4\n"
    assert duckdb.sql(query).to_arrow_table() == before
    assert len(merged := files(tmp_path)) == 4
    assert main(["log", "merge", "shop", "--decisions", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"policy": "shop", "replaced": 0, "written": 0}
    assert files(tmp_path) == merged
    assert main(["log", "merge", "stop", "--decisions", str(tmp_path)]) == 2


def test_an_open_hour_can_be_left_and_a_late_file_joins_its_hour_in_order(writer, tmp_path):
    merge_log(writer.log, before=at(200))
    assert len(files(tmp_path)) == 2 + 12
    writer.now = 30
    writer.decide("late", 0)
    writer.flush()
    merge_log(writer.log, before=at(200))
    ids = pq.read_table(files(tmp_path)[0])["episode_id"].to_pylist()
    assert (len(files(tmp_path)), ids.index("late")) == (2 + 12, 4)


def test_a_busy_hour_becomes_several_files_and_a_late_one_rewrites_only_the_small(writer, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "MOST_ROWS", 10)
    merge_log(writer.log)
    first_hour = [path for path in files(tmp_path) if "decisions/2026-03-01T11" in str(path)]
    assert sorted(pq.read_metadata(path).num_rows for path in first_hour) == [2, 10]
    writer.now = 30
    writer.decide("late", 0)
    writer.flush()
    assert merge_log(writer.log)[:2] == (2, 1)
    assert rows_stored(writer.log) == ALL + Counter([("decisions", "late", 0)])


@pytest.mark.parametrize("most_rows", [2, 1000])
def test_wherever_a_merger_dies_each_row_is_read_once_and_the_next_one_finishes(tmp_path, monkeypatch, most_rows):
    monkeypatch.setattr(merging, "MOST_ROWS", most_rows)
    writer = LogWriter(tmp_path)
    for writer.now in range(5):
        writer.decide("e", writer.now)
        writer.flush()
    expected = Counter(("decisions", "e", step) for step in range(5))
    written = {path: path.read_bytes() for path in files(tmp_path)}
    doubled = 0
    for countdown in itertools.count():
        for path in files(tmp_path):
            path.unlink()
        for path, data in written.items():
            path.write_bytes(data)
        try:
            merge_log(interrupted(writer.log, countdown))
            break
        except Killed:
            doubled += rows_stored(writer.log) != expected
            assert rows_read(writer.log) == expected
            merge_log(writer.log)
            assert rows_stored(writer.log) == expected
    assert doubled >= 2


@pytest.mark.parametrize("seed", range(6))
def test_a_merger_that_stalls_while_others_merge_and_erase_brings_nothing_back(writer, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(merging, "MOST_ROWS", rng.choice([5, 1000]))

    def meanwhile():
        monkeypatch.setattr(merging, "MOST_ROWS", rng.choice([3, 7, 1000]))
        erase(DecisionLog(writer.log.blobs.location, "shop"), keys=["ann-smith"])
        if seed % 2:
            merge_log(DecisionLog(writer.log.blobs.location, "shop"))

    merge_log(interrupted(writer.log, rng.randrange(12), meanwhile))
    assert rows_read(writer.log) == rows_stored(writer.log) == BOBS


def test_a_reader_whose_files_are_merged_away_reads_those_that_replaced_them(writer):
    listed = list(writer.log.files("decisions"))

    def merged_midway():
        yield from listed[:2]
        merge_log(DecisionLog(writer.log.blobs.location, "shop"))
        yield from listed[2:]

    table = pa.concat_tables(writer.log.read("decisions", merged_midway(), ["episode_id", "step"]))
    assert Counter(("decisions", *row.values()) for row in table.to_pylist()) == Counter(
        row for row in ALL if row[0] == "decisions"
    )


def test_the_newest_of_a_batch_are_selected_although_they_move_between_the_two_readings(writer, monkeypatch):
    writer.now = 500
    writer.write("decisions", 40, time=at(500), observation=np.arange(40))
    read = writer.log.read

    def merging_first(kind, files, columns, **options):
        if "observation" in columns:
            files = list(files)
            merge_log(DecisionLog(writer.log.blobs.location, "shop"))
        return read(kind, files, columns, **options)

    monkeypatch.setattr(writer.log, "read", merging_first)
    (table,) = select_decisions(writer.log, ["observation"], Selection(newest=3), RewardRules())
    assert table["observation"].to_pylist() == [37, 38, 39]
    table = pa.concat_tables(select_decisions(writer.log, ["observation"], Selection(key="bob"), RewardRules()))
    assert table["reward"].to_pylist() == [1, 2] * 8


def test_expiry_goes_by_the_rows_times_and_not_by_when_they_were_merged(writer):
    merge_log(writer.log)
    assert expire(writer.log.blobs, at(99)) == 0
    assert expire(writer.log.blobs, at(101)) == 2
    assert rows_read(writer.log) == Counter(row for row in ALL if row[1] >= "episode-06")


def test_a_damaged_file_is_named_and_left_and_other_spaces_are_kept_apart(writer, tmp_path, capsys):
    other = LogWriter(tmp_path, spaces=(Discrete(5), Discrete(2)))
    other.now = 30
    other.decide("other", 0)
    other.flush()
    (damaged := files(tmp_path)[0]).write_bytes(b"half")
    (notes := damaged.with_name("notes.txt")).touch()
    assert main(["log", "merge", "shop", "--decisions", str(tmp_path)]) == 1
    assert f"{damaged.name} is damaged" in capsys.readouterr().err
    assert (damaged.exists(), notes.exists(), len(files(tmp_path))) == (True, True, 6)
    assert merge_log(writer.log)[:2] == (0, 0)
    with pytest.raises(BrokenBundle, match=damaged.name):
        erase(writer.log, keys=["bob"])
    damaged.unlink()
    with pytest.raises(InvalidInput, match="other spaces"):
        list(writer.log.batches("decisions", ["observation"]))


@pytest.mark.parametrize("merged", [False, True])
def test_erasing_a_key_leaves_no_trace_of_it_or_its_episodes_in_any_file(writer, tmp_path, capsys, merged):
    writer.decide(None, 0, episode_key="ann-smith")
    writer.decide("episode-09", 2)  # without the key
    writer.flush()
    if merged:
        merge_log(writer.log)
    files(tmp_path)[0].with_name(".aside-of-a-killed-writer").write_text("ann-smith")
    assert main(["log", "erase", "shop", "--decisions", str(tmp_path), "--key", "ann-smith"]) == 0
    assert capsys.readouterr().out.startswith("shop: erased 10 decisions and 8 rewards of 4 episodes")
    assert rows_read(writer.log) == rows_stored(writer.log) == BOBS
    assert texts_stored(writer.log) == {"bob", *(episode for _, episode, _ in BOBS)}
    others = [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".parquet"]
    assert [path.parent.name for path in others] == ["erasures"]
    assert "ann-smith" not in others[0].read_text()


def test_what_arrives_after_an_erasure_is_never_read_and_goes_with_the_next_merge(writer):
    erase(writer.log, keys=["ann-smith"])
    assert erase(writer.log, episodes=["yet-to-come"])[:3] == (0, 0, 0)
    writer.now = timedelta(days=3).total_seconds()
    writer.reward("episode-03", 1, 5)
    writer.episode("yet-to-come", [1])
    writer.decide("new", 0, episode_key="ann-smith")
    writer.flush()
    assert rows_read(writer.log) == BOBS
    assert writer.log.newest(["episode_id"])[0]["episode_id"][-1].as_py() == "episode-11"
    writer.now -= 4000
    writer.reward("new", 0, 1)  # from a slow clock
    writer.flush()
    merge_log(writer.log)
    assert rows_stored(writer.log) == BOBS


def test_a_killed_eraser_has_erased_all_or_nothing_and_a_merger_finishes_its_work(tmp_path):
    outcomes = []
    for countdown in itertools.count():
        writer = LogWriter(tmp_path / str(countdown))
        for episode in "ann", "bob":
            writer.episode(episode, [1], episode_key=episode)
        writer.flush()
        before = rows_read(writer.log)
        try:
            erase(interrupted(writer.log, countdown), keys=["ann"])
            break
        except Killed:
            read = rows_read(writer.log)
            assert read in (before, Counter(row for row in before if row[1] == "bob"))
            outcomes.append(len(read))
            merge_log(writer.log, before=at(0))
            assert ("ann" in texts_stored(writer.log)) == (read == before)
    assert outcomes[0] == 4
    assert set(outcomes[1:]) == {2}


def test_nothing_is_read_while_it_is_unknown_what_was_erased(writer, tmp_path, capsys):
    for arguments in [], ["--key", ""]:
        assert main(["log", "erase", "shop", "--decisions", str(tmp_path), *arguments]) == 2
    erase(writer.log, episodes=["episode-01"])
    next((tmp_path / "shop" / "erasures").iterdir()).write_text("{")
    with pytest.raises(BrokenBundle, match=r"not known which rows .* are erased"):
        rows_read(writer.log)

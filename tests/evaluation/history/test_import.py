"""`actserve log import`, from files on disk to what the log's readers give."""

import gzip
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import gymnasium
import numpy as np
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from actserve_cli.main import main
from actserve_evaluation.history import files
from actserve_policy.decisions.columns import from_column
from actserve_policy.decisions.following import Cursor, EpisodeFollower
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.scanning import EpisodeScan
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Box, Dict, Discrete
from actserve_policy.store import Store
from actserve_policy.store.folder import FolderBlobs
from actserve_server.recording.upkeep import expire
from tests.bundles import table_bundle
from tests.logs import LogWriter

OFFERS = """\
when,customer,age,country,offer,p,sale
2025-03-01 10:00:00,ann,31.5,fr,coupon,0.25,1200.5
2025-03-02 11:30:00,bob,40,de,nothing,0.5,0
2025-03-13 12:00:00,ann,31.5,fr,banner,0.25,-3
"""
COLUMNS = "--observation age country --action offer --reward sale --probability p --key customer --time when"
PLAIN = "--observation x --action a --reward r"
NUMBER = Box.of(-np.inf, np.inf, ())


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        found = main(command.split())
        out, err = capsys.readouterr()
        assert found == status, out + err
        return err if status else out

    return run


@pytest.fixture
def imported(run):
    def imported(content, columns=COLUMNS, status=0, file="history.csv"):
        if content is not None:
            Path(file).write_bytes(content.encode() if isinstance(content, str) else content)
        text = run(f"log import {file} --decisions log --name shop {columns} --json", status)
        return text if status else json.loads(text)

    return imported


def log():
    return DecisionLog("log", "shop")


def steps(**rules):
    columns = "observation", "action_name", "log_prob", "episode_key"
    return newest_episodes(log(), columns, rules=RewardRules(**rules)).steps


def column(name):
    return steps()[name].to_pylist()


def check_offers():
    found = steps().to_pydict()
    assert log().spaces == (Dict({"age": NUMBER, "country": Discrete(2)}), Discrete(3))
    assert found["observation"] == [
        {"age": 31.5, "country": 1},
        {"age": 40, "country": 0},
        {"age": 31.5, "country": 1},
    ]
    assert found["action"] == [1, 2, 0]
    assert found["action_name"] == ["coupon", "nothing", "banner"]
    assert found["reward"] == [1200.5, 0, -3]
    assert np.exp(found["log_prob"]) == pytest.approx([0.25, 0.5, 0.25])
    assert found["episode_key"] == ["ann", "bob", "ann"]
    assert found["time"][1] == datetime(2025, 3, 2, 11, 30, tzinfo=UTC)
    assert found["terminated"] == [True] * 3


def numbered(rows, first=0):
    return "x,a,r\n" + "".join(f"{row},{row % 3},{row % 2}\n" for row in range(first, first + rows))


def test_spaces_and_categories_are_inferred_and_shown(run):
    Path("history.csv").write_text(OFFERS)
    printed = run(f"log import history.csv --decisions log --name shop {COLUMNS}")
    check_offers()
    for text in printed, run("show shop --decisions log"):
        assert "0 = de, 1 = fr" in text
        assert "Discrete, 0 to 2: banner, coupon, nothing" in text
    assert json.loads(run("show shop --decisions log --json"))["categories"]["country"] == ["de", "fr"]
    listed = run("decisions shop --decisions log --until 2025-03-03 --json").splitlines()
    assert [json.loads(line)["reward"] for line in listed] == [1200.5, 0]


GERMAN = """\
Angebote;;;;;;
;;;;;;
When;Customer;Age;Country;Offer;P;Sale
01.03.2025 10:00;ann;31,5;fr;coupon;25%;1.200,50 €
;;;;;;
02.03.2025 11:30; bob ;40,0;de;nothing;50%;0,00 €
13.03.2025 12:00;ann;31,5;fr;banner;25%;(3,00)
"""


@pytest.mark.parametrize(
    "content",
    [
        GERMAN,
        OFFERS.replace("\n", "\r\n").encode("utf-8-sig"),
        OFFERS.replace("\n", "\r"),
        OFFERS.replace(",", "\t").encode("utf-16"),
        OFFERS.replace("1200.5", '"1,200.50"').rstrip(),
        OFFERS.replace("2025-03-13", OFFERS.splitlines()[0] + "\n2025-03-13"),
        OFFERS.replace("2025-03-02 11:30:00", "2025-03-02T12:30+01:00"),
        OFFERS.replace("2025-03-02 11:30:00", "3/2/2025 11:30 AM").replace("2025-03-13", "3/13/2025"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_rows(imported, content):
    imported(content)
    check_offers()


def test_parquet_and_gzip_give_the_same_rows(imported, run):
    imported(gzip.compress(OFFERS.encode()), file="history.csv.gz")
    check_offers()
    frame = pandas.read_csv("history.csv.gz", parse_dates=["when"], dtype={"country": "category"})
    for when in frame["when"], frame["when"].astype("datetime64[ms]").astype("int64"):
        Path("log").rename(f"log-{when.dtype.kind}")
        frame.assign(when=when).to_parquet("history.parquet")
        imported(None, file="history.parquet")
        check_offers()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",40,", ",4O,", "line 3 has the age '4O', but a finite number"),
        (",40,", ",,", "line 3 has no age"),
        (",40,", ",1e39,", "line 3 has the age '1e39'"),
        ("0.5,0", "0,0", "line 3 has the p '0', but a probability"),
        ("0.5,0", "50,0", "line 3 has the p '50', but a probability"),
        ("0.5,0", "0.5,inf", "line 3 has the sale 'inf'"),
        (
            "0.5,0",
            "0.5,",
            "line 3 has no sale, but a reward is needed. If an empty cell means 0, first run `actserve rew",
        ),
        ("0.5,0", "0,5,0", "line 3 has more cells than the header"),
        ("2025-03-02 11:30:00", "soon", "line 3 has the when 'soon', but a time"),
        ("2025-03-02", "2125-03-02", "line 3 has the when '2125-03-02 11:30:00', but that is in the future"),
        ("2025-03-02", "02/03/2025", "line 3 has the when '02/03/2025 11:30:00', but no date shows which is the month"),
        (",de,", ",d\xe9,", "line 3 has the country 'd\ufffd', but that is not UTF-8"),
        ("nothing", "", "line 3 has no offer, but every row needs its action"),
        ("country", "land", "the nearest lacks country, and has when, customer, age, land"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_added(imported, old, new, message):
    assert message in imported(OFFERS.replace(old, new).encode("latin-1"), status=2)
    assert not Path("log").exists()


def test_an_empty_reward_follows_the_rules_and_none_waits_for_a_window(imported, run):
    run("rewards shop --one-step --missing 0 --window 7d")
    imported("x,a,r\n1,0,\n2,1,5\n", PLAIN)
    assert steps(one_step=True, missing=0, window=7 * 86_400)["reward"].to_pylist() == [0, 5]


@pytest.mark.parametrize(
    ("actions", "space", "names"),
    [
        ([1, 2, 4], Discrete(4, 1), []),
        ([50, 53.0, 60], Discrete(3), ["50", "53", "60"]),
        ([9.99, 4.99] * 20, Discrete(2), ["4.99", "9.99"]),
        ([-1.997, 0.3, 1.98], Box.of(-2, 2, (1,)), ["a"]),
    ],
)
def test_numbers_are_choices_or_a_range(imported, actions, space, names):
    found = imported("x,a,r\n" + "".join(f"0,{action},0\n" for action in actions), PLAIN)
    assert log().spaces == (Box.of(-np.inf, np.inf, (1,)), space)
    assert found["action_names"] == names


def test_lists_labels_and_several_action_columns(imported):
    content = 'x,zip,size,price\n"[1, 2.5]",01067,big,0.5\n[3. 4.],80331,small,1.5\n'
    found = imported(content, "--observation x zip --category zip --action size price")
    assert found["categories"] == {"zip": ["01067", "80331"], "size": ["big", "small"]}
    assert column("observation") == [{"x": [1, 2.5], "zip": 0}, {"x": [3, 4], "zip": 1}]
    assert column("action") == [{"price": 0.5, "size": 0}, {"price": 1.5, "size": 1}]
    assert np.isnan(column("reward")).all()
    assert column("log_prob") == [None, None]


def test_texts_that_look_the_same_are_one_category(imported):
    found = imported("x,a\nLa  F\xe9e,0\nLa Fe\u0301e,1\n,0\n", "--observation x --action a")
    assert found["categories"] == {"x": ["", "La F\xe9e"]}


def test_later_imports_keep_the_numbers_of_the_first(imported):
    imported(
        "x,y,a,r\nm,1,0,0\nz,2,1,0\n",
        "--observation x y --action a --observation-space Dict(x=Discrete(3),y=Box(0,9,()))",
    )
    found = imported("a,y,x\n1,3,z\n1,4,b\n", "--observation y x --action a")
    assert found["categories"] == {"x": ["m", "z", "b"]}
    assert [tuple(row.values()) for row in column("observation")] == [(0, 1), (1, 2), (1, 3), (2, 4)]
    for content, columns, message in [
        (
            "x,y,a\nm,1,0\nc,1,0\n",
            "x y",
            "line 3 has the x 'c', but the policy's space has room only for 'm', 'z', 'b'",
        ),
        ("x,y,a\nm,1,2\n", "x y", "line 2 has the a '2', but the action's space has whole numbers from 0 to 1"),
        ("x,w,a\nm,1,0\n", "x w", "earlier imports have the observation x, y"),
    ]:
        assert message in imported(content, f"--observation {columns} --action a", status=2)


def test_a_policy_that_exists_gives_its_spaces_and_names(imported):
    Store("models").publish("shop", table_bundle(np.zeros((5, 2)), action_names=("right", "left")))
    imported("x,a,r\n4,left,1\n0,right,0\n", PLAIN)
    assert log().spaces == (Discrete(5), Discrete(2))
    assert column("action") == [1, 0]


def test_a_file_adds_nothing_twice_but_equal_rows_are_no_duplicates(imported):
    equal = "x,a,r\n" + "1,0,1\n" * 3
    assert [imported(equal, PLAIN)["added"] for _ in range(2)] == [3, 0]
    assert imported(equal + "1,0,1\n", PLAIN)["added"] == 4
    assert "with other columns (--observation x --action a --reward r)" in imported(
        equal, "--observation x --action a", 2
    )
    assert len(steps()) == 7


def test_an_export_that_was_saved_again_or_has_grown_adds_only_its_new_rows(imported):
    contents = numbered(200), numbered(200).replace("\n", "\r\n"), numbered(300), numbered(350), numbered(200, 1)
    assert [imported(content, PLAIN)["added"] for content in contents] == [200, 0, 100, 50, 200]
    # After expiry they come back as rows of the first file, which versions may have been trained on.
    first = set(pandas.read_parquet("log/shop/decisions")["digest"])
    expire(log().blobs, datetime.now(UTC))
    assert imported(numbered(350) + "\n", PLAIN)["added"] == 350
    assert set(pandas.read_parquet("log/shop/decisions")["digest"]) < first


def test_a_grown_export_whose_old_rewards_have_changed_does_not_count_twice(imported):
    rows = [f"{1_700_000_000 + row},0,{row % 2},0\n" for row in range(150)]
    imported("t,x,a,r\n" + "".join(rows[:120]), f"{PLAIN} --time t")
    rows[118] = rows[118].replace("0\n", "1\n")
    assert "line 120 was imported before" in imported("t,x,a,r\n" + "".join(rows), f"{PLAIN} --time t", 2)


def export(days, seconds_apart, seed=0):
    """Of a shop with 100 visits a day, few kinds of row, and no ids. The rows come in no order."""
    visits = np.random.default_rng(seed).integers(0, 2, (1000, 3))
    numbers = np.random.default_rng(days.start).permutation(np.arange(100 * days.start, 100 * days.stop))
    times = 1_700_000_000 + numbers // 100 * 86_400 + numbers % 100 * seconds_apart
    return pandas.DataFrame(visits[numbers], columns=["x", "a", "r"]).assign(t=times)


@pytest.mark.parametrize("seconds_apart", [0, 1], ids=["dates", "seconds"])
def test_exports_that_overlap_in_time_count_each_row_once(imported, seconds_apart):
    def added(table, status=0):
        found = imported(table.to_csv(index=False), f"{PLAIN} --time t", status)
        return found if status else found["added"]

    windows = range(0, 4), range(1, 5), range(2, 6), range(2, 6), range(3, 5)
    assert [added(export(days, seconds_apart)) for days in windows] == [400, 100, 100, 0, 0]
    assert steps()["reward"].to_numpy().sum() == export(range(6), seconds_apart).r.sum()
    assert added(export(range(6), seconds_apart, seed=1)) == 600, "another server's rows are no duplicates"

    revised = export(range(4, 8), seconds_apart)
    revised.loc[revised.t.idxmin(), "r"] = 7
    assert "an earlier file covered, with other rewards" in added(revised, status=2)


@pytest.mark.parametrize("writes", range(1, 6))
def test_an_import_that_dies_is_finished_by_the_next(imported, run, monkeypatch, writes):
    monkeypatch.setattr(files, "MOST_ROWS", 100)
    create = FolderBlobs.create
    allowed = iter(range(writes))

    def dying(self, key, data):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return create(self, key, data)

    with monkeypatch.context() as patch:
        patch.setattr(FolderBlobs, "create", dying)
        imported(numbered(250), PLAIN, status=1)
    imported(None, PLAIN)
    assert column("observation") == [[row] for row in range(250)]
    for kind in "decisions", "rewards":
        assert len(pandas.read_parquet(f"log/shop/{kind}")) == 250


EPISODES = """\
e,t,x,a,r,truncated
b,2025-01-01 00:02,4,1,5,True
a,2025-01-01 00:01,2,1,2,False
b,2025-01-01 00:01,3,0,4,False
a,2025-01-01 00:00,1,0,1,False
"""
IN_EPISODES = f"{PLAIN} --episode e --time t"


def test_steps_go_by_time_and_a_time_limit_is_no_termination(imported):
    assert imported(EPISODES, IN_EPISODES)["episodes"] == 2
    assert steps().select(["episode_id", "step", "reward", "terminated", "truncated"]).to_pydict() == {
        "episode_id": ["a", "a", "b", "b"],
        "step": [0, 1, 0, 1],
        "reward": [1, 2, 4, 5],
        "terminated": [False, True, False, False],
        "truncated": [False, False, False, True],
    }


def test_episodes_that_the_log_has_are_skipped_and_others_with_their_ids_refused(imported):
    imported(EPISODES, IN_EPISODES)
    assert imported(EPISODES + "c,2025-01-02,1,0,1,False\n", IN_EPISODES)["added"] == 1
    for changed in EPISODES.replace(",2,1,2,", ",9,1,2,"), EPISODES.replace(",2,1,2,", ",2,1,9,"):
        assert "line 3 is of the episode 'a', which the log already has" in imported(changed, IN_EPISODES, 2)
    assert "line 5 ends the episode 'a', but it has" in imported(EPISODES.replace(",1,False", ",1,1"), IN_EPISODES, 2)
    assert len(steps()) == 5


def test_history_survives_merging_and_expiry_but_not_erasure(imported, run):
    imported(OFFERS)
    run("log merge shop --decisions log")
    assert expire(log().blobs, datetime.now(UTC) - timedelta(days=1)) == 0
    check_offers()
    assert imported(None)["added"] == 0
    assert "erased 2 decisions and 2 rewards" in run("log erase shop --decisions log --key ann")
    assert imported(None)["erased"] == 2
    assert imported(OFFERS + "\n")["erased"] == 2
    assert set(pandas.read_parquet("log/shop/decisions")["episode_key"]) == {"bob"}
    assert set(pandas.read_parquet("log/shop/rewards")["reward"]) == {0}


def test_history_is_no_traffic_and_closes_no_window(imported, run):
    writer = LogWriter("log")
    writer.decide("served", 0)
    writer.flush()
    imported(numbered(20), PLAIN)
    rules = RewardRules(one_step=True, missing=0, window=60)
    for _ in "apart", "merged":
        scan = EpisodeScan(log(), [], lambda *_: None, rules)
        assert sum(len(part.ids) for part in scan) == 1
        found = newest_episodes(log(), [], rules=rules)
        assert (len(found.steps), found.pending) == (20, 1)
        follower = EpisodeFollower(log(), [])
        assert sum(len(follower.poll()) for _ in range(5)) == 0
        assert Cursor.at_end(log()).began < (datetime.now(UTC) - timedelta(hours=1)).timestamp() * 1e6
        run("log merge shop --decisions log")


def test_a_column_of_ids_is_refused_as_categories(imported):
    pq.write_table(pa.table({"x": [f"u{row}" for row in range(10_001)], "a": [0] * 10_001}), "history.parquet")
    assert "over 10,000 different texts" in imported(None, "--observation x --action a", 2, "history.parquet")


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari(imported, monkeypatch, tmp_path, data_format):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    space = gymnasium.spaces.Dict(position=gymnasium.spaces.Box(0, 9, (2,)), mission=gymnasium.spaces.Text(5))
    positions = np.arange(6, dtype=np.float32).reshape(3, 2)
    episodes = [
        EpisodeBuffer(
            id=number,
            observations={"position": positions + number, "mission": ["go"] * 3},
            actions=np.array([0, 1]),
            rewards=[1.0, 2.0],
            terminations=[False, number == 0],
            truncations=[False, number == 1],
        )
        for number in range(2)
    ]
    with pytest.warns(UserWarning, match="is set to None|is None"):
        minari.create_dataset_from_buffers(
            "maze/walk-v0",
            episodes,
            observation_space=space,
            action_space=gymnasium.spaces.Discrete(2),
            data_format=data_format,
        )
    assert [imported(None, "", file=file)["added"] for file in ("maze/walk-v0", "sets/maze/walk-v0")] == [4, 0]
    (observations,) = from_column(log().spaces[0], steps()["observation"])
    assert observations.tolist() == [[0, 1], [2, 3], [1, 2], [3, 4]]
    assert column("last_observation") == [None, None, None, {"position": [5, 6]}]
    assert column("terminated") == [False, True, False, False]
    assert column("truncated") == [False, False, False, True]

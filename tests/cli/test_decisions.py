"""`decisions`, and `compare` and `promote` with --decisions, on what a real server has logged."""

import csv
import io
import json

import numpy as np
import pytest

from actserve_cli import decision_rows
from actserve_cli.main import main
from actserve_client import Client
from actserve_evaluation.traffic import listing
from actserve_policy import Store, spaces
from actserve_policy.decisions import reading
from tests.bundles import cliff_bundle, network_bundle, random_observations
from tests.logs import LogWriter
from tests.recurrent import Recurrent
from tests.servers import Server, http

ARM = spaces.Dict({"joints": spaces.Box.of(-9, 9, [2, 2]), "tool": spaces.Discrete(3)})
THREE = spaces.Discrete(3, start=1)
MASKS = [[1, 1, 0], [0, 1, 1], [1, 1, 1]]
FORMULA = '=HYPERLINK("x");@a'


def play(policy, name, seed):
    """Twelve steps, with greedy and drawn actions mixed."""
    observations = random_observations(policy.info.observation_space, 12, seed)
    decisions = []
    with policy.episode(seed=seed) as episode:
        for step, observation in enumerate(observations):
            call = episode.sample if step % 3 else episode.predict
            decisions.append(call(observation, MASKS[step % 3] if name == "memory" else None, details=True))
    return decisions


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traffic")
    store = Store(folder / "models")
    for seed in 1, 2:
        store.publish("cliff", cliff_bundle(seed))
        store.publish("memory", Recurrent(action_space=THREE, seed=seed, needs_mask=True).bundle())
        store.publish("arm", network_bundle(ARM, spaces.Box.of(-1, 1, [2]), "gaussian", seed=seed, value=True))
    store.publish("cliff", network_bundle(spaces.Discrete(48), spaces.Discrete(4), needs_mask=True))
    store.canary("cliff", 2, 50)
    options = "--decisions", folder / "log", "--http-address", "127.0.0.1:0", "--decisions-flush", 0.05
    with Server(store.root, *options) as server, Client(server.address, timeout=60) as client:
        call = {"observation": 24, "episode_id": FORMULA, "step": 0, "epsilon": 0.4, "seed": 3}
        for _ in range(2):
            assert http(server, "/v1/policies/cliff/sample", call)[0] == 200
        for i in range(150):
            with client.policy("cliff").episode(key=f"robot-{i}") as episode:
                episode.predict(36)
                episode.reward(episode.predict(24).action + i % 2 / 10, terminated=True)
        for name in "memory", "arm":
            for seed in range(5):
                play(client.policy(name), name, seed)
    return folder


@pytest.fixture
def run(folder, capsys, monkeypatch):
    def run(*arguments, status=0):
        assert main([*map(str, arguments), "--decisions", "log"]) == status
        return capsys.readouterr()

    monkeypatch.chdir(folder)
    return run


def objects(printed):
    return [json.loads(line) for line in printed.out.splitlines()]


def test_a_decision_is_listed_once_with_its_names_probabilities_and_values(run):
    (record,) = objects(run("decisions", "cliff", "--episode", FORMULA, "--json"))
    assert (record["observation"], record["q_values"], record["value"]) == (24, [1, 0, 0, 0], 1)
    assert record["probabilities"] == pytest.approx([0.7, 0.1, 0.1, 0.1])
    assert record["probabilities"][record["action"]] == pytest.approx(np.exp(record["log_prob"]))
    text = run("decisions", "cliff", "--episode", FORMULA).out
    assert "Up 70% (Q 1), Right 10% (Q 0)" in text
    assert FORMULA in text
    (row,) = csv.DictReader(io.StringIO(run("decisions", "cliff", "--episode", FORMULA, "--csv").out))
    assert (row["episode_id"], float(row["q_values.Up"])) == ("'=HYPERLINK(\"x\");'@a", 1)


@pytest.mark.parametrize(("name", "field"), [("arm", "observation"), ("arm", "action"), ("memory", "mask")])
@pytest.mark.parametrize("most_columns", [256, 1])
def test_csv_has_a_column_for_each_element_or_else_one_of_json(run, monkeypatch, name, field, most_columns):
    monkeypatch.setattr(decision_rows, "_MOST_COLUMNS", most_columns)
    monkeypatch.setattr(listing, "ROWS_AT_ONCE", 7)
    rows = list(csv.DictReader(io.StringIO(run("decisions", name, "--csv").out)))
    for row, record in zip(rows, objects(run("decisions", name, "--json")), strict=True):
        value = record[field]
        if most_columns == 1:
            assert json.loads(row[field]) == value
        else:
            cells = [json.loads(text) for title, text in row.items() if title.startswith((f"{field}.", f"{field}["))]
            assert cells == pytest.approx([*np.ravel(value["joints"]), value["tool"]] if "tool" in value else value)
    assert len(rows) == 60


def test_filters_and_rewards(run):
    everything = objects(run("decisions", "cliff", "--json"))
    assert len(everything) == 301
    first, second = objects(run("decisions", "cliff", "--key", "robot-8", "--json"))
    assert (first["reward"], second["reward"], second["terminated"]) == (None, second["action"], True)
    assert objects(run("decisions", "cliff", "--limit", 3, "--json")) == everything[-3:]
    span = "--since", everything[10]["time"], "--until", everything[20]["time"]
    assert objects(run("decisions", "cliff", *span, "--json")) == everything[10:20]
    assert objects(run("decisions", "cliff@2", "--since", "1d", "--json")) == [
        r for r in everything if r["version"] == 2
    ]
    assert len(run("decisions", "cliff").out.splitlines()) == 51
    assert "no decision of cliff matches" in run("decisions", "cliff", "--until", "2001-01-01").err
    assert "such as 2026-03-01" in run("decisions", "cliff", "--since", "01/02/2026", status=2).err
    without = run("decisions", "cliff", "--limit", 1, "--models", "elsewhere", "--json")
    assert objects(without) == [everything[-1] | dict.fromkeys(["probabilities", "q_values", "value"])]
    assert "from --models" in without.err


@pytest.mark.parametrize("name", ["memory", "arm"])
def test_a_replay_gives_the_actions_that_the_other_version_takes_on_the_same_calls(run, folder, name, monkeypatch):
    monkeypatch.setattr(reading, "_BATCH_ROWS", 7)
    old, new = (
        [d for seed in range(5) for d in play(Store(folder / "models").load(name, version), name, seed)]
        for version in (1, 2)
    )
    records = objects(run("decisions", name, "--json"))
    assert [r["value"] for r in records] == pytest.approx([d.details.value for d in old], abs=1e-5)
    expected = [b.action for a, b in zip(old, new, strict=True) if np.any(a.action != b.action)]
    (summary,) = objects(run("decisions", name, "--replay", 2, "--limit", 99, "--json"))
    assert (summary["decisions"], summary["different"], summary["episodes"]) == (60, len(expected), 5)
    assert np.allclose([r["replayed_action"] for r in summary["first_differences"]], expected, atol=1e-5)
    assert len(run("decisions", name, "--replay", 2, "--csv").out.splitlines()) == len(expected) + 1 > 10
    assert "acts differently in 0 of 60" in run("decisions", name, "--replay", f"{name}@1").out
    if name == "memory":
        assert "9: it has memory" in run("decisions", name, "--replay", 2, "--since", records[3]["time"]).out
    else:
        assert "joints[0, 1]=" in run("decisions", name).out


def test_a_replay_says_where_it_differs_and_what_it_could_not_answer(run):
    (summary,) = objects(run("decisions", "cliff", "--replay", 2, "--json"))
    assert summary["by_version"]["2"]["different"] == 0
    assert summary["observations"] == [{"observation": 24, "different": summary["different"]}]
    assert f"Up to Right ({summary['different']})" in run("decisions", "cliff", "--replay", 2).out
    assert "no decision of cliff matches" in run("decisions", "cliff", "--replay", 2, "--until", "2001-01-01").err
    assert "301: it needs a mask" in run("decisions", "cliff", "--replay", 3).out


def test_a_replay_with_memory_finds_a_step_that_was_stored_before_the_one_it_follows(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reading, "_BATCH_ROWS", 1)
    Store(tmp_path).publish("shop", Recurrent().bundle())
    writer = LogWriter(tmp_path / "log", spaces=(spaces.Box.of(-np.inf, np.inf, [4]), spaces.Discrete(2)))
    for writer.now, step in enumerate([0, 2, 1, 3, 5]):
        writer.decide("a", step, observation=[0.0] * 4)
        writer.flush()
    main(["decisions", "shop", "--replay", "1", "--json", "--models", str(tmp_path), "--decisions", f"{tmp_path}/log"])
    (summary,) = objects(capsys.readouterr())
    assert (summary["decisions"], *summary["skipped"].values()) == (4, 1)


def test_a_canary_is_judged_and_promoted_on_its_traffic(run, folder, monkeypatch):
    (compared,) = objects(run("compare", "cliff@2", "cliff", "--json", "--report", "report"))
    assert (compared["verdict"], compared["episodes"]) == ("better", 150)
    assert compared["difference"] == pytest.approx(1, abs=0.03)
    assert (folder / "report" / "report.html").read_text().count("data:image/png") == 3
    (promoted,) = objects(run("promote", "cliff@2", "--json"))
    assert promoted["comparison"] == compared == Store("models").current("cliff").evidence["comparison"]
    assert "does not go with --decisions" in run("compare", "cliff@2", "cliff@1", "--episodes", 5, status=2).err
    monkeypatch.setenv("ACTSERVE_DECISIONS", "log")
    assert main(["decisions", "cliff"]) == main(["compare", "cliff@2", "cliff@1", "--since", "1h"]) == 2

"""`actserve rewards`, verdicts that go by its rules, and `actserve watch`."""

import json
import re
import shlex
import signal
import subprocess
import time

import numpy as np
import pytest

from actserve_cli.main import main
from actserve_evaluation.traffic import watching
from actserve_evaluation.traffic.watching import WatchTerms, look
from actserve_policy import Store
from actserve_policy.reward_rules import RewardRules
from tests.bundles import cliff_bundle
from tests.commands import ACTSERVE, environment
from tests.logs import START, LogWriter
from tests.programs import program
from tests.servers import HTTP, wait_until

COMPARE = "compare", "shop@2", "shop@1", "--decisions", "log"


@pytest.fixture
def store(tmp_path, monkeypatch):
    """With shop@1 live, and shop@2 on trial."""
    monkeypatch.chdir(tmp_path)
    store = Store("models")
    for row in 1, 2:
        store.publish("shop", cliff_bundle(row))
    store.canary("shop", 2, 50)
    return store


def log_visits(store, live, canary, *, only_sales=False):
    """Each version's visits earn these returns. They take turns, a hundred a second."""
    writer = LogWriter("log")
    now = store.current("shop").created.timestamp()
    returns = np.column_stack([live, canary]).ravel().astype(float)
    sides = np.arange(len(returns)) % 2
    ids = np.array([f"visit-{i}" for i in range(len(returns))])
    times = ((now - 250 + np.arange(len(returns)) / 100) * 1e6).astype(np.int64)
    digests = np.array([store.bundles("shop").digest(version) for version in (1, 2)])
    writer.now = now - START.timestamp()
    release = {"chosen_by": "draw", "release": 2, "live_version": 1, "canary_version": 2, "canary_percent": 50.0}
    writer.write("decisions", len(ids), time=times, episode_id=ids, version=1 + sides, digest=digests[sides], **release)
    sent = (returns != 0) | (not only_sales)
    writer.write(
        "rewards", sent.sum(), time=times[sent] + 1000, episode_id=ids[sent], reward=returns[sent], terminated=True
    )


def sales(price, rate, visits=10_000):
    return price * (np.diff(np.floor(np.arange(visits + 1) * rate)) > 0)


def run(capsys, *arguments, status=0):
    assert main(list(arguments)) == status
    return capsys.readouterr().out


def test_rules_are_set_one_at_a_time_shown_and_cleared(store, capsys):
    run(capsys, "rewards", "shop", "--window", "24h", "--one-step")
    run(capsys, "rewards", "shop", "--missing", "-1")
    assert store.reward_rules("shop") == RewardRules(window=86_400, missing=-1, one_step=True)
    shown = json.loads(run(capsys, "rewards", "shop", "--json"))
    assert shown == {"policy": "shop", "window": 86_400, "missing": -1, "combine": None, "one_step": True}
    run(capsys, "rewards", "shop", "--no-one-step")
    assert not store.reward_rules("shop").one_step
    run(capsys, "rewards", "shop", "--clear", "--combine", "sum")
    assert store.reward_rules("shop") == RewardRules(combine="sum")


@pytest.mark.parametrize("options", ["--window 24", "--window 0s", "--window 999d", "--missing nan", "--combine mean"])
def test_a_wrong_rule_changes_nothing(store, capsys, options):
    assert main(["rewards", "shop", "--one-step", *options.split()]) == 2
    assert options.split()[0].strip("-") in capsys.readouterr().err
    assert store.reward_rules("shop") == RewardRules()


def test_where_only_sales_are_reported_a_higher_price_that_sells_less_is_not_better(store, capsys, tmp_path):
    log_visits(store, sales(50, 0.1), sales(53, 0.05), only_sales=True)
    for options in [], ["--sparse-rewards"]:
        refused = json.loads(run(capsys, *COMPARE, "--json", *options, status=3))
        assert (refused["verdict"], refused["blocked"]) == ("inconclusive", True)
    run(capsys, *COMPARE, "--report", "report", status=3)
    assert "it cannot be judged, as 92% of the episodes had to be left out" in opening(tmp_path)

    run(capsys, *shlex.split(re.search("`actserve (.*?)`", refused["doubt"])[1]))
    judged = json.loads(run(capsys, *COMPARE, "--json", "--report", "report", status=3))
    assert judged["verdict"] == "worse"
    assert (judged["baseline_mean"], judged["candidate_mean"]) == pytest.approx((5, 2.65), rel=0.005)
    assert opening(tmp_path).startswith("Withdraw shop@2: its mean return is 47% lower than that of shop@1")


def opening(folder):
    return re.search(r"</h1>\s*<p.*?>(.*?)</p>", (folder / "report" / "report.html").read_text())[1]


def test_a_file_that_lists_only_sales_needs_a_value_for_the_others(store, capsys, tmp_path):
    returns = np.column_stack([sales(50, 0.1), sales(53, 0.05)]).ravel()
    log_visits(store, returns[::2] * 0, returns[1::2] * 0)
    rows = [f"visit-{i},{returns[i]}" for i in np.flatnonzero(returns)]
    (tmp_path / "sales.csv").write_text("\n".join(["episode,return", *rows]))
    assert "run `actserve rewards shop --missing 0`" in run(capsys, *COMPARE, "--returns", "sales.csv", status=3)
    run(capsys, "rewards", "shop", "--missing", "0")
    judged = json.loads(run(capsys, *COMPARE, "--returns", "sales.csv", "--json", status=3))
    assert (judged["verdict"], judged["difference"]) == ("worse", pytest.approx(-2.35))


@pytest.mark.parametrize(
    ("live", "canary", "margin", "verdict"),
    [
        (0.02, 0.01, [], "worse"),
        (0.005, 0, [], "worse"),
        (0, 0, [], "inconclusive"),
        (0, 0, ["--margin", "0.001"], "inconclusive"),
        (0, 0.02, [], "better"),
        (0.5, 0.45, ["--margin", "20%"], "within margin"),
        (0.5, 0.45, ["--margin", "2%"], "worse"),
    ],
)
def test_click_rates(store, capsys, live, canary, margin, verdict):
    log_visits(store, sales(1, live), sales(1, canary))
    main([*COMPARE, "--json", *margin])
    assert json.loads(capsys.readouterr().out)["verdict"] == verdict


NOISE = np.random.default_rng(0).normal(0, 1, 1000)
BETTER = 101 + NOISE
EQUAL = 100 + NOISE
WORSE = 99 + NOISE


@pytest.mark.parametrize(
    ("canary", "terms", "change"),
    [
        (WORSE, {}, "withdraw"),
        (BETTER, {}, None),
        (BETTER, {"max_trial": 1e-6}, None),
        (BETTER, {"promote": True}, "promote"),
        (EQUAL, {"promote": True}, None),
        (EQUAL, {"promote": True, "margin": "2%"}, "promote"),
        (EQUAL, {"promote": True, "max_trial": 1e-6}, "withdraw"),
    ],
)
def test_what_a_look_does(store, canary, terms, change):
    store.set_reward_rules("shop", RewardRules(combine="sum"))
    log_visits(store, EQUAL, canary)
    assert look(store, "shop", "log", WatchTerms(**terms)).change == change
    release = store.current("shop")
    assert (release.live, bool(release.canary)) == (2 if change == "promote" else 1, change is None)
    if change:
        assert release.evidence["comparison"]["conditions"]["reward_rules"]["combine"] == "sum"
        assert look(store, "shop", "log", WatchTerms(**terms)) is None


def test_a_trial_with_no_traffic_ends_in_time_though_its_share_changes(store):
    time.sleep(0.3)
    store.canary("shop", 2, 60)
    assert look(store, "shop", "log", WatchTerms(max_trial=0.25)).change == "withdraw"
    withdrawn = time.time()
    store.canary("shop", 2, 60)
    assert look(store, "shop", "log").trial_seconds < time.time() - withdrawn + 0.05


@pytest.mark.parametrize(
    ("canary", "meanwhile", "live"),
    [(BETTER, lambda store: store.rollback("shop@2"), 1), (WORSE, lambda store: store.promote("shop", 2), 2)],
)
def test_a_release_that_somebody_makes_during_a_look_stands(store, monkeypatch, canary, meanwhile, live):
    log_visits(store, EQUAL, canary)
    compare = watching.compare_traffic
    monkeypatch.setattr(watching, "compare_traffic", lambda *a, **k: (compare(*a, **k), meanwhile(store))[0])
    assert look(store, "shop", "log", WatchTerms(promote=True)).change is None
    assert (store.current("shop").live, len(store.releases("shop").numbers())) == (live, 3)


def test_watch_outlasts_a_damaged_log_tells_prometheus_and_stops_on_a_signal(store, tmp_path):
    log_visits(store, EQUAL, BETTER)
    (path,) = (tmp_path / "log/shop/rewards").rglob("*.parquet")
    whole = path.read_bytes()
    path.write_bytes(b"")
    command = [*ACTSERVE, "watch", "shop", "--decisions", "log", "--metrics-address", "127.0.0.1:0"]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as watch:
        try:
            url = watch.stderr.readline().split()[-1]

            def metrics():
                return HTTP.open(url).read().decode()

            assert "is damaged" in watch.stderr.readline()
            assert 'actserve_watch_failing{policy="shop"} 1.0' in metrics()
            path.write_bytes(whole)
            assert "Promote shop@2: its mean return is 1% higher than that of shop@1" in watch.stdout.readline()
            wait_until(lambda: 'verdict{policy="shop",verdict="better",version="2"} 1.0' in metrics())
            subprocess.run([program("promtool"), "check", "metrics"], input=metrics(), text=True, check=True)
        finally:
            watch.send_signal(signal.SIGTERM)
    assert watch.returncode == 0

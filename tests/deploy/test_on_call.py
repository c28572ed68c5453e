"""The alert rules and the dashboard."""

import re
import subprocess

import pytest
import yaml

from actserve_client import Client
from actserve_policy import Store
from tests.bundles import cliff_bundle
from tests.commands import ROOT
from tests.deploy.compose import config
from tests.deploy.monitoring import ALERTS, DEPLOY, scraping
from tests.programs import program
from tests.servers import Server, free_address

BY_VERSION = ["Reward per decision, by version", "Reward per decision, over the time range"]


def test_the_alerts_fire_when_they_should():
    subprocess.run([program("promtool"), "check", "config", "--lint-fatal", DEPLOY / "prometheus.yml"], check=True)
    subprocess.run([program("promtool"), "test", "rules", DEPLOY / "alerts.test.yml"], check=True)


@pytest.mark.parametrize("file", ["deploy/alerts.test.yml", "docs/on-call.md"])
def test_every_alert_has_a_test_and_is_in_the_manual(file):
    assert set(re.findall(r"Actserve[A-Z]\w+", (ROOT / file).read_text())) == {rule["alert"] for rule in ALERTS}


def test_composes_prometheus_has_the_rules_and_finds_every_service_with_metrics():
    services = config(profiles=["*"])
    settings = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    mounts = {mount["target"]: mount["source"] for mount in services["prometheus"]["volumes"]}
    assert [mounts[f"/etc/prometheus/{name}"] for name in settings["rule_files"]] == [str(DEPLOY / "alerts.yml")]
    (lookup,) = settings["scrape_configs"][0]["dns_sd_configs"]
    exposing = {f"{name}." for name, each in services.items() if f"0.0.0.0:{lookup['port']}" in str(each["command"])}
    assert set(lookup["names"]) == exposing


def play(server, version, episodes, rewards, **options):
    """So many decisions, of which only the first few get a reward."""
    with Client(server.address, **options) as client:
        policy = client.policy(f"shop@{version}")
        for episode in episodes:
            policy.sample(36, step=0, episode_id=episode)
        for episode, reward in zip(episodes, rewards, strict=False):
            policy.reward(episode, 0, reward, terminated=True)


def episodes(prefix, count):
    return [f"{prefix}-{number}" for number in range(count)]


def test_the_mean_reward_is_by_decision_survives_a_restart_and_is_hidden_when_versions_are_unknown(tmp_path):
    store = Store(tmp_path / "models")
    store.publish("shop", cliff_bundle())
    store.canary("shop", store.publish("shop", cliff_bundle()), 50)
    targets = [free_address(), free_address()]
    with (
        scraping(targets, tmp_path) as prometheus,
        Server(store.root, "--decisions", tmp_path / "log", "--metrics-address", targets[0]) as first,
        Server(store.root, "--decisions", tmp_path / "log", "--metrics-address", targets[1]) as second,
    ):
        prometheus.catch_up(2)
        play(first, 1, episodes("a", 60), [10, 10, 10, 10, -5])
        play(first, 2, episodes("b", 30), [5, -15])
        play(second, 1, episodes("c", 20), [10])
        play(second, 1, episodes("tests", 100), [], evaluation=True)
        prometheus.catch_up(2)
        first.kill()
        first.start()
        prometheus.catch_up(2)
        play(first, 1, episodes("d", 20), [5])
        play(first, 2, episodes("e", 20), [15])
        prometheus.catch_up(2)
        # Prometheus stretches each replica's counts by a factor of its own, so both are given the same ratios.
        means = pytest.approx({"version 1": 50 / 100, "version 2": 5 / 50})
        assert [prometheus.panel(title, "shop") for title in BY_VERSION] == [means, means]
        assert prometheus.panel("Reward with no version", "shop") == {"share": 0}

        for server, episode, sale in (first, "c-19", 85), (second, "e-19", 10):  # each was the other's decision
            with Client(server.address) as client:
                client.policy("shop").reward(episode, 0, sale, terminated=True)
        prometheus.catch_up(2)
        assert [prometheus.panel(title, "shop") for title in BY_VERSION] == [{}, {}]
        assert prometheus.panel("Reward with no version", "shop") == pytest.approx({"share": 95 / 190})
        overall = prometheus.panel("Reward per decision, all versions", "shop")
        assert overall == pytest.approx({"all versions": 150 / 150})

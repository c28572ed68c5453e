"""Compose's server, follower and watch together, and what Prometheus makes of them."""

import re

import pytest

from actserve_client import Client
from actserve_policy import Store
from actserve_policy.bundle import Bundle
from actserve_policy.bundle.manifest import Range
from actserve_policy.errors import ActserveError
from tests.bundles import table_bundle
from tests.deploy.compose import Project, config
from tests.deploy.monitoring import ALERTS, PANELS, filled, scraping
from tests.servers import wait_until

SERVICES = "server", "follower", "watch"


def misfits(prometheus):
    """Each metric, label or label's value that a query names and no process has, and each panel that is empty."""
    panels = [filled(target["expr"], "shop") for panel in PANELS.values() for target in panel["targets"]]
    found = [query for query in panels if not prometheus.query(query)]
    for query in [*panels, *(rule["expr"] for rule in ALERTS)]:
        labels = set()
        for selector in set(re.findall(r"\b(?:actserve_\w+|up\b)(?:\{.*?\})?", query)):
            series = prometheus.query(selector)
            labels.update(*(each["metric"] for each in series))
            if not series:
                found.append(selector)
        grouped = {label for group in re.findall(r"(?:by|on) \((.*?)\)", query) for label in re.findall(r"\w+", group)}
        found += [f"{label} in {query}" for label in grouped - labels]
    return found


def canaries(**variables):
    return config(
        profiles=["canaries"],
        ACTSERVE_DECISION_LOG="decisions",
        ACTSERVE_NAME="shop",
        ACTSERVE_FOLLOWER_ALGORITHM="q-learning",
        ACTSERVE_CANARY_PERCENT="50",
        **variables,
    )


@pytest.mark.slow
def test_a_policy_learns_through_a_canary_and_every_query_finds_its_metrics(tmp_path):
    project = Project(canaries(), tmp_path)
    project.services["server"]["environment"]["ACTSERVE_DECISIONS_FLUSH"] = "1"
    store = Store(tmp_path / "models")
    table = table_bundle([[0.1, 0]], epsilon=0.5)
    ranges = {"observation_ranges": {"observation": Range(low=[0], high=[0])}}
    store.publish("shop", Bundle(table.manifest.model_copy(update=ranges), table.files))
    store.publish("damaged", table_bundle([[0, 0]]))
    (store.root / "damaged/1/manifest.json").write_text("{")

    def has_verdict():
        """After some more visits, at which only the second offer sells."""
        for _ in range(20):
            with shop.episode() as visit:
                visit.reward(visit.sample(0).action, terminated=True)
        prometheus.catch_up(len(SERVICES))
        return prometheus.panel("Verdict on the canary", "shop") == {"2: better": 1}

    with (
        scraping([project.metrics_addresses[name] for name in SERVICES], tmp_path) as prometheus,
        project.up("server"),
        project.running("follower") as follower,
        Client(project.address) as client,
    ):
        shop = client.policy("shop")
        with project.running("watch") as watch:
            for reference in "unknown", "damaged@1":  # so that calls have failed, on either side
                with pytest.raises(ActserveError):
                    client.describe(reference)
            wait_until(has_verdict, 200)
            assert misfits(prometheus) == []
            assert prometheus.panel("Versions", "shop").keys() == {"live: 1", "canary: 2"}
            groups = prometheus.get("rules")["groups"]
            assert [rule["health"] for group in groups for rule in group["rules"]] == ["ok"] * len(ALERTS)
        assert store.current("shop").live == 1

        project.services["watch"] = canaries(ACTSERVE_WATCH_OPTIONS="--promote --max-trial 1h")["watch"]
        with project.running("watch"):
            wait_until(lambda: store.current("shop").live == 2, 200)
    assert store.load("shop").predict(0).action == 1
    assert (follower.returncode, watch.returncode) == (0, 0)

"""A real Prometheus with the shipped settings, and the dashboard's queries as Grafana sends them."""

import contextlib
import json
import string
import time
from urllib.error import URLError
from urllib.parse import urlencode

import yaml

from tests.commands import ROOT
from tests.programs import program
from tests.servers import HTTP, free_address, running, wait_until

DEPLOY = ROOT / "deploy"
DASHBOARD = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
ALERTS = [rule for group in yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"] for rule in group["rules"]]


def filled(expression, policy):
    """With the dashboard's variables, and Grafana's own, filled in."""
    return string.Template(expression).substitute(policy=policy, window="1h", __range="1h", __rate_interval="1h")


class Prometheus:
    def __init__(self, address):
        self._address = address

    def get(self, path, **parameters):
        with HTTP.open(f"http://{self._address}/api/v1/{path}?{urlencode(parameters)}") as reply:
            return json.load(reply)["data"]

    def query(self, expression):
        return self.get("query", query=expression)["result"]

    def panel(self, title, policy):
        """The panel's values by their legends."""
        shown = {}
        for target in PANELS[title]["targets"]:
            for series in self.query(filled(target["expr"], policy)):
                legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
                shown[legend.format(**series["metric"])] = float(series["value"][1])
        return shown

    def catch_up(self, targets):
        """Returns once so many targets have been scraped since this call."""
        fresh = f"timestamp(up == 1) and timestamp(up) > {time.time()}"

        def scraped():
            with contextlib.suppress(URLError):
                return len(self.query(fresh)) == targets

        wait_until(scraped, 120)


@contextlib.contextmanager
def scraping(targets, folder):
    """Prometheus asks only the system's name server, so the targets are given in place of its lookup."""
    settings = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    settings["global"] |= {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    settings["rule_files"] = [str(DEPLOY / name) for name in settings["rule_files"]]
    (job,) = settings["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": targets}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
    address = free_address()
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with running([program("prometheus"), *options], cwd=folder):
        yield Prometheus(address)

"""Importing past decisions, learning from them, and estimates on them."""

from functools import partial

from actserve_evaluation.estimates import estimate
from actserve_evaluation.history import Columns, import_history
from actserve_policy import Store
from actserve_policy.decisions.reading import DecisionLog
from actserve_trainer import train_on_traffic
from benchmarks.commands.cases import Cases, actserve
from benchmarks.history import COLUMNS, write_csv, write_parquet
from tests.bundles import network_bundle

CASES = Cases()


def importing(file):
    return f"log import {file} --decisions log --name p {COLUMNS}"


def imported(rows):
    write_csv("history.csv", rows)
    actserve(*importing("history.csv").split())
    Store("models").publish("p", network_bundle(*DecisionLog("log", "p").spaces))


CASES.command(importing("history.csv"), 70_000, "rows", partial(write_csv, "history.csv"))
CASES.command(
    f"{importing('history.parquet')} --episode visit", 70_000, "rows", partial(write_parquet, "history.parquet")
)
CASES.command("estimate p --decisions log", 70_000, "decisions", imported)
CASES.command("estimate p --decisions log --by country", 70_000, "decisions", imported)
CASES.command("train bandit --decisions log --name p", 70_000, "decisions", imported)
CASES.command("train bc --decisions log --name p", 70_000, "decisions", imported)
CASES.command("train sac --decisions log --name p --passes 10", 7000, "decisions", imported)
CASES.command("rewards p --one-step --missing 0 --window 1h")


@CASES.add("python import_history", 70_000, "rows")
def import_file(rows):
    write_csv("history.csv", rows)
    columns = Columns(observation=("age", "basket", "country"), action=("offer",), reward="sale", probability="p")
    yield lambda: import_history("history.csv", "log", "p", columns)


@CASES.add("python estimate", 70_000, "decisions")
def estimate_version(rows):
    imported(rows)
    store = Store("models")
    yield lambda: estimate(store.load("p"), DecisionLog("log", "p"), store.reward_rules("p"))


@CASES.add("python train_on_traffic, a bandit", 7000, "decisions")
def train_bandit(rows):
    imported(rows)
    yield lambda: train_on_traffic("bandit", "log", name="p")

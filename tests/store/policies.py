"""Policies that tell which they are, and a server's view of a store, poll by poll."""

import dataclasses
from pathlib import Path

import numpy as np

from actserve_policy import ActserveError, Store
from actserve_policy.store.poller import Poller
from actserve_server.core.registry import Registry
from actserve_server.metrics.counters import Counters
from actserve_server.settings import Settings
from tests.bundles import table_bundle

FIRST_RELEASE = Path(__file__).parent.parent / "stored" / "format-1" / "models"
"""A store that 0.1.0 wrote."""


def choosing(action, actions=8, **manifest):
    return changed(table_bundle([np.eye(actions)[action]]), **manifest)


def changed(bundle, **manifest):
    return dataclasses.replace(bundle, manifest=bundle.manifest.model_copy(update=manifest))


def write_as_first_release(hands, name, version, bundle):
    """A bundle as 0.1.0 stored it: with no provenance and no claim."""
    contents = changed(bundle, provenance=None).contents()
    hands.restore({f"{name}/{version}/{file}": data for file, data in contents.items()})


def state(store, name="demo"):
    release = store.current(name)
    return release and (release.live, release.canary and release.canary.version)


class Following:
    def __init__(self, store):
        store = Store(store.root)
        self.poller = Poller(store, polls_per_turn=1)
        self.registry = Registry(store, Settings(), 1, Counters())
        self.poll()

    def poll(self):
        """Often enough for the rotation to reach a few names on a bucket."""
        for _ in range(3):
            self.registry.refresh(self.poller.poll())

    def answer(self, name="demo", version=0, key=""):
        """The version that answers and its action, or the error."""
        self.poll()
        try:
            served = self.registry.fetch(name, version)
        except ActserveError as error:
            return error
        if key and (trial := self.registry.released[name].trial):
            served = trial.draw(name, key).served
        return served.version, served.policy.predict(0).action

    def alarms(self):
        gauges = self.registry.gauges().items()
        return {series.metric for series, value in gauges if value} & {"stale_workers", "store_unreachable"}

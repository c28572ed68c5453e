"""Random histories of a store and its copy, with faults, against a model of the rules that fits on a page."""

import itertools
import json
import random
from collections import Counter
from datetime import timedelta
from typing import NamedTuple

import pytest

from actserve_policy import ActserveError, BrokenBundle, InvalidInput, NotFound, Store, Unreachable
from actserve_policy.store import pruning
from actserve_policy.store.copying import DivergedStore, copy
from tests.buckets import Hands
from tests.store.policies import Following, choosing

ACTIONS = 256


class Killed(BaseException):
    pass


class Model(NamedTuple):
    lives: tuple = ()
    """The versions that rollbacks would pass through, with the live one last."""
    canary: int | None = None
    releases: int = 0

    def then(self, lives, canary=None):
        return Model(lives, canary, self.releases + 1)


def failing(store, fails):
    """Each operation on the store's blobs asks `fails` before and after it is carried out."""

    def wrapped(operation):
        def call(*arguments, **options):
            fails()
            done = operation(*arguments, **options)
            fails()
            return done

        return call

    for name in "get", "list", "create", "delete":
        setattr(store.blobs, name, wrapped(getattr(store.blobs, name)))
    return store


class Side:
    """A store, what it should hold, and a server that follows it."""

    def __init__(self, store):
        self.store = store
        self.hands = Hands(store)
        self.model = Model()
        self.actions = {}
        """What each number has ever meant, as the action that its model chooses."""
        self.truncated = None
        self.cut_off = False
        store.notify("p")
        self.restart()

    def restart(self):
        def fails():
            if self.cut_off:
                raise Unreachable("an outage")

        self.server = Following(self.store)
        self.known = None
        self.last_served = None, []
        """The `actions` of the policy that the server last answered for, with those answers."""
        failing(self.server.registry.store, fails)

    def stored_releases(self):
        keys = self.hands.keys("p/releases")
        return max((int(key.split("/")[-1].removesuffix(".json")) for key in keys), default=0)

    def check(self):
        model = self.model
        if not (self.truncated or self.cut_off):
            shown = model.lives and (model.lives[-1], model.canary or model.lives[-1])
            self.known = [(version, self.actions[version]) for version in shown] or None
        answers = [self.server.answer("p", key=key) for key in ("", "a key")]
        if self.known:
            assert answers == self.known
            assert bool(self.server.alarms()) == bool(self.truncated or self.cut_off)
            self.last_served = self.actions, answers
        else:  # a deleted policy that is being copied back in is served as before, until its releases arrive
            as_before = self.last_served[1] if self.last_served[0] is self.actions else []
            assert all(isinstance(answer, ActserveError) or answer in as_before for answer in answers)
        for version in self.store.versions("p")[-3:]:
            assert self.store.load("p", version).predict(0).action == self.actions[version]
            if not self.cut_off:
                assert self.server.answer("p", version) == (version, self.actions[version])
        if model.lives and not self.truncated:
            newest = json.loads(self.hands.read(f"p/releases/{self.stored_releases()}.json"))
            assert (newest["live"], (newest["canary"] or {}).get("version")) == (model.lives[-1], model.canary)


class History:
    def __init__(self, new_store, seed):
        self.rng = random.Random(seed)
        self.source = Side(new_store())
        self.mirror = Side(new_store())
        self.next_action = itertools.count()
        self.outcomes = Counter()

    def attempt(self, side, operation, after, refusal=None):
        """Runs an operation, now and then with a fault. Unless it is acknowledged, it may or may not have happened."""
        fault = self.rng.choice([None, None, None, Killed, Unreachable])
        countdown = itertools.count(-self.rng.randrange(90))
        expected = refusal or ()

        def fails():
            if fault and next(countdown) == 0:
                raise fault("injected")

        try:
            operation(failing(Store(side.store.root), fails))
        except (Killed, Unreachable):
            outcome = "took effect" if side.stored_releases() > side.model.releases else "failed"
        except expected:
            outcome = "refused"
        else:
            assert not refusal
            outcome = "acknowledged"
        if outcome in ("acknowledged", "took effect"):
            assert not refusal
            side.model = after()
        assert side.stored_releases() == side.model.releases
        self.outcomes[outcome] += 1
        return outcome == "acknowledged"

    def write(self, operation, after, refusal=None):
        side = self.source
        return self.attempt(side, operation, after, (BrokenBundle, NotFound) if side.truncated else refusal)

    def some_version(self):
        return self.rng.choice(self.source.store.versions("p") or [1])

    def publish(self):
        side = self.source
        action = next(self.next_action)
        finished = self.rng.random() < 0.8
        bundle = choosing(action, ACTIONS, ending="budget" if finished else "interrupted")
        before = set(side.store.versions("p"))
        model = side.model

        def after():
            return model.then((side.store.versions("p")[-1],)) if finished and not model.lives else model

        acknowledged = self.write(lambda store: store.publish("p", bundle), after)
        added = set(side.store.versions("p")) - before
        assert len(added) == 1 if acknowledged else len(added) <= 1
        for version in added:
            assert version > max(side.actions, default=0)
            side.actions[version] = action

    def promote(self):
        version = self.some_version()
        model = self.source.model
        lives = model.lives if model.lives[-1:] == (version,) else (*model.lives, version)
        refusal = None if self.source.store.versions("p") else NotFound
        self.write(lambda store: store.promote("p", version), lambda: model.then(lives), refusal)

    def canary(self):
        version = self.some_version()
        model = self.source.model
        refusal = NotFound if not model.lives else InvalidInput if version == model.lives[-1] else None
        self.write(lambda store: store.canary("p", version, 100), lambda: model.then(model.lives, version), refusal)

    def rollback(self):
        model = self.source.model
        present = self.source.store.versions("p")
        if not model.lives:
            return
        version = self.rng.choice([model.lives[-1], model.canary or model.lives[-1]])
        lives = model.lives
        while version == model.lives[-1] and lives and (lives[-1] == version or lives[-1] not in present):
            lives = lives[:-1]
        if self.write(
            lambda store: store.rollback(f"p@{version}"), lambda: model.then(lives), None if lives else InvalidInput
        ):
            assert self.source.store.rollback(f"p@{version}") is None

    def prune(self):
        side = self.source
        keep = self.rng.randint(1, 2)
        model = side.model
        before = side.store.versions("p")
        targets = [version for version in dict.fromkeys(reversed(model.lives)) if version in before]
        needed = {*before[-keep:], *targets[: keep + 1], model.canary} - {None}
        acknowledged = self.write(
            lambda store: pruning.prune(store, "p", keep), lambda: model, None if before else NotFound
        )
        left = set(side.store.versions("p"))
        assert left == needed if acknowledged else needed <= left <= set(before)

    def copy(self):
        source = self.source
        mirror = self.mirror
        if mirror.truncated:
            return
        refusal = None
        if source.truncated or not source.store.versions("p"):
            refusal = BrokenBundle, NotFound
        elif mirror.actions is not source.actions and mirror.store.bundles("p").taken():
            refusal = DivergedStore
        else:
            mirror.actions = source.actions
        if self.attempt(mirror, lambda store: list(copy(source.store, store, ["p"])), lambda: source.model, refusal):
            assert set(source.store.versions("p")) <= set(mirror.store.versions("p"))

    def delete_version(self):
        side = self.source
        version = self.some_version()
        versions = side.store.versions("p")
        if len(versions) > 1 and version not in (*side.model.lives[-1:], side.model.canary):
            side.hands.remove(f"p/{version}")

    def delete_policy(self):
        side = self.rng.choice([self.source, self.mirror])
        if side.hands.keys("p") and not side.cut_off:
            side.hands.remove("p")
            side.model = Model()
            side.actions = {}
            side.truncated = None

    def truncate(self):
        """Sometimes a release that the server has not seen yet."""
        side = self.rng.choice([self.source, self.mirror])
        if side.model.releases and not side.truncated and not side.cut_off:
            if self.rng.random() < 0.5:
                self.promote()
            key = f"p/releases/{side.model.releases}.json"
            side.truncated = {key: side.hands.read(key)}
            side.hands.write(key, side.truncated[key][: self.rng.randrange(100)])

    def cut_off(self):
        self.rng.choice([self.source, self.mirror]).cut_off = True

    def mend(self):
        for side in self.source, self.mirror:
            side.hands.restore(side.truncated or {})
            side.truncated = None
            side.cut_off = False

    def restart(self):
        side = self.rng.choice([self.source, self.mirror])
        if not side.cut_off:
            side.restart()

    def run(self, steps):
        weights = {self.publish: 6, self.promote: 5, self.canary: 3, self.rollback: 4, self.prune: 2, self.copy: 4}
        weights |= {self.delete_version: 1, self.delete_policy: 0.6, self.truncate: 1, self.cut_off: 1}
        weights |= {self.mend: 5, self.restart: 1}
        for step in self.rng.choices(list(weights), list(weights.values()), k=steps):
            print(step.__name__, self.source.model, self.mirror.model)
            step()
            self.source.check()
            self.mirror.check()


@pytest.mark.parametrize("share", [1, pytest.param(15, marks=pytest.mark.slow)])
def test_servers_answer_with_what_was_released_and_no_acknowledged_change_is_lost(new_store, monkeypatch, share):
    monkeypatch.setattr(pruning, "RECENT", timedelta(0))
    outcomes = Counter()
    for seed in range(share * (1 if new_store().blobs.remote else 3)):
        print("seed", seed)
        history = History(new_store, seed)
        history.run(100)
        outcomes += history.outcomes
    print(outcomes)
    assert {"acknowledged", "refused", "failed"} <= outcomes.keys()

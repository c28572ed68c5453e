"""The store: bundles that trainers add and servers read, and the releases that say which is live. It needs no lock."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from actserve_policy.bundle.bundle import MANIFEST, Bundle, NoRuntime
from actserve_policy.bundle.manifest import Manifest
from actserve_policy.description import PolicyInfo
from actserve_policy.errors import (
    ActserveError,
    BrokenBundle,
    Incompatible,
    InvalidInput,
    NotFound,
    Unreachable,
    listed,
)
from actserve_policy.local import LocalPolicy
from actserve_policy.reward_rules import RewardRules
from actserve_policy.signature import Signature
from actserve_policy.spaces import Space
from actserve_policy.store import changes
from actserve_policy.store.blobs import open_blobs
from actserve_policy.store.names import NUMBER, check_name, names_among, parse_reference
from actserve_policy.store.releases import Canary, Release, ReleaseLog
from actserve_policy.store.reward_rules import RulesLog
from actserve_policy.store.versions import Versions

logger = logging.getLogger(__name__)


class Store:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        """`root` is a folder, or a bucket as s3://, gs:// or az://BUCKET/PREFIX."""
        self.blobs = open_blobs(root)
        self.root: Path | str = self.blobs.location if self.blobs.remote else Path(root)
        """As it was given, for messages."""

    def names(self) -> list[str]:
        """The policies that have at least one version, sorted."""
        names = []
        for name in names_among(self.blobs.list("")):
            with contextlib.suppress(BrokenBundle):  # a link that leads out of the store
                names += [name] if self.versions(name) else []
        return names

    def versions(self, name: str) -> list[int]:
        return self.bundles(name).whole()

    def bundles(self, name: str) -> Versions:
        return Versions(self.blobs, check_name(name))

    def releases(self, name: str) -> ReleaseLog:
        return ReleaseLog(self.blobs, check_name(name))

    def current(self, name: str) -> Release | None:
        """The newest release, or None if nothing is live."""
        return self.releases(name).current()[1]

    def rules_log(self, name: str) -> RulesLog:
        return RulesLog(self.blobs, check_name(name))

    def reward_rules(self, name: str) -> RewardRules:
        return self.rules_log(name).rules()

    def set_reward_rules(self, name: str, rules: RewardRules) -> None:
        """Replaces them all. The policy need not exist yet."""
        self.rules_log(name).change(lambda _: rules)

    def folder(self, name: str, version: int) -> Path | str:
        """Where a bundle's files are."""
        return self.root / name / str(version) if isinstance(self.root, Path) else f"{self.root}/{name}/{version}"

    def manifest(self, name: str, version: int) -> Manifest:
        return self.bundles(name).manifest(version)

    def bundle(self, name: str, version: int) -> Bundle:
        return self.bundles(name).bundle(version)

    def open(self, name: str, version: int, digest: str | None = None, *, threads: int = 1) -> LocalPolicy:
        """One version. Given a digest, it must be that model."""
        bundles = self.bundles(name)
        try:
            bundle = bundles.bundle(version, digest)
        except NotFound:
            self.check_exists(name)
            raise
        with bundles.blaming(version):
            return bundle.open(name, version, threads)

    def load(self, name: str, version: int | None = None, *, threads: int = 1) -> LocalPolicy:
        """A version, or the live one. If that does not load, the one live before it; never an unreleased one."""
        if version is not None:
            return self.open(name, version, threads=threads)
        versions = self.check_exists(name)
        failures: list[ActserveError] = []
        for _, release in self.fallbacks(name):
            try:
                policy = self.open(name, release.live, release.live_digest, threads=threads)
            except (BrokenBundle, NotFound) as error:
                failures.append(error)
                continue
            if failures:
                logger.warning("%s; version %d, which was live before, answers instead", failures[0], release.live)
            return policy
        if failures:
            raise BrokenBundle(f"no released version of {name} loads: {failures[0]}")
        raise nothing_live(name, versions)

    def info(self, name: str, version: int | None = None) -> PolicyInfo:
        """Of what `load` gives. Without onnxruntime, a network's manifest is read and its probes are not run."""
        try:
            return self.load(name, version).info
        except NoRuntime:
            if not version:
                _, release = next(self.fallbacks(name))
                version = release.live
            return self.manifest(name, version).info(name, version)

    def fallbacks(
        self, name: str, start: tuple[int, Release | None] | None = None, most: int | None = None
    ) -> Iterator[tuple[int, Release]]:
        """The current release, or another `start`, and then the earlier ones whose live version is still stored.

        Each version comes once. At most `most` earlier releases are read, and none once every version has come.
        """
        lineage = self.releases(name).lineage(start)
        for number, release in itertools.islice(lineage, 1):
            yield number, release
            untried = set(self.versions(name)) - {release.live}
            for earlier_number, earlier in itertools.islice(lineage, most if untried else 0):
                if earlier.live in untried:
                    yield earlier_number, earlier
                    untried.remove(earlier.live)
                if not untried:
                    return

    def check_exists(self, name: str) -> list[int]:
        """The name's versions."""
        if versions := self.versions(name):
            return versions
        raise NotFound(f'no policy "{name}"; {self.root} has {listed(names_among(self.blobs.list("")))}')

    def check_publishable(self, name: str, observation_space: Space, action_space: Space) -> None:
        """Refuses a name whose newest release cannot be read, or whose other versions have other spaces."""
        self.current(name)
        for version in reversed(self.versions(name)):
            with contextlib.suppress(BrokenBundle, NotFound):
                if other := Signature.of(self.manifest(name, version)).other_spaces(observation_space, action_space):
                    raise InvalidInput(
                        f"{name} has {other[0]}; all versions of a name share their spaces, so choose another name"
                    )
                return

    def check_compatible(self, candidate: LocalPolicy, current: Release) -> None:
        name = candidate.info.name
        version = candidate.info.version
        if reasons := Signature.of(self.manifest(name, current.live)).broken_by(Signature.of(candidate.info)):
            raise Incompatible(
                f"{name}@{version} would break the callers of {name}@{current.live}: {', and '.join(reasons)}."
                " Once they are ready for it, pass `force=True`"
            )

    def publish(self, name: str, bundle: Bundle, *, release: bool = True) -> int:
        """Adds a bundle as the name's next version.

        With `release`, it goes live if nothing is, unless its run was interrupted.
        """
        bundles = self.bundles(name)
        manifest = bundle.manifest
        bundle = bundle.as_stored()
        bundle.open(name, 0)
        version = self._last_number(name)
        while True:
            self.check_publishable(name, manifest.observation_space, manifest.action_space)
            version = max([version, *bundles.taken()]) + 1
            if bundles.claim(version, bundle.digest):
                break
        bundles.write(version, bundle)
        if manifest.ending == "interrupted" or not release:
            self.notify(name)
            return version
        try:
            self._release_if_first(name, version, bundle.digest)
        except Unreachable as error:
            raise Unreachable(f"{name}@{version} is stored, so do not publish it again, but {error}") from None
        return version

    def release_if_first(self, name: str, version: int) -> None:
        """Makes a version live if nothing is."""
        self._release_if_first(name, version, self._open_to_release(name, version).digest)

    def promote(
        self,
        name: str,
        version: int,
        evidence: dict[str, Any] | None = None,
        *,
        force: bool = False,
        digest: str | None = None,
        precondition: Callable[[Release | None], None] = lambda _: None,
    ) -> Release:
        """Makes a version live, with no comparison, and ends any canary.

        `precondition` sees the very release that this one follows, and may raise.
        """
        candidate = self._open_to_release(name, version, digest)

        def change(number: int, current: Release | None) -> Release:
            precondition(current)
            if current and not force:
                self.check_compatible(candidate, current)
            previous = None
            if current:
                previous = current.previous if current.live == version else number
            return Release(
                change="promote", live=version, live_digest=candidate.digest, previous=previous, evidence=evidence or {}
            )

        release = self._release(name, change)
        assert release is not None
        return release

    def canary(
        self,
        name: str,
        version: int,
        percent: float,
        evidence: dict[str, Any] | None = None,
        *,
        force: bool = False,
        precondition: Callable[[Release | None], None] = lambda _: None,
    ) -> Release:
        """Sends a share of episodes to a version, in place of any other canary. A share of 0 ends its trial."""
        if not 0 <= percent <= 100:
            raise InvalidInput(f"percent is {percent:g}, but a number from 0 to 100 is needed")
        versions = self.check_exists(name)
        candidate = self._open_to_release(name, version) if percent else None

        def change(_: int, current: Release | None) -> Release:
            precondition(current)
            if current is None:
                raise nothing_live(name, versions)
            if current.live == version:
                raise InvalidInput(f"{name}@{version} is live, so it cannot be a canary")
            if not percent and version not in current.versions:
                raise InvalidInput(f"{name}@{version} is not a canary, so there is no trial to end")
            if candidate and not force:
                self.check_compatible(candidate, current)
            return Release(
                change="canary",
                live=current.live,
                live_digest=current.live_digest or self.bundles(name).digest(current.live),
                canary=Canary(version=version, percent=percent) if percent else None,
                canary_digest=candidate.digest if candidate else None,
                previous=current.previous,
                evidence=(evidence or {}) | ({"forced": True} if force else {}),
            )

        release = self._release(name, change)
        assert release is not None
        return release

    def rollback(
        self,
        reference: str,
        evidence: dict[str, Any] | None = None,
        *,
        precondition: Callable[[Release | None], None] = lambda _: None,
    ) -> Release | None:
        """Withdraws `NAME@VERSION` if it is live or the canary, and returns None if it no longer is.

        A bare name means its canary if there is one, and otherwise its live version.
        """
        name, version = parse_reference(reference)
        versions = self.check_exists(name)

        def change(number: int, current: Release | None) -> Release | None:
            nonlocal version
            precondition(current)
            if current is None:
                raise nothing_live(name, versions)
            # Fixed at the first attempt, so that the loser of a race does not go back a second step.
            version = version or (current.canary.version if current.canary else current.live)
            if version not in current.versions:
                self._check_was_released(name, version)
                return None
            digest: str | None
            if version == current.live:
                target, digest = self._release_before(name, number, current)
            else:
                target = current
                digest = current.live_digest or self.bundles(name).digest(current.live)
            recorded = {"withdrawn": version} | (evidence or {})
            return Release(
                change="rollback", live=target.live, live_digest=digest, previous=target.previous, evidence=recorded
            )

        return self._release(name, change)

    def notify(self, name: str) -> None:
        """Makes servers read this policy at their next poll."""
        changes.notify(self.blobs, name)

    def _open_to_release(self, name: str, version: int, digest: str | None = None) -> LocalPolicy:
        """A killed publisher or prune can leave a hidden version with all its files. Servers do not list it."""
        policy = self.open(name, version, digest)
        self.bundles(name).check_whole(version)
        return policy

    def _release_if_first(self, name: str, version: int, digest: str) -> None:
        first = Release(change="publish", live=version, live_digest=digest)
        self._release(name, lambda _, current: None if current else first)

    def _release(self, name: str, change: Callable[[int, Release | None], Release | None]) -> Release | None:
        before: set[int] = set()

        def noting(number: int, current: Release | None) -> Release | None:
            nonlocal before
            before = set(current.versions) if current else set()
            return change(number, current)

        release = self.releases(name).append(noting)
        self.notify(name)  # with no new release too, as an earlier attempt may have died before this
        # `prune` hides a version and then reads the log. This writes the log and then lists the versions, so in a race
        # either prune sees the release and keeps the version, or this sees that it is gone.
        with contextlib.suppress(Unreachable):  # the release has taken effect
            if release and (lost := release.versions.keys() - before - set(self.versions(name))):
                raise ActserveError(f"{name}@{min(lost)} was deleted while it was being released: roll it back")
        return release

    def _release_before(self, name: str, number: int, current: Release) -> tuple[Release, str]:
        for _, release in self.fallbacks(name, (number, current)):
            if release.live != current.live:
                try:
                    return release, self._open_to_release(name, release.live, release.live_digest).digest
                except (BrokenBundle, NotFound) as error:
                    logger.warning("%s; going further back", error)
        raise InvalidInput(f"{name}@{current.live} is live, and there is no earlier release to go back to")

    def _check_was_released(self, name: str, version: int) -> None:
        """So that a mistyped version is an error, and is not taken for one that has been withdrawn already."""
        entries = self.releases(name).entries()
        if not any(version in entry.versions or (version, entry.previous) == (1, 0) for entry in entries):
            raise InvalidInput(f"{name}@{version} was never live or a canary, so it cannot be withdrawn")

    def _last_number(self, name: str) -> int:
        """0.1.0 wrote no claims, so only its releases remember a version that was deleted."""
        bundles = self.bundles(name)
        if (taken := bundles.taken()) and bundles.claim_of(taken[-1]):
            return taken[-1]
        return max((version for entry in self.releases(name).entries() for version in entry.versions), default=0)


def nothing_live(name: str, versions: list[int]) -> NotFound:
    return NotFound(f"no version of {name} is live yet: promote or pin one of {listed(versions[::-1])}")


def load(path: str | os.PathLike[str]) -> LocalPolicy:
    """A policy in this process: the live version of `models/NAME`, or `models/NAME@VERSION`, or a bundle's folder."""
    blobs = open_blobs(path)
    parent, last = os.path.split(blobs.location)
    if MANIFEST not in blobs.list(""):
        return Store(parent).load(*parse_reference(last))
    name, version = (os.path.split(parent)[1], int(last)) if re.fullmatch(NUMBER, last) else (last, 1)
    try:
        return Bundle.read(blobs, "").open(name, version)
    except (BrokenBundle, NotFound) as error:
        raise BrokenBundle(f"{name}@{version}: {error}") from None

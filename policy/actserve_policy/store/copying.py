"""Copying policies from one store to another. It only adds, so servers can follow the target meanwhile."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from actserve_policy.errors import ActserveError, BrokenBundle
from actserve_policy.store.releases import Release
from actserve_policy.store.store import Store


class DivergedStore(ActserveError):
    """The target has a version, a release or reward rules that the source does not."""


@dataclass(frozen=True)
class Copied:
    name: str
    versions: list[int]
    """Those that the target lacked."""
    releases: int
    """How many it lacked."""
    current: Release | None


def copy(source: Store, target: Store, names: Sequence[str] = ()) -> Iterator[Copied]:
    """Copies these policies, or else all, one by one. Nothing is written if any of them has diverged."""
    plans = [_CopyPlan(source, target, name) for name in dict.fromkeys(names) or source.names()]
    return (plan.carry_out() for plan in plans)


class _CopyPlan:
    def __init__(self, source: Store, target: Store, name: str) -> None:
        self._source = source
        self._target = target
        self._name = name
        log = source.releases(name)
        bundles = source.bundles(name)
        # The log first, so that each version that it names is among those listed afterwards.
        self._number, self._current = log.current()
        self._releases = {number: log.stored(number) for number in log.numbers() if number <= self._number}
        self._versions = source.check_exists(name)
        self._digests = {version: bundles.digest(version) for version in bundles.taken()}
        self._check_versions()
        self._missing_releases()
        self._rules = self._missing_rules()

    def carry_out(self) -> Copied:
        name = self._name
        log = self._target.releases(self._name)
        bundles = self._target.bundles(self._name)
        for number, data in self._rules.items():
            if not self._target.rules_log(name).put(number, data):
                raise self._diverged("it has reward rules of its own")
        held = set(bundles.whole())
        if self._releases and not held:
            log.mark()  # or a version 1 from 0.1.0 would be live until the releases arrive
        taken = set(bundles.taken())
        for version, digest in self._digests.items():
            if version not in taken and not bundles.claim(version, digest or ""):
                self._check_versions()
        versions = [version for version in self._versions if version not in held]
        for version in versions:
            bundles.write(version, self._source.bundle(name, version))
        for version, digest in (self._current.versions if self._current else {}).items():
            try:
                self._target.open(name, version, digest)
            except BrokenBundle as error:
                raise BrokenBundle(f"no release was copied, as {self._target.root} cannot serve {error}") from None
        # The newest first, or servers would step through every version that was ever live.
        numbers = self._missing_releases()[::-1]
        for number in numbers:
            if not log.put(number, self._releases[number]):
                raise self._diverged(f"its release {number} is another")
        if self._releases:
            log.mark()
        if versions or numbers:
            self._target.notify(name)
        return Copied(name=name, versions=versions, releases=len(numbers), current=self._current)

    def _check_versions(self) -> None:
        bundles = self._target.bundles(self._name)
        for version in bundles.taken():
            if version > max(self._digests):
                raise self._diverged(f"it has a version {version} of its own")
            ours = self._digests.get(version)
            theirs = bundles.digest(version)
            if ours and theirs and ours != theirs:
                raise self._diverged(f"its version {version} is another model")

    def _missing_releases(self) -> list[int]:
        log = self._target.releases(self._name)
        numbers = log.numbers()
        for number in numbers:
            if number > self._number:
                raise self._diverged(f"it has a release {number} of its own")
            if number in self._releases and log.stored(number) != self._releases[number]:
                raise self._diverged(f"its release {number} is another, or is damaged")
        return sorted(self._releases.keys() - set(numbers))

    def _missing_rules(self) -> dict[int, bytes]:
        """Only the last entry counts, so only that is copied. Rules that were set in the target alone stay."""
        source = self._source.rules_log(self._name)
        number, ours = source.current()
        their_number, theirs = self._target.rules_log(self._name).current()
        if ours is None or (theirs and theirs.rules == ours.rules):
            return {}
        earlier = [source.read(their_number).rules] if their_number in source.numbers()[:-1] else []
        if theirs and theirs.rules not in earlier:
            raise self._diverged(f"it has reward rules of its own ({str(theirs.rules) or 'none'})")
        return {number: source.stored(number)}

    def _diverged(self, reason: str) -> DivergedStore:
        return DivergedStore(f"{self._name} in {self._target.root} has diverged from {self._source.root}: {reason}")

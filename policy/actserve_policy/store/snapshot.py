"""What a store held at one moment, which is all that a server follows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from actserve_policy.errors import ActserveError
from actserve_policy.store.releases import Release
from actserve_policy.store.store import Store


@dataclass(frozen=True)
class PolicyState:
    versions: tuple[int, ...] = ()
    origin: str | None = None
    """The digest of version 1. It changes if the policy is deleted and made again."""
    number: int = 0
    release: Release | None = None
    """The newest that has been seen, without its evidence. None if nothing is live, or that is not known."""
    problem: str = ""
    """Why the store's newest release is not known, if so."""

    @classmethod
    def read(cls, store: Store, name: str) -> "PolicyState":
        state = cls()
        try:
            state = cls(tuple(store.versions(name)))
            if not state.versions:
                return state
            state = replace(state, origin=store.bundles(name).digest(1))
            number, release = store.releases(name).current()
        except ActserveError as error:
            return replace(state, problem=str(error))
        return replace(state, number=number, release=release and release.model_copy(update={"evidence": {}}))

    @property
    def deleted(self) -> bool:
        return not self.versions and not self.problem

    def is_namesake_of(self, other: "PolicyState") -> bool:
        """Whether the name was deleted and made again between the two."""
        return bool(self.origin and other.origin and self.origin != other.origin)

    def after(self, seen: "PolicyState | None") -> "PolicyState":
        """What to follow, given what was seen before: never an older release of the same policy."""
        if seen is None or seen.release is None or self.is_namesake_of(seen):
            return self
        if self._is_newer(seen):
            return replace(self, origin=self.origin or seen.origin)
        problem = self.problem or "the store has gone back to before the newest release that was seen"
        return replace(seen, versions=self.versions or seen.versions, problem=problem)

    def _is_newer(self, seen: "PolicyState") -> bool:
        if self.release is None or seen.release is None:
            return False
        if self.number > seen.number or (self.number, self.release) == (seen.number, seen.release):
            return True
        # Once entries have been deleted by hand, a new release takes a number that was seen before.
        now = self.release.created
        then = seen.release.created
        return bool(now and then and (now, self.number) >= (then, seen.number))


@dataclass(frozen=True)
class Snapshot:
    """It can be pickled, so that one process can poll for all of a server's workers."""

    policies: Mapping[str, PolicyState] = field(default_factory=dict)
    problem: str = ""
    """Why the store cannot be read, if so. The policies are then what it last held."""

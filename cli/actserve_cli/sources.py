"""Where a command finds its policies: in a store, or behind a server."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, NamedTuple, TypeAlias

from cyclopts import Parameter

from actserve_cli.connection import Connection
from actserve_cli.options import DEFAULT_MODELS
from actserve_policy.description import PolicyInfo
from actserve_policy.errors import BrokenBundle, InvalidInput
from actserve_policy.interface import Policy
from actserve_policy.store import Store
from actserve_policy.store.releases import Canary

if TYPE_CHECKING:
    from actserve_client import Client

Local: TypeAlias = Annotated[
    str | None,
    Parameter(help="A store to use in place of a server. With neither, eval calls a server and the rest use ./models."),
]


class PolicyOverview(NamedTuple):
    """One version of a policy, with the name's other versions and its release."""

    info: PolicyInfo
    live: int | None
    versions: list[int]
    canary: Canary | None


class StoreSource:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.place = str(store.root)

    def names(self) -> list[str]:
        return self.store.names()

    def check(self) -> None:
        """A folder cannot go down."""

    def policy(self, name: str, version: int | None) -> Policy:
        return self.store.load(name, version)

    def overview(self, name: str, version: int | None) -> PolicyOverview:
        """With nothing live, a bare name shows its newest version."""
        versions = self.store.check_exists(name)
        release = self.store.current(name)
        if release is None:
            return PolicyOverview(self.store.info(name, version or versions[-1]), None, versions, None)
        info = self.store.info(name, version)
        return PolicyOverview(info, release.live if version else info.version, versions, release.canary)

    def live_names(self) -> list[str]:
        return [name for name in self.names() if not self._has_nothing_live(name)]

    def _has_nothing_live(self, name: str) -> bool:
        with contextlib.suppress(BrokenBundle):  # loading it will say why
            return self.store.current(name) is None
        return False


class ServerSource:
    def __init__(self, client: "Client", target: str) -> None:
        self._client = client
        self.place = f"the server at {target}"

    def names(self) -> list[str]:
        return [info.name for info in self._client.list_policies()]

    live_names = names

    def check(self) -> None:
        """Raises at once if the server is down, where a call would retry until its deadline."""
        self._client.is_ready()

    def policy(self, name: str, version: int | None) -> Policy:
        """Pinned, so that it stays on one version whatever is released meanwhile."""
        return self._client.policy(f"{name}@{version or self._client.describe(name).info.version}")

    def overview(self, name: str, version: int | None) -> PolicyOverview:
        status = self._client.describe(name)
        info = self.policy(name, version).info if version else status.info
        return PolicyOverview(info, status.info.version, list(status.versions), status.canary)


PolicySource: TypeAlias = StoreSource | ServerSource


@contextlib.contextmanager
def open_source(
    models: str | None, connection: Connection, *, server_by_default: bool = False
) -> Iterator[PolicySource]:
    """A flag wins over the other option's ACTSERVE_ variable. Of two variables, the server's wins."""
    store_flag = models is not None and models != os.environ.get("ACTSERVE_MODELS")
    if store_flag and connection.server not in (None, os.environ.get("ACTSERVE_SERVER")):
        raise InvalidInput("give --server or --models, not both")
    if not store_flag and (connection.server or (server_by_default and models is None)):
        with connection.connect() as client:
            yield ServerSource(client, connection.target)
    else:
        yield StoreSource(Store(models or DEFAULT_MODELS))

"""`actserve eval --wait-for`: a server sees a release a moment after the store has it."""

import time
from collections.abc import Sequence

from actserve_cli.connection import Connection
from actserve_cli.sources import StoreSource
from actserve_cli.terminal import err, one_line
from actserve_client.errors import DeadlineExceeded, Unavailable
from actserve_policy.description import PolicyInfo
from actserve_policy.errors import ActserveError, BrokenBundle, InvalidInput, NotFound
from actserve_policy.store import Store, parse_reference
from actserve_policy.wire import encode_info

_POLL_SECONDS = 0.25


def wait_for_server(connection: Connection, store: Store, references: Sequence[str], seconds: float) -> list[str]:
    """Waits until the server's live version of each bare name, or else of every policy, is the store's.

    Returns the references pinned to those versions, since another worker or replica may still be behind.
    """
    if not seconds >= 0:
        raise InvalidInput(f"--max-wait takes a number of seconds, but got {seconds}")
    deadline = time.monotonic() + seconds
    names = [name for name, version in map(parse_reference, references) if version is None]
    pinned = {}
    for name in names if references else StoreSource(store).live_names():
        announced = False
        while reason := _why_behind(connection, live := _live_info(store, name)):
            if time.monotonic() >= deadline:
                raise ActserveError(f"the server does not serve {name}@{live.version} after {seconds:g} s: {reason}")
            if not announced:
                err.print(one_line(f"waiting for the server to serve {name}@{live.version}"))
                announced = True
            time.sleep(_POLL_SECONDS)
        pinned[name] = f"{name}@{live.version}"
    return [pinned.get(reference, reference) for reference in references]


def _live_info(store: Store, name: str) -> PolicyInfo:
    store.check_exists(name)
    release = store.current(name)
    if release is None:
        raise NotFound(f"{store.root} has no live version of {name} to wait for")
    return store.manifest(name, release.live).info(name, release.live)


def _why_behind(connection: Connection, live: PolicyInfo) -> str | None:
    try:
        with connection.connect() as client:
            served = client.describe(live.name).info
    except (Unavailable, DeadlineExceeded, NotFound, BrokenBundle) as error:
        return str(error)
    if served.version != live.version:
        return f"it still serves version {served.version}, and its log may say why"
    if encode_info(served) != encode_info(live):
        return "it serves another policy of that name and number"
    return None

"""The metrics port of the commands that run as services beside a server."""

import contextlib
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server

from actserve_cli.terminal import err
from actserve_server.process.addresses import claimed


@contextlib.contextmanager
def exposed(address: str | None, registry: CollectorRegistry) -> Iterator[None]:
    """Serves /metrics at HOST:PORT, if one is given."""
    if address is None:
        yield
        return
    with claimed(address, "--metrics-address") as free:
        server, _ = start_http_server(free.port, free.host, registry)
    err.print(f"metrics are at http://{free}/metrics")
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()

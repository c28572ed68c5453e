"""The metrics port of the commands that run as services beside a server."""

import contextlib
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, make_wsgi_app

from actserve_cli.terminal import err
from actserve_server.process.addresses import claimed
from actserve_server.process.metrics_port import serving


@contextlib.contextmanager
def exposed(address: str | None, registry: CollectorRegistry) -> Iterator[None]:
    """Serves /metrics at HOST:PORT, if one is given."""
    if address is None:
        yield
        return
    with claimed(address, "--metrics-address") as free, serving(free, make_wsgi_app(registry)):
        err.print(f"metrics are at http://{free}/metrics")
        yield

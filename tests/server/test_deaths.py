"""Whatever dies in a server is started again, or takes readiness down."""

import resource
import sys
from pathlib import Path
from urllib.error import HTTPError

import pytest

from actserve_client import Client
from actserve_policy.store.snapshot import PolicyState, Snapshot
from actserve_server.process.worker import polled
from tests.server.test_connections import EVERY_PORT, connected
from tests.servers import HTTP, Server, http, wait_until

# Makes the store's thread die, in the server's own process, once the file in the variable DIE exists.
DYING = """
import os, sys
from actserve_cli.main import main
from actserve_server.process import allocator
def trim():
    if os.path.exists(os.environ["DIE"]):
        raise MemoryError
allocator.trim = trim
sys.exit(main(sys.argv[sys.argv.index("serve"):]))
"""


def is_ready(server):
    try:
        return HTTP.open(f"http://{server.metrics_address}/ready", timeout=30).status == 200
    except HTTPError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="changes another process's limit on files")
def test_a_port_whose_accept_failed_is_not_ready_until_it_is_open_again(store):
    with Server(store.root, *EVERY_PORT) as server:
        pid = server.process.pid
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        for restarts, address in enumerate((server.http_address, server.address), 1):
            with connected(server.metrics_address) as probe:
                wait_until(lambda probe=probe: accepted(pid, probe))
                resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
                with connected(address):
                    wait_until(lambda n=restarts: len(server.events("a port has stopped accepting")) == n)
                probe.sendall(b"GET /ready HTTP/1.0\r\n\r\n")
                assert probe.recv(100).split()[1] == b"503"
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
            wait_until(lambda: is_ready(server))
            assert server.metric("listener_restarts_total") == restarts
            assert http(server, "/v1/policies/p/predict", {"observation": 0})[0] == 200
            with Client(server.address) as client:
                assert client.policy("p").predict(0).action == 1


def accepted(pid, connection):
    """Until a server accepts a connection, its end has no inode."""
    port = f":{connection.getsockname()[1]:04X}"
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    return any(row[2].endswith(port) and row[9] != "0" for row in rows)


def test_a_thread_that_dies_stops_the_server_with_a_failure(store, tmp_path):
    with Server(store.root, prefix=(sys.executable, "-c", DYING), env={"DIE": str(tmp_path / "die")}) as server:
        (tmp_path / "die").touch()
        assert server.process.wait(60) == 1
        (event,) = server.events("a part of the server has died, so it stops")
        assert (event["part"], "MemoryError" in event["traceback"]) == ("store", True)
        assert server.events("stopping")


def test_a_poll_that_fails_unexpectedly_counts_as_an_outage_and_polling_goes_on():
    healthy = Snapshot({"p": PolicyState(versions=(1,))})
    outcomes = iter([healthy, None, healthy])

    class Poller:
        interval = 0

        def poll(self):
            return next(outcomes) or 1 / 0

    snapshots = polled(Poller())
    assert next(snapshots) is healthy
    assert next(snapshots) == Snapshot(healthy.policies, "ZeroDivisionError('division by zero')")
    assert next(snapshots) is healthy

"""What it costs a server to follow a large store, in a folder and on a local S3 server."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from actserve_client import Client
from actserve_policy import Store
from benchmarks.figures import report
from tests.buckets import s3_server
from tests.server.load import telltale_bundle
from tests.servers import ANY_PORT, Server, cpu_seconds, wait_until

IDLE_SECONDS, PROMOTIONS = 20, 10


def follow(label, store, policies, relay=None):
    bundle = telltale_bundle(1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: store.publish(f"p{number}", bundle), range(policies)))
    label, began = f"{label}, {policies:,} policies", time.perf_counter()
    with Server(store.root, "--metrics-address", ANY_PORT) as server, Client(server.address) as client:
        report(f"{label}, start", f"{time.perf_counter() - began:.1f} s")
        time.sleep(2)
        cpu, requests = cpu_seconds(server.process.pid), relay.requests if relay else 0
        time.sleep(IDLE_SECONDS)
        share = (cpu_seconds(server.process.pid) - cpu) / IDLE_SECONDS
        report(f"{label}, idle CPU", f"{share:.1%} of a core")
        if relay:
            report(f"{label}, requests", f"{(relay.requests - requests) / IDLE_SECONDS:.1f} a second")
        policy, delays = client.policy("p0"), []
        for _ in range(PROMOTIONS):
            store.promote("p0", version := store.publish("p0", bundle))
            began = time.perf_counter()
            wait_until(lambda version=version: policy.predict(0).version == version)
            delays.append(time.perf_counter() - began)
        report(f"{label}, promotion to first answer", f"{max(delays):.2f} s at most")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, s3_server(Path(folder)) as s3:
        os.environ |= s3.env
        for count in 1, 1000:
            follow("folder", Store(Path(folder, str(count))), count)
            follow("S3", Store(s3.new_url()), count, s3.relay)

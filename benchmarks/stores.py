"""What it costs a server to follow a large store, in a folder and on a local S3 server.

Run as `python -m benchmarks.stores [POLICIES | history]...`. The default is 1, 1000 and history.
"""

import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from actserve_client import Client
from actserve_policy import Store
from actserve_policy.store.releases import Release
from benchmarks.figures import report
from tests.bucket_proxy import BucketProxy
from tests.buckets import s3_server
from tests.server.load import telltale_bundle
from tests.servers import ANY_PORT, Server, cpu_seconds, wait_until

IDLE_SECONDS = {"folder": 20, "bucket": 130}
"""A bucket is listed once in 60 polls."""
PROMOTIONS = 10
RELEASES = 12_500
SECONDS_A_MONTH = 31 * 86_400


def publish(store, policies):
    bundle = telltale_bundle(1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: store.publish(f"p{number}", bundle), range(policies)))


def add_long_history(store):
    """As a week of following leaves it, but the one version that is kept does not load."""
    store.publish("old", telltale_bundle(1))

    def release(number):
        store.bundles("old").claim(number, "0" * 64)
        entry = Release(change="promote", live=number, previous=number - 1)
        store.releases("old").put(number, entry.model_dump_json().encode())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(release, range(2, RELEASES + 1)))
    store.blobs.delete("old/1/q_table.json")


def follow(label, store, proxy=None):
    began = time.perf_counter()
    seconds = IDLE_SECONDS["bucket" if proxy else "folder"]
    env = proxy.env if proxy else {}
    with Server(store.root, "--metrics-address", ANY_PORT, env=env) as server, Client(server.address) as client:
        report(f"{label}, start", f"{time.perf_counter() - began:.1f} s")
        time.sleep(2)
        cpu = cpu_seconds(server.process.pid)
        if proxy:
            proxy.requests.clear()
            proxy.bytes = 0
        time.sleep(seconds)
        share = (cpu_seconds(server.process.pid) - cpu) / seconds
        report(f"{label}, idle CPU", f"{share:.1%} of a core")
        if proxy:
            cost = f"${proxy.dollars() / seconds * SECONDS_A_MONTH:.2f} a month"
            report(f"{label}, idle", f"{dict(proxy.requests)} and {proxy.bytes:,} bytes in {seconds} s, {cost}")
        policy = client.policy("p0")
        delays = []
        for _ in range(PROMOTIONS):
            store.promote("p0", version := store.publish("p0", telltale_bundle(1)))
            began = time.perf_counter()
            wait_until(lambda version=version: policy.predict(0).version == version)
            delays.append(time.perf_counter() - began)
        report(f"{label}, promotion to first answer", f"{max(delays):.2f} s at most")


def main(parts):
    with tempfile.TemporaryDirectory() as folder, s3_server(Path(folder)) as s3, BucketProxy(s3) as proxy:
        os.environ |= s3.env
        for part in parts:
            local = Store(Path(folder, part))
            for label, store in ("folder", local), ("S3", Store(s3.new_url())):
                publish(store, 1 if part == "history" else int(part))
                if part == "history":
                    add_long_history(store)
                held = f"a broken policy with {RELEASES:,} releases" if part == "history" else f"{part} policies"
                follow(f"{label}, {held}", store, None if store is local else proxy)


if __name__ == "__main__":
    main(sys.argv[1:] or ["1", "1000", "history"])

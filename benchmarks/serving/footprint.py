"""Start-up time, idle CPU, and memory over many reloads and calls."""

import statistics
import time

from actserve_client import Client
from actserve_policy import Store
from benchmarks.serving import peers
from benchmarks.serving.figures import SERVICE, bundle, predict_request, report
from tests.servers import ANY_PORT, Server, cpu_seconds, resident_mb, wait_until

IDLE_SECONDS, RELOADS, CALLS = 10, 500, 1_000_000


def start_and_idle(_, models):
    starts = []
    for _ in range(5):
        began = time.perf_counter()
        with Server(models, "--metrics-address", ANY_PORT) as server, Client(server.address) as client:
            assert client.is_ready()
            starts.append(time.perf_counter() - began)
    report("seconds from start to ready", statistics.median(starts), at_most=1)
    with Server(models, "--metrics-address", ANY_PORT) as server:
        before = cpu_seconds(server.process.pid)
        time.sleep(IDLE_SECONDS)
        report("idle CPU, % of a core", (cpu_seconds(server.process.pid) - before) / IDLE_SECONDS * 100, at_most=1)


def memory(folder, models):
    """Each reload is a new version that is published, promoted and then called."""
    store, bundles, delays = Store(models), [bundle(seed) for seed in range(4)], []
    observation = [0, 0, 0.1, 0]
    with Server(models, "--metrics-address", ANY_PORT) as server, Client(server.address) as client:
        policy = client.policy("bench")

        def call(times):
            peers.calls_per_second(
                server.address, f"{SERVICE}/PredictAction", predict_request(observation), times, folder
            )

        call(10_000)
        before = resident_mb(server.process.pid)
        for reload in range(RELOADS):
            version = store.publish("bench", bundles[reload % len(bundles)])
            store.promote("bench", version)
            promoted = time.perf_counter()
            wait_until(lambda version=version: policy.predict(observation).version == version)
            delays.append(time.perf_counter() - promoted)
            call(CALLS // RELOADS)
        after = resident_mb(server.process.pid)
    report("resident MB at the start", before, at_most=130)
    report(f"resident MB after {RELOADS} reloads and {CALLS:,} calls", after, "the start", before, at_most=1.1)
    report("longest seconds from a promotion to its first answer", max(delays), at_most=2)

"""Start-up time, idle CPU, promotions, overload, and memory over many reloads and calls."""

import statistics
import time
from functools import partial

import numpy as np

from actserve_client import Client
from actserve_policy import Store
from actserve_server.settings import Settings
from benchmarks.serving import peers
from benchmarks.serving.figures import SERVICE, batch_request, bundle, predict_request, report
from tests.server.load import Load
from tests.servers import ANY_PORT, Server, cpu_seconds, resident_mb, wait_until

IDLE_SECONDS, RELOADS, CALLS = 10, 500, 1_000_000
OBSERVATION = [0, 0, 0.1, 0]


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


def promotions(_, models):
    store, delays = Store(models), []
    with Server(models) as server, Client(server.address) as client:
        policy = client.policy("bench")
        for seed in range(20):
            version = store.promote("bench", store.publish("bench", bundle(seed))).live
            promoted = time.perf_counter()
            wait_for(policy, version)
            delays.append(time.perf_counter() - promoted)
    report("longest seconds from a promotion to its first answer", max(delays), at_most=2)


def overload(folder, models):
    """Batches at ten times the in-flight limit, while another client checks the server's health."""
    with Server(models, "--metrics-address", ANY_PORT) as server, Client(server.address) as client:
        request = batch_request(np.ones((1024, 4), np.float32))
        batches = partial(peers.calls_per_second, server.address, f"{SERVICE}/PredictActionBatch", request)

        def check():
            began = time.perf_counter()
            assert client.is_ready()
            return time.perf_counter() - began, resident_mb(server.process.pid)

        before = batches(2000, folder)
        with Load(check, pause=0.05) as load:
            batches(20_000, folder, at_once=10 * Settings().max_in_flight, all_answered=False)
        after = batches(2000, folder)
        report("refusals of 20,000 calls", server.metric("calls_total", status="RESOURCE_EXHAUSTED"), at_least=1)
    waits, sizes = zip(*load.results[0], strict=True)
    report("longest seconds for a health check meanwhile", max(waits), at_most=1)
    report("most resident MB meanwhile", max(sizes), "the start", sizes[0], at_most=2)
    report("batches/s afterwards", after, "before", before, at_least=0.9)


def memory(folder, models):
    """Each reload is a new version that is published, promoted, and loaded while calls go on."""
    store, bundles = Store(models), [bundle(seed) for seed in range(4)]
    with Server(models, "--metrics-address", ANY_PORT) as server, Client(server.address) as client:
        policy = client.policy("bench")
        call = partial(peers.calls_per_second, server.address, f"{SERVICE}/PredictAction", predict_request(OBSERVATION))
        call(10_000, folder)
        before = resident_mb(server.process.pid)
        for reload in range(RELOADS):
            version = store.promote("bench", store.publish("bench", bundles[reload % len(bundles)])).live
            call(CALLS // RELOADS, folder)
            wait_for(policy, version)
        after = resident_mb(server.process.pid)
    report("resident MB at the start", before, at_most=130)
    report(f"resident MB after {RELOADS} reloads and {CALLS:,} calls", after, "the start", before, at_most=1.1)


def wait_for(policy, version):
    wait_until(lambda: policy.predict(OBSERVATION).version == version)

"""Start-up time, idle CPU, promotions, overload, and memory over many reloads and calls."""

import statistics
import time

from actserve_client import Client
from actserve_policy import Store, load
from actserve_server.settings import Settings
from benchmarks.figures import report
from benchmarks.serving import peers
from benchmarks.serving.cases import grpc_case
from benchmarks.serving.load import run
from benchmarks.serving.policies import vector_bundle
from tests.server.load import Load
from tests.servers import cpu_seconds, resident_mb, wait_until

IDLE_SECONDS = 10
RELOADS = 100
OBSERVATION = [0, 0, 0.1, 0]


def start_and_idle(_, models):
    starts = []
    for _ in range(5):
        began = time.perf_counter()
        with peers.actserve(models) as server, Client(server.address) as client:
            assert client.is_ready()
            starts.append(time.perf_counter() - began)
    report("seconds from start to ready", statistics.median(starts))
    with peers.actserve(models) as server:
        before = cpu_seconds(server.process.pid)
        time.sleep(IDLE_SECONDS)
        report("idle CPU, % of a core", (cpu_seconds(server.process.pid) - before) / IDLE_SECONDS * 100)


def promotions(_, models):
    store = Store(models)
    delays = []
    with peers.actserve(models) as server, Client(server.address) as client:
        policy = client.policy("vector")
        for seed in range(20):
            version = store.promote("vector", store.publish("vector", vector_bundle(seed))).live
            promoted = time.perf_counter()
            wait_for(policy, version)
            delays.append(time.perf_counter() - promoted)
    report("longest seconds from a promotion to its first answer", max(delays))


def overload(_, models):
    """Batches at ten times the in-flight limit, while another client checks the server's health."""
    with peers.actserve(models) as server, Client(server.address) as client:
        batches = grpc_case(load(models / "vector"), rows=1024)

        def check():
            began = time.perf_counter()
            assert client.is_ready()
            return time.perf_counter() - began, resident_mb(server.process.pid)

        before = batches.rate(server.address, 2)
        with Load(check, pause=0.05) as checks:
            _, replies = run(server.address, batches.path, batches.requests, 5, 10 * Settings().max_in_flight)
        after = batches.rate(server.address, 2)
    refused = sum(count for (_, reply), count in replies.items() if reply is None)
    report("refusals a second", refused / 5, "the answers", (replies.total() - refused) / 5)
    waits, sizes = zip(*checks.results[0], strict=True)
    report("longest seconds for a health check meanwhile", max(waits))
    report("most resident MB meanwhile", max(sizes), "the start", sizes[0])
    report("batches/s afterwards", after, "before", before)


def memory(_, models):
    """Each reload is a new version that is published, promoted, and loaded while calls go on."""
    store = Store(models)
    bundles = [vector_bundle(seed) for seed in range(4)]
    with peers.actserve(models) as server, Client(server.address) as client:
        policy = client.policy("vector")
        calls = grpc_case(load(models / "vector"))
        calls.rate(server.address)
        count = 0
        before = resident_mb(server.process.pid)
        for reload in range(RELOADS):
            version = store.promote("vector", store.publish("vector", bundles[reload % len(bundles)])).live
            count += run(server.address, calls.path, calls.requests, 0.25)[1].total()
            wait_for(policy, version)
        after = resident_mb(server.process.pid)
    report("resident MB after a second of calls", before)
    report(f"resident MB after {RELOADS} reloads and {count:,} calls", after, "the start", before)


def wait_for(policy, version):
    wait_until(lambda: policy.predict(OBSERVATION).version == version)

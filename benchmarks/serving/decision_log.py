"""What the decision log costs: the same loads on a server that keeps one, and on one that does not."""

import contextlib
import json
import secrets
import time
from datetime import UTC, datetime
from functools import partial

import pyarrow.parquet as pq

from actserve.v1 import policy_pb2 as pb
from actserve_client import Client
from actserve_client.messages import PolicyCodec
from actserve_policy import load
from benchmarks.figures import medians, report
from benchmarks.serving import peers
from benchmarks.serving.cases import SERVICE, Case, grpc_case, inference_case
from tests.bundles import random_observations
from tests.servers import resident_mb, wait_until

SECONDS = 2  # each run has the writing of a file in it
EPISODES = 100
STEPS = 10
REWARDS = "/actserve.v1.RewardService/ReportRewards"


def episodes_case(policy, *, rewards, http=False):
    """Draws with ids and keys. gRPC reports rewards 100 to a call, as the Python client would, and HTTP one."""
    name = policy.info.name
    codec = PolicyCodec(policy.info, pb.GetPolicyRequest(policy=policy.info.name))
    ids = [secrets.token_hex(12) for _ in range(EPISODES)]
    sent = []
    for step in range(STEPS):
        earned = [{"episode_id": e, "step": step, "reward": 0.5, "terminated": step == STEPS - 1} for e in ids]
        for i, seen in enumerate(random_observations(policy.info.observation_space, EPISODES, step)):
            query = policy.inputs.draw(policy.inputs.single(seen, None, False), None, step, None, ids[i])
            if http:
                body = {"observation": seen.tolist(), "episode_id": ids[i], "step": step, "episode_key": f"user-{i}"}
                sent.append((f"/v1/policies/{name}/sample", json.dumps(body).encode(), policy.act(query).actions))
                sent += [(f"/v1/policies/{name}/reward", json.dumps(earned[i]).encode(), None)] * rewards
            else:
                request = codec.write(pb.SampleActionRequest(), query, 0, f"user-{i}")
                sent.append((f"{SERVICE}/SampleAction", request.SerializeToString(), policy.act(query).actions))
        if rewards and not http:
            sent.append((REWARDS, pb.ReportRewardsRequest(policy=name, rewards=earned).SerializeToString(), None))

    def read(reply):
        return json.loads(reply)["action"] if http else pb.SampleActionResponse.FromString(reply).action.discrete

    return Case(*map(list, zip(*sent, strict=True)), read, "http" if http else "unary")


@contextlib.contextmanager
def _servers(folder, models):
    with peers.actserve(models) as off, peers.actserve(models, "--decisions", folder / "log") as on:
        yield off, on
        wait_until(lambda: not on.metric("log_queue_bytes"))
        stored = sum(pq.read_metadata(file).num_rows for file in folder.glob("log/*/decisions/*/*.parquet"))
        assert stored >= on.metric("observations_total") > 0, "an answered decision is not in the log"
        report("MB of memory", resident_mb(on.process.pid), "without a log", resident_mb(off.process.pid))


def _compare(what, off, on, case, case_on=None):
    pauses = {off: [], on: []}

    def rate(server, case):
        address = server.http_address if case.protocol == "http" else server.address
        calls = case.rate(address, SECONDS, pauses=pauses[server])
        wait_until(lambda: not server.metric("log_queue_bytes"))  # or its last file would slow the other down
        return calls

    rates = medians(off=partial(rate, off, case), on=partial(rate, on, case_on or case))
    report(f"calls/s, {what}", rates["on"], "without a log", rates["off"])
    report("  longest wait for any reply, ms", max(pauses[on]) * 1000, "without a log", max(pauses[off]) * 1000)


def calls(folder, models):
    """Single observations, 64 at a time. Without a log, no rewards can be sent."""
    vector = load(models / "vector")
    with _servers(folder, models) as (off, on):
        _compare("PredictAction", off, on, grpc_case(vector))
        _compare("a Q-table on 64 streams", off, on, grpc_case(load(models / "table"), draw=True, stream=True))
        for what, http in (("SampleAction with ids and rewards", False), ("HTTP with ids and rewards", True)):
            _compare(what, off, on, *(episodes_case(vector, rewards=given, http=http) for given in (False, True)))
        _compare("ModelInfer", off, on, inference_case(vector))


def large(folder, models):
    with _servers(folder, models) as (off, on):
        _compare("batches of 1,024", off, on, grpc_case(load(models / "vector"), rows=1024))
        _compare("84x84x4 images", off, on, grpc_case(load(models / "image")))


def loop(folder, models):
    """One Python caller's episodes, and what a SIGKILL at any moment of them loses."""
    seen = random_observations(load(models / "vector").info.observation_space, 100)

    def steps_a_second(server, rewards, seconds=SECONDS):
        with Client(server.address) as client:
            policy = client.policy("vector")
            began = time.perf_counter()
            steps = 0
            while time.perf_counter() < began + seconds:
                with policy.episode() as episode:
                    for observation in seen:
                        episode.sample(observation)
                        if rewards:
                            episode.reward(1.0, terminated=observation is seen[-1])
                steps += len(seen)
        return steps / (time.perf_counter() - began)

    with _servers(folder, models) as (off, on):
        rates = medians(off=partial(steps_a_second, off, False), on=partial(steps_a_second, on, True))
    report("steps/s of one caller, with rewards", rates["on"], "without a log", rates["off"])

    lost = []
    for i in range(8):
        with peers.actserve(models, "--decisions", folder / f"killed-{i}") as server:
            steps_a_second(server, True, 2 + i / 8)
            killed = datetime.now(UTC)
            server.kill()
        for kind in ("decisions", "rewards"):
            times = pq.read_table(folder / f"killed-{i}" / "vector" / kind, columns=["time"])["time"]
            lost.append((killed - max(times.to_pylist())).total_seconds())
    report("seconds that a SIGKILL loses, at most", max(lost))

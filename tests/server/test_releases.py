"""Versions change under a running server, and under load."""

import queue
import shutil

import grpc
import pytest
from scipy import stats

from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client import BrokenBundle, Client
from actserve_policy import Decision
from actserve_policy.store.releases import Canary, Release
from tests.server.load import Load, checked_version, telltale_bundle
from tests.servers import ANY_PORT, Server, wait_until


def episode_version(policy, key=None):
    with policy.episode(key=key) as episode:
        (version,) = {checked_version(episode.predict(0)) for _ in range(3)}
    return version


def unretried_version(stub):
    reply = stub.PredictAction(pb.PredictActionRequest(policy="p", observation={"discrete": 0}), timeout=60)
    return checked_version(Decision(reply.action.discrete, reply.version))


def release_unchecked(store, version):
    """As a copy from another machine would, which may bring a release with half of its bundle."""
    store.releases("p").append(lambda number, _: Release(change="promote", live=version, previous=number))


@pytest.mark.parametrize("swaps", [12, pytest.param(100, marks=pytest.mark.slow)])
def test_swaps_with_broken_bundles_mixed_in_fail_no_call(store, swaps):
    with Server(store.root, "--metrics-address", ANY_PORT) as server, Client(server.address, timeout=60) as client:
        policy = client.policy("p")
        good = [1]
        with (
            grpc.insecure_channel(server.address) as channel,
            policy.episode() as first,
            Load(
                lambda: unretried_version(PolicyServiceStub(channel)),
                lambda: episode_version(policy),
                lambda: checked_version(first.predict(0)),
            ) as load,
        ):
            while len(good) <= swaps:
                version = store.publish("p", telltale_bundle(store.versions("p")[-1] + 1))
                if version % 4 == 0:
                    (store.folder("p", version) / "q_table.json").write_text('{"q_values": [[')
                    release_unchecked(store, version)
                    wait_until(lambda v=version: server.metric("loads_total", version=v, result="failed"))
                    with pytest.raises(BrokenBundle, match="checksum"):
                        client.policy(f"p@{version}")
                else:
                    release_unchecked(store, version)
                    good.append(version)
                    wait_until(lambda: load.results[0][-1] == good[-1])
        assert server.metric("loaded_versions") <= 9
        assert {event["version"] % 4 for event in server.events("a version does not load")} == {0}
    unary, episodes, streamed = load.results
    assert unary == sorted(unary)
    assert set(episodes) <= set(unary) == set(good)
    assert set(streamed) == {1}


def test_a_bare_stream_keeps_its_version_even_once_that_is_deleted(store):
    requests = queue.SimpleQueue()
    with Server(store.root, "--cached-versions", 0) as server, grpc.insecure_channel(server.address) as channel:
        stub = PolicyServiceStub(channel)
        replies = stub.StreamActions(iter(requests.get, None), timeout=60)
        request = pb.PredictActionRequest(policy="p", observation={"discrete": 0})
        requests.put(pb.StreamActionsRequest(predict=request))
        assert next(replies).predict.version == 1
        store.promote("p", store.publish("p", telltale_bundle(2)))
        wait_until(lambda: stub.PredictAction(request).version == 2)
        shutil.rmtree(store.folder("p", 1))
        requests.put(pb.StreamActionsRequest(predict=request))
        requests.put(None)
        assert [reply.predict.version for reply in replies] == [1]


def test_a_canary_gets_its_share_of_episodes_and_no_other_call(store):
    store.canary("p", store.publish("p", telltale_bundle(2)), 30)
    canary = Canary(version=2, percent=30)
    with Server(store.root) as server, Client(server.address, timeout=60) as client:
        policy = client.policy("p")
        status = client.describe("p")
        assert (status.info.version, status.versions, status.canary) == (1, [1, 2], canary)
        for key in map(str, range(30)):
            expected = 2 if canary.takes("p", key) else 1
            keyed = client.policy("p", key=key)
            assert keyed.info.version == keyed.predict(0).version == keyed.sample_batch([0]).version == expected
            assert episode_version(policy, key) == expected
            assert policy.predict(0).version == episode_version(client.policy("p@1"), key) == 1
        drawn = [episode_version(policy) for _ in range(200)]
        assert stats.binomtest(drawn.count(2), 200, 0.3).pvalue > 1e-6

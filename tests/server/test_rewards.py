"""Rewards over HTTP and gRPC, as a caller in any language sends them."""

import grpc
import pytest

from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import RewardServiceStub
from tests.server.catalogue import BUNDLES
from tests.server.load import telltale_bundle
from tests.server.logged import JSON, awaited, post, rows
from tests.servers import ANY_PORT, Server, http

GOOD = {"episode_id": "e", "step": 0, "reward": 1.5}


def report(server, policy, *rewards, **options):
    with grpc.insecure_channel(server.address) as channel:
        request = pb.ReportRewardsRequest(policy=policy, rewards=rewards)
        return RewardServiceStub(channel).ReportRewards(request, 60, **options)


def test_a_reward_is_stored_with_the_observation_that_a_truncation_led_to(logging_server):
    server = logging_server
    last = {"stock": [20], "day": 3}
    server.store.publish("shop", BUNDLES["stock"])
    assert post(server, "shop/reward", episode_id="a", step=0.0, reward=0, observation=last) == (200, {})
    post(server, "shop/reward", episode_id="a", step=1, reward=-2, truncated=True, observation=last)
    wire = {"dict": {"entries": {"stock": {"array": {"values": [5]}}, "day": {"discrete": 0}}}}
    report(server, "shop", GOOD | {"terminated": True}, GOOD | {"truncated": True, "observation": wire})
    columns = "episode_id", "step", "reward", "terminated", "truncated", "observation"
    assert [[row[column] for column in columns] for row in awaited(4, server.folder, "shop", "rewards")] == [
        ["a", 0, 0, False, False, None],
        ["a", 1, -2, False, True, last],
        ["e", 0, 1.5, True, False, None],
        ["e", 0, 1.5, False, True, {"stock": [5], "day": 0}],
    ]


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "message"),
    [
        ("deep", GOOD, {"content-type": "text/plain"}, 415, "content-type: application/json"),
        ("deep", GOOD, {}, 415, "content-type: application/json"),
        ("nope", GOOD, JSON, 404, 'no policy "nope"'),
        ("..", GOOD, JSON, 404, "no policy"),
        ("deep", GOOD | {"reward": float("nan")}, JSON, 400, "reward is nan"),
        ("deep", b'{"episode_id": "e", "step": 0, "reward": 1e999}', JSON, 400, "reward is inf"),
        ("deep", GOOD | {"reward": "1.5"}, JSON, 400, "reward: Input should be a valid number"),
        ("deep", GOOD | {"reward": None}, JSON, 400, "reward is missing"),
        ("deep", GOOD | {"step": None}, JSON, 400, "step is missing"),
        ("deep", GOOD | {"step": -1}, JSON, 400, "step is -1"),
        ("deep", GOOD | {"episode_id": None}, JSON, 400, "episode_id is missing"),
        ("deep", GOOD | {"reward_id": "a\nb"}, JSON, 400, "reward_id is"),
        ("deep", GOOD | {"done": True}, JSON, 400, "done: Extra inputs"),
        ("deep", GOOD | {"truncated": True, "observation": [1]}, JSON, 400, "observation has 1 value"),
    ],
)
def test_a_bad_reward_names_its_cause(logging_server, path, body, headers, status, message):
    given, reply = http(logging_server, f"/v1/policies/{path}/reward", body, headers)
    assert given == status
    assert message in reply["error"]


def test_a_call_is_taken_whole_or_not_at_all(logging_server):
    logging_server.store.publish("whole", telltale_bundle(1))
    with pytest.raises(grpc.RpcError, match=r"rewards\[1\]: reward is missing"):
        report(logging_server, "whole", GOOD, {"episode_id": "e", "step": 1})
    with pytest.raises(grpc.RpcError, match="1001 rewards, but 1 to 1000 fit"):
        report(logging_server, "whole", *[GOOD] * 1001)
    post(logging_server, "whole/reward", episode_id="last", step=0, reward=0, durable=True)
    assert [row["episode_id"] for row in rows(logging_server.folder, "whole", "rewards")] == ["last"]


def test_a_server_without_a_log_refuses(catalogue_server):
    status, reply = post(catalogue_server, "deep/reward", **GOOD)
    assert (status, "start it with --decisions" in reply["error"]) == (409, True)


def test_rewards_and_episodes_are_counted_by_the_version_that_decided(logging_server):
    server = logging_server
    for version in (1, 2):
        server.store.publish("counted", telltale_bundle(version))
        post(server, f"counted@{version}/predict", observation=0, episode_id=f"on {version}", step=0)
    for _ in range(2):  # a retry counts once
        post(server, "counted/reward", episode_id="on 1", step=0, reward=-3, terminated=True)
    post(server, "counted/reward", episode_id="on 2", step=0, reward=2)
    post(server, "counted/reward", episode_id="elsewhere", step=0, reward=5, version=2, truncated=True)
    post(server, "counted/reward", episode_id="made up", step=0, reward=7, version=99)

    def by_version(name, **labels):
        return [server.metric(name, policy="counted", version=version, **labels) for version in (1, 2, "", 99)]

    assert by_version("rewards_total") == [1, 2, 1, 0]
    assert by_version("reward_gains_total") == [0, 7, 7, 0]
    assert by_version("reward_losses_total") == [3, 0, 0, 0]
    assert by_version("episodes_total", end="terminated") == [1, 0, 0, 0]
    assert by_version("episodes_total", end="truncated") == [0, 1, 0, 0]


def test_several_rewards_of_a_step_count_but_equal_ones_only_with_ids_of_their_own(logging_server):
    server = logging_server
    server.store.publish("several", telltale_bundle(1))
    sale = GOOD | {"reward": 5, "terminated": True}
    report(server, "several", sale, sale, sale | {"reward": -1}, sale | {"reward": -2})
    for _ in range(2):
        report(server, "several", sale | {"reward_id": "order 2"})
        post(server, "several/reward", **sale, reward_id="order 3")
    names = "rewards_total", "reward_gains_total", "reward_losses_total", "episodes_total"
    assert [server.metric(name, policy="several") for name in names] == [5, 15, 3, 1]


def test_a_reward_needs_the_token(store, tmp_path):
    options = ("--decisions", tmp_path / "log", "--http-address", ANY_PORT)
    token = "made-up-token-for-a-test"
    with Server(store.root, *options, env={"ACTSERVE_TOKEN": token}) as server:
        assert post(server, "p/reward", **GOOD)[0] == 401
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            report(server, "p", GOOD)
        report(server, "p", GOOD | {"reward": 4}, metadata=[("authorization", f"Bearer {token}")])
    assert [row["reward"] for row in rows(tmp_path / "log", "p", "rewards")] == [4]

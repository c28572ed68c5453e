"""`compare`, `promote`, `canary`, `rollback`, `list` and `show`."""

import collections
import itertools
import json
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import scipy.stats
from google.protobuf import json_format
from grpc import insecure_channel

from actserve.v1 import policy_pb2, policy_pb2_grpc
from actserve_client import Client
from actserve_policy import Store, spaces
from actserve_policy.description import Score
from tests.bundles import cliff_bundle, network_bundle, table_bundle
from tests.commands import actserve
from tests.servers import Server, wait_until


@pytest.fixture
def store(tmp_path):
    """Versions 1 to 3 score -15, -17 and -13."""
    store = Store(tmp_path / "models")
    for row in 1, 0, 2:
        store.publish("cliff", cliff_bundle(row))
    return store


def run(store, *arguments, **options):
    return actserve(*arguments, cwd=store.root.parent, **options)


def test_compare_gives_the_paired_difference_and_a_verdict(store):
    text = run(store, "compare", "cliff@3", "cliff").stdout
    assert "+2, 95% interval [+2, +2]" in text
    assert "better: cliff@3 is better than cliff@1" in text
    assert json.loads(run(store, "compare", "cliff@2", "cliff", "--json", status=3).stdout)["verdict"] == "worse"
    with Server(store.root) as server:
        done = run(store, "compare", "cliff@2", "cliff", "--margin", 2, "--server", server.address)
    assert "within margin" in done.stdout


def test_promote_refuses_a_worse_version_unless_forced_by_the_flag(store):
    assert "worse" in run(store, "promote", "cliff@2", status=3, env={"ACTSERVE_FORCE": "true"}).stdout
    assert store.load("cliff").info.version == 1
    assert "cliff@2 is live" in run(store, "promote", "cliff@2", "--force", "--reason", "far\x1b from the edge").stdout
    assert "forced; worse, -2 against cliff@1; far\\x1b from the edge" in run(store, "show", "cliff").stdout
    assert "a version is needed" in run(store, "promote", "cliff", status=2).stderr


def test_a_policy_with_no_environment_is_promoted_on_returns_from_elsewhere(store, tmp_path):
    for _ in range(2):
        store.publish("shop", table_bundle([[0, 1]]))
    assert "--returns" in run(store, "promote", "shop@2", status=2).stderr
    (tmp_path / "returns.csv").write_text("version,seed,return\n1,0,5\n1,1,9\n2,0,6\n2,1,10\n")
    run(store, "compare", "shop@1", "shop@2", "--returns", "returns.csv", status=3)
    run(store, "promote", "shop@2", "--returns", "returns.csv")
    _, release = store.releases("shop").entries()
    assert (release.live, release.evidence["comparison"]["conditions"]["returns_file"]) == (2, "returns.csv")


def test_list_and_show_say_the_same_of_a_store_and_its_server(store):
    run(store, "canary", "cliff@3", "--percent", 12.5)
    with Server(store.root) as server:
        for command in ["list"], ["show", "cliff@2"]:
            remote = run(store, *command, "--server", server.address).stdout
            assert "3 at 12.5%" in remote
            assert run(store, *command).stdout.startswith(remote)
    record = json.loads(run(store, "list", "--json").stdout)
    assert (record["name"], record["live"], record["versions"]) == ("cliff", 1, [1, 2, 3])


def test_show_says_that_a_score_is_an_estimate_through_a_server_too(store):
    store.publish("shop", table_bundle([[0, 1]], score=Score(mean_return=0.25, episodes=100, interval=(0, 0.5))))
    with Server(store.root) as server:
        assert "0.25 estimated from 100 episodes" in run(store, "show", "shop", "--server", server.address).stdout


def test_the_example_is_a_request_that_the_server_answers(store):
    space = spaces.Dict({"it's": spaces.Discrete(3), "image": spaces.Box.of(0, 255, (9, 9), "uint8")})
    store.publish("camera", network_bundle(space, needs_mask=True))
    with Server(store.root) as server, insecure_channel(server.address) as channel:
        words = shlex.split(run(store, "show", "camera", "--example", "--server", server.address).stdout)
        request = json_format.Parse(words.pop(3), policy_pb2.PredictActionRequest())
        assert policy_pb2_grpc.PolicyServiceStub(channel).PredictAction(request, timeout=30).version == 1
    assert words == ["grpcurl", "-plaintext", "-d", server.address, "actserve.v1.PolicyService/PredictAction"]


@pytest.mark.slow
def test_train_canary_promote_and_roll_back_under_load(tmp_path):
    store = Store(tmp_path / "models")
    stop = threading.Event()
    keys = itertools.count()
    train = "train", "q-learning", "CliffWalking-v1", "--name", "cliff", "--episodes", 1000
    run(store, *train)
    answered = []

    def play(policy):
        while not stop.wait(0.002):
            key = str(next(keys))
            with policy.episode(key=key) as episode:
                (version,) = {episode.predict(36).version for _ in range(10)}
            answered.append(version)

    def next_episodes(count, canary, live):
        def followed():
            status = client.describe("cliff")
            return (bool(status.canary), status.info.version) == (canary, live)

        wait_until(followed)
        start = len(answered) + len(players)  # past the episodes that began before
        wait_until(lambda: len(answered) >= start + count or any(player.done() for player in players), 120)
        return collections.Counter(answered[start : start + count])

    with Server(store.root) as server, Client(server.address, timeout=60) as client, ThreadPoolExecutor() as pool:
        players = [pool.submit(play, client.policy("cliff")) for _ in range(2)]
        try:
            with client.policy("cliff").episode() as long_episode:
                assert long_episode.predict(36).version == 1
                run(store, *train, "--seed", 2)
                assert next_episodes(20, canary=False, live=1) == {1: 20}
                run(store, "canary", "cliff@2", "--percent", 25)
                share = next_episodes(500, canary=True, live=1)
                assert scipy.stats.binomtest(share[2], 500, 0.25).pvalue > 1e-5
                assert client.policy("cliff").predict(36).version == 1  # a call with no key
                run(store, "promote", "cliff@2")
                assert next_episodes(20, canary=False, live=2)[2] >= 18
                assert long_episode.predict(36).version == 1
            assert run(store, "rollback", "cliff").stdout == "cliff@2 is withdrawn; cliff@1 is live\n"
            assert next_episodes(20, canary=False, live=1)[1] >= 18
        finally:
            stop.set()
            for player in players:
                player.result()  # raises for a failed call, or an episode with two versions
    print(f"{len(answered)} episodes, canary share {share[2] / 500}")

"""`episode.reward`, in the blocking client and the asyncio one."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

from actserve_client import AsyncClient, Client, InvalidInput, NoDecisionLog, Overloaded, Unavailable, rewards
from tests.server.catalogue import BUNDLES
from tests.server.logged import awaited, rows
from tests.servers import Server, frozen

NAME = "cliffwalking-sarsa"


def test_a_reward_and_the_end_of_an_episode_wait_for_nothing_and_closing_the_client_sends_all(logging_server):
    server = logging_server
    last = np.float32([1, 2, 3, 4])
    with Client(server.address, timeout=600) as client:
        policy = client.policy("deep")
        episode = policy.episode()
        episode.predict(last), episode.predict(last)
        with frozen(server.process.pid):
            episode.reward(np.float32(0.5), np.False_, np.True_, observation=last)
            last[:] = 0  # as an environment reuses its array
            episode.close()
            for step in range(2500):
                policy.reward("long", step, np.array([step]))
    assert server.metric("rewards_total", policy="deep") == 2501
    (row,) = awaited(1, server.folder, "deep", "rewards", episode_id=episode.id)
    assert (row["step"], row["reward"], row["truncated"], row["observation"]) == (1, 0.5, True, [1, 2, 3, 4])
    assert [row["reward"] for row in awaited(2500, server.folder, "deep", "rewards", episode_id="long")] == [
        *range(2500)
    ]


def test_the_asyncio_client_takes_a_reward_with_or_without_an_await(logging_server):
    async def play():
        async with AsyncClient(logging_server.address, timeout=60) as client:
            policy = client.policy(NAME)
            async with policy.episode(episode_id="async") as episode:
                await episode.sample(36)
                episode.reward(1)
                await episode.sample(24)
                await episode.reward(2, durable=True)
                assert len(rows(logging_server.folder, NAME, "rewards", episode_id="async")) == 2
            await policy.reward("async", 2, 3, terminated=True)

    asyncio.run(play())
    found = awaited(3, logging_server.folder, NAME, "rewards", episode_id="async")
    assert [(row["step"], row["reward"], row["terminated"]) for row in found] == [(0, 1, 0), (1, 2, 0), (2, 3, 1)]


def test_every_way_to_report_takes_a_reward_id_also_after_the_episode(logging_server, logging_client):
    logging_server.store.publish("sales", BUNDLES[NAME])
    policy = logging_client.policy("sales")
    with policy.episode() as episode:
        episode.predict(36)
        episode.reward(1, reward_id="a")
    for reward_id in ("a", "b"):
        episode.reward(1, reward_id=reward_id)
    policy.reward(episode.id, 0, 1, reward_id="c")
    policy.reward("long ago", 0, -4, version=1)
    with pytest.raises(InvalidInput, match="reward_id is 7"):
        episode.reward(1, reward_id=7)
    logging_client.flush()

    async def play():
        async with AsyncClient(logging_server.address, timeout=60) as client:
            async with client.policy("sales").episode(episode_id=episode.id) as again:
                await again.predict(36)
                again.reward(1, reward_id="d")
            again.reward(1, reward_id="e")
            await client.policy("sales").reward(episode.id, 0, 1, reward_id="f")

    asyncio.run(play())
    assert logging_server.metric("reward_gains_total", policy="sales") == 6
    assert logging_server.metric("reward_losses_total", policy="sales", version=1) == 4


def test_a_program_that_never_closes_its_client_still_sends(logging_server):
    program = f"import actserve_client as c; c.Client({logging_server.address!r}).policy('{NAME}').reward('x', 0, 9)"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
    assert awaited(1, logging_server.folder, NAME, "rewards", episode_id="x")[0]["reward"] == 9


def test_a_reward_with_no_log_to_go_to_is_an_error_wherever_the_caller_next_looks(catalogue_server, catalogue_store):
    with pytest.raises(NoDecisionLog, match="in this process"):
        catalogue_store.load(NAME).reward("e", 0, 1)
    client = Client(catalogue_server.address, timeout=60)
    policy = client.policy(NAME)
    with pytest.raises(NoDecisionLog, match="--decisions"):
        policy.reward("e", 0, 1, durable=True)
    policy.reward("e", 0, 1)
    with pytest.raises(NoDecisionLog, match="1 reward was not logged"):
        client.flush()

    def go_on():
        while True:
            policy.reward("e", 0, 1)
            policy.predict(0)

    with pytest.raises(NoDecisionLog):
        go_on()
    with pytest.raises(NoDecisionLog), client:
        policy.reward("e", 0, 1)
    with pytest.raises(InvalidInput, match="closed"):
        policy.reward("e", 0, 1)


def test_rewards_outlast_an_outage_within_a_bound_and_a_close_says_how_many_did_not(store, tmp_path, monkeypatch):
    monkeypatch.setattr(rewards, "MAX_QUEUED_BYTES", 500)
    with Server(store.root, "--decisions", tmp_path / "log") as server:
        client = Client(server.address, timeout=2)
        policy = client.policy("p")
        server.stop()
        for step in range(3):
            policy.reward("e", step, 1)
        with pytest.raises(Overloaded, match="rewards wait"):
            policy.reward("e", 3, 1)
        with pytest.raises(Unavailable):
            client.flush()
        server.start()
        assert len(awaited(3, tmp_path / "log", "p", "rewards")) == 3
        client.flush()
    policy.reward("e", 4, 1), policy.reward("e", 5, 1)
    with pytest.raises(Unavailable, match="2 rewards were not logged"):
        client.close()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((float("inf"),), "reward is inf"),
        (("1",), "reward is '1'"),
        (([1, 2],), "one finite number"),
        ((1, "no"), "terminated is 'no'"),
        ((1, False, {}), "truncated is {}"),
    ],
)
def test_a_bad_reward_is_refused_at_once(catalogue_client, arguments, message):
    with catalogue_client.policy(NAME).episode() as episode:
        with pytest.raises(InvalidInput, match="has taken none yet"):
            episode.reward(1)
        episode.predict(0)
        with pytest.raises(InvalidInput, match=message):
            episode.reward(*arguments)

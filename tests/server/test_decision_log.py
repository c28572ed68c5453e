"""What a server's decision log holds."""

import asyncio
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import numpy as np
import pytest

from actserve_client import AsyncClient, Client
from actserve_policy.actions import concatenated, unclipped_space
from actserve_policy.decisions.columns import from_column, masks_from_column
from actserve_policy.decisions.keys import LogFile
from actserve_policy.spaces import flatten, mask_size, stack, unflatten
from tests.bundles import random_observations
from tests.commands import ACTSERVE, environment
from tests.recurrent import Recurrent
from tests.server import logged
from tests.server.catalogue import BUNDLES, NAMES
from tests.server.inference import call
from tests.server.load import telltale_bundle
from tests.server.logged import awaited, post
from tests.server.test_rewards import report
from tests.servers import ANY_PORT, Server, http, wait_until


@pytest.mark.parametrize("name", NAMES)
def test_merged_calls_and_batches_are_logged_as_answered_and_can_be_replayed(logging_server, name):
    server = logging_server
    copy = f"{name}-copy"
    local = server.store.load(copy, server.store.publish(copy, BUNDLES[name]))
    space = local.info.observation_space
    actions = local.info.action_space
    seen = random_observations(space, 12)
    size = mask_size(actions)
    masks = [np.arange(size) != i % size if size else None for i in range(12)]
    epsilons = [i / 12 if local.info.epsilon else None for i in range(12)]

    async def ask():
        async with AsyncClient(server.address, timeout=60) as client:
            policy = await client.policy(copy)
            draws = [policy.sample(seen[i], masks[i], step=i, epsilon=epsilons[i]) for i in range(12)]
            ids = [f"e{i}" for i in range(12)]
            steps = range(12, 24)
            batch = policy.sample_batch(stack(space, seen), masks if size else None, episode_ids=ids, steps=steps)
            *singles, batched = await asyncio.gather(*draws, batch)
            return concatenated(actions, [stack(actions, [decision.action for decision in singles]), batched.actions])

    began = datetime.now(UTC)
    answered = asyncio.run(ask())
    awaited(24, server.folder, copy, policy=copy, version=1, digest=local.digest, sampled=True, evaluation=False)
    table = logged.table(server.folder, copy).sort_by("step")
    assert table["episode_id"].to_pylist() == [None] * 12 + [f"e{i}" for i in range(12)]
    assert table["epsilon"].to_pylist() == epsilons + [local.info.epsilon] * 12
    assert began <= min(table["time"].to_pylist()) <= datetime.now(UTC)
    np.testing.assert_equal(from_column(actions, table["action"]), answered)
    leaves = from_column(space, table["observation"])
    for leaf, given in zip(leaves, flatten(space, stack(space, seen * 2)), strict=True):
        np.testing.assert_array_equal(leaf, given)
    for i, row in enumerate(table.to_pylist()):
        observation = unflatten(space, (leaf[i] for leaf in leaves))
        again = local.sample(observation, row["mask"], seed=row["seed"], step=row["step"], epsilon=row["epsilon"])
        for ours, theirs in zip(flatten(actions, again.action), answered, strict=True):
            np.testing.assert_allclose(ours, theirs[i], atol=1e-5)
        assert (row["log_prob"], row["action_name"]) == (pytest.approx(again.log_prob, abs=1e-4), again.action_name)
        assert (row["unclipped_action"] is None) == (again.unclipped_action is None)
        if again.unclipped_action is not None:
            unclipped = from_column(unclipped_space(actions), table["unclipped_action"])
            for ours, theirs in zip(flatten(actions, again.unclipped_action), unclipped, strict=True):
                np.testing.assert_allclose(ours, theirs[i], atol=1e-5)
    if size:
        np.testing.assert_array_equal(masks_from_column(table["mask"]), masks * 2)


def test_seeded_and_unseeded_draws_in_one_file_keep_their_exact_seeds(catalogue_store, tmp_path):
    local = catalogue_store.load("clipped")
    observation = local.info.example.observation
    options = "--decisions", tmp_path, "--decisions-flush", 3600
    with Server(catalogue_store.root, *options) as server, Client(server.address, timeout=60) as client:
        policy = client.policy("clipped")
        drawn = [policy.sample(observation, seed=seed) for seed in (None, 2**62 + 1, None)]
    seeds = [row["seed"] for row in logged.rows(tmp_path, "clipped")]
    assert seeds[1] == 2**62 + 1
    for seed, decision in zip(seeds, drawn, strict=True):
        assert local.sample(observation, seed=seed).log_prob == pytest.approx(decision.log_prob)


def test_a_row_of_a_policy_with_memory_replays_alone(logging_server, logging_client):
    server = logging_server
    local = server.store.load("memory", server.store.publish("memory", Recurrent().bundle()))
    policy = logging_client.policy("memory")
    state = b""
    log_probs = []
    for step, observation in enumerate(random_observations(local.info.observation_space, 3)):
        decision = policy.sample(observation, state=state, episode_id="e", step=step)
        state = decision.state
        log_probs = [*log_probs, decision.log_prob]
    rows = awaited(3, server.folder, "memory")
    assert [row["chosen_by"] for row in rows] == ["live", "state", "state"]
    again = [local.sample(row["observation"], seed=row["seed"], step=row["step"], state=row["state"]) for row in rows]
    assert [decision.log_prob for decision in again] == pytest.approx(log_probs)


def test_the_first_step_says_that_the_draw_chose_the_version_under_which_release(logging_server, logging_client):
    server = logging_server
    store = logging_server.store
    for version in (1, 2):
        store.publish("trial", telltale_bundle(version))
    policy = logging_client.policy("trial")
    policy.predict(0, episode_id="before", step=0)
    canary = store.canary("trial", 2, 40).canary
    wait_until(lambda: logging_client.describe("trial").canary)
    for key in [*map(str, range(20)), None]:
        with policy.episode(key=key, episode_id=f"of {key}") as episode:
            episode.predict(0), episode.predict(0)
    policy.predict(0, episode_id="no key", step=0)
    logging_client.policy("trial@2", key="0").predict(0, episode_id="pinned", step=0)

    columns = "version", "chosen_by", "episode_key", "release", "live_version", "canary_version", "canary_percent"
    found = {(row["episode_id"], row["step"]): [row[c] for c in columns] for row in awaited(45, server.folder, "trial")}
    assert found["before", 0] == [1, "live", None, 1, 1, 0, 0]
    assert found["no key", 0] == [1, "live", None, 2, 1, 2, 40]
    assert found["pinned", 0] == [2, "version", "0", 2, 1, 2, 40]
    for key in [*map(str, range(20)), None]:
        version = 1 + canary.takes("trial", key or "of None")
        assert found[f"of {key}", 0] == [version, "draw", key, 2, 1, 2, 40]
        assert found[f"of {key}", 1] == [version, "stream", key, 2, 1, 2, 40]


def test_evaluation_is_marked_on_every_protocol_and_a_refused_call_is_not_logged(logging_server):
    server = logging_server
    server.store.publish("marked", BUNDLES["cliffwalking-sarsa"])
    seen = [{"name": "x", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [3]}}]
    assert post(server, "marked/predict", observation=48)[0] == 400
    with grpc.insecure_channel(server.address) as channel:
        with pytest.raises(grpc.RpcError, match="no output"):  # found only once the model has run
            call(channel, "ModelInfer", model_name="marked", inputs=seen, outputs=[{"name": "log_prob"}])
        for marked in (True, False):
            flag = {"evaluation": {"bool_param": marked}}
            call(channel, "ModelInfer", model_name="marked", inputs=seen, parameters=flag)
            post(server, "marked/predict", observation=3, evaluation=marked)
    command = [*ACTSERVE, "eval", "marked", "--server", server.address, "--episodes", "2", "--json"]
    subprocess.run(command, env=environment(), check=True, capture_output=True)
    rows = awaited(4 + 2 * 15, server.folder, "marked")
    assert [row["evaluation"] for row in rows] == [True, True, False, False] + [True] * 30


@pytest.mark.parametrize(
    "wrong",
    [
        {"episode_id": ""},
        {"episode_id": "e" * 257},
        {"episode_id": "a\nb"},
        {"reward_id": "\0"},
        {"step": None},
        {"reward": None},
        {"reward": float("inf")},
        {"reward": float("nan")},
        {"truncated": True, "observation": {"discrete": 48}},
    ],
    ids=str,
)
def test_one_wrong_reward_among_many_is_named(logging_server, wrong):
    good = {"episode_id": "e", "step": 0, "reward": 0}
    with pytest.raises(grpc.RpcError, match=r"rewards\[2\]: "):
        report(logging_server, "cliffwalking-sarsa", good, good, good | wrong, good)


def test_a_calls_rewards_are_logged_each_with_its_own_fields(logging_server):
    logging_server.store.publish("fields", BUNDLES["cliffwalking-sarsa"])
    sent = [
        {"episode_id": "a", "step": 0, "reward": 0, "reward_id": "sale"},
        {"episode_id": "b", "step": 1, "reward": -1, "truncated": True, "observation": {"discrete": 7}},
        {"episode_id": "c", "step": 2, "reward": 1e308, "terminated": True},
    ]
    report(logging_server, "fields", *sent)
    report(logging_server, "fields", sent[2], sent[2])  # whose sum is not finite
    columns = "episode_id", "step", "reward", "terminated", "truncated", "observation", "reward_id"
    assert [[row[name] for name in columns] for row in awaited(5, logging_server.folder, "fields", "rewards")] == [
        ["a", 0, 0, False, False, None, "sale"],
        ["b", 1, -1, False, True, 7, None],
        *[["c", 2, 1e308, True, False, None, None]] * 3,
    ]


def test_a_web_page_cannot_write_to_the_log_without_asking(logging_server, catalogue_server):
    path = "/v1/policies/cliffwalking-sarsa/predict"
    body = {"observation": 3}
    page = {"origin": "http://page.test", "content-type": "text/plain"}
    assert http(logging_server, path, body, page)[0] == 415
    assert http(logging_server, path, body, page | logged.JSON)[0] == 200
    assert http(logging_server, path, body)[0] == http(catalogue_server, path, body, page)[0] == 200


def test_a_share_keeps_whole_episodes_and_old_files_go(store, tmp_path):
    log = tmp_path / "log"
    now = datetime.now(UTC)
    old, young = (log / LogFile(now - timedelta(days), "w", 0, "q", "rewards").key for days in (2.01, 1.99))
    for path in old, young, (notes := old.with_name("notes.txt")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with Server(store.root, "--decisions", log, "--decisions-percent", 25, "--decisions-max-days", 2) as server:
        with Client(server.address, timeout=60) as client:
            policy = client.policy("p")
            ids = [f"e{i}" for i in range(1000)]
            policy.predict_batch([0] * 4000)
            for step in range(2):
                policy.predict_batch([0] * 1000, episode_ids=ids, steps=[step] * 1000)
                for episode in ids:
                    policy.reward(episode, step, 1)
        wait_until(lambda: server.events("deleted old files of the decision log"))
    assert [path.exists() for path in (old, young, notes)] == [False, True, True]
    named = [(row["episode_id"], row["step"]) for row in logged.rows(log, "p") if row["episode_id"]]
    assert sorted(named) == sorted((row["episode_id"], row["step"]) for row in logged.rows(log, "p", "rewards"))
    assert 200 < len({episode for episode, _ in named}) == len(named) / 2 < 300
    assert 850 < len(logged.rows(log, "p", episode_id=None)) < 1150


@pytest.mark.parametrize(("place", "message"), [("models", "a place of its own"), ("file/log", "a folder to write")])
def test_a_place_that_can_never_work_stops_the_start(store, tmp_path, place, message):
    (tmp_path / "file").touch()
    command = [*ACTSERVE, "serve", "--models", store.root, "--address", ANY_PORT, "--decisions", tmp_path / place]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pyarrow_is_loaded_only_for_a_log(logging_server, store):
    def has_pyarrow(server):
        return "pyarrow" in Path(f"/proc/{server.process.pid}/maps").read_text()

    with Server(store.root, env={"ACTSERVE_DECISIONS": ""}) as server:
        assert (has_pyarrow(logging_server), has_pyarrow(server)) == (True, False)
    subprocess.run(
        [sys.executable, "-c", "import actserve_client, sys; assert 'pyarrow' not in sys.modules"], check=True
    )

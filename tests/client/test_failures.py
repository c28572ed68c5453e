"""Deadlines, retries and restarts."""

import asyncio
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from actserve_client import AsyncClient, Client, DeadlineExceeded, Incompatible, InvalidInput, Unavailable
from actserve_policy.spaces import Box, Dict, Discrete
from tests.bundles import cliff_bundle, network_bundle
from tests.server.load import checked_version, telltale_bundle
from tests.servers import ANY_PORT, Server, free_address, frozen, wait_until


def test_a_server_that_is_down_is_named_and_not_retried_for_ever():
    address = free_address()
    with Client(address, timeout=1) as client, pytest.raises(Unavailable, match=f"no server is listening at {address}"):
        client.policy("p")


@pytest.mark.parametrize("target", ["", "localhost", "http://localhost:50051", "localhost:99999", "127.0.0.1:1,", []])
def test_a_malformed_target_is_refused(target):
    with pytest.raises(InvalidInput, match="HOST:PORT is needed"):
        Client(target)


def test_a_late_reply_is_not_taken_for_the_next_one(store):
    store.publish("cliff", cliff_bundle())
    with Server(store.root) as server, Client(server.address, timeout=1.5) as client:
        policy = client.policy("cliff")
        with policy.episode() as episode:
            episode.predict(36)
            with frozen(server.process.pid):
                for caller in (policy, episode):
                    with pytest.raises(DeadlineExceeded, match=server.address):
                        caller.predict(36)
            assert episode.predict(12).action_name == "Right"


def test_a_late_reply_is_not_taken_for_the_next_one_after_a_cancelled_await(store):
    store.publish("cliff", cliff_bundle())

    async def main(server):
        async with AsyncClient(server.address, timeout=1.5) as client, client.policy("cliff").episode() as episode:
            for patience, error in ((0.1, TimeoutError), (60, DeadlineExceeded)):
                await episode.predict(36)
                with frozen(server.process.pid), pytest.raises(error):
                    await asyncio.wait_for(episode.predict(36), patience)
                assert (await episode.predict(12)).action_name == "Right"

    with Server(store.root) as server:
        asyncio.run(main(server))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_calls_ride_out_a_restart_and_episodes_keep_their_version_and_step(store, number):
    store.publish("p", telltale_bundle(2))
    expected = [store.load("p", 1).sample(0, seed=5, step=step, epsilon=1) for step in range(6)]

    async def main(server, client, threads):
        async with AsyncClient(server.address, timeout=60) as twin, twin.policy("p").episode(seed=5) as streamed:
            policy = client.policy("p")
            with policy.episode(seed=5) as episode:
                assert episode.sample(0, epsilon=1) == await streamed.sample(0, epsilon=1) == expected[0]
                server.stop(number)
                store.promote("p", 2)
                unary = threads.submit(policy.predict, 0)
                rest = threads.submit(lambda: [episode.sample(0, epsilon=1) for _ in expected[1:]])
                started = threads.submit(server.start)
                assert [await streamed.sample(0, epsilon=1) for _ in expected[1:]] == rest.result() == expected[1:]
                assert checked_version(unary.result()) == 2
                started.result()

    with Server(store.root) as server, Client(server.address, timeout=60) as client, ThreadPoolExecutor(3) as threads:
        asyncio.run(main(server, client, threads))


def test_a_script_that_closes_nothing_exits_quietly_and_needs_no_runtime(catalogue_server):
    script = f"""
import sys
import threading
from actserve_client import Client
episode = Client({catalogue_server.address!r}).policy("cliffwalking-sarsa").episode()
print(episode.predict(36).action_name, {{"torch", "gymnasium", "onnxruntime"}} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, "Up set()\n", "")


def test_an_episode_goes_on_after_ctrl_c_during_a_step(store):
    store.publish("cliff", cliff_bundle())
    with Server(store.root) as server, Client(server.address, timeout=60) as client:
        episode = client.policy("cliff").episode()
        episode.predict(36)
        before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
        with frozen(server.process.pid), pytest.raises(KeyboardInterrupt):  # noqa: PT012
            threading.Timer(0.5, signal.raise_signal, [signal.SIGUSR1]).start()
            episode.predict(36)
        signal.signal(signal.SIGUSR1, before)
        assert episode.predict(12).action_name == "Right"


def test_a_dropped_episode_frees_its_stream_and_threads(store):
    options = "--max-streams", 5, "--metrics-address", ANY_PORT
    with Server(store.root, *options) as server, Client(server.address, timeout=60) as client:
        policy = client.policy("p")
        threads = threading.active_count()
        assert [policy.episode().predict(0).action for _ in range(30)] == [1] * 30
        wait_until(lambda: server.metric("open_streams") == 0 and threading.active_count() <= threads)


def test_a_policy_that_is_made_again_with_other_actions_is_an_error_and_no_wrong_action(store):
    def bundle(space, output, *row):
        return network_bundle(Box.of(0, 1, [1]), space, output, hidden=(), weights=[[row]])

    remakes = [
        bundle(Discrete(2), "logits", 0, 1),
        bundle(Discrete(3), "logits", 0, 0, 1),
        bundle(Box.of(0, 1, [1]), "action", 1),
        bundle(Box.of(0, 9, [1]), "action", 5),
        bundle(Box.of(0, 9, [2]), "action", 1, 1),
        bundle(Dict({"a": Discrete(2)}), "logits", 0, 1),
        bundle(Dict({"b": Discrete(2)}), "logits", 0, 1),
        bundle(Discrete(2), "logits", 1, 0),
    ]
    store.publish("q", remakes[0])
    with Server(store.root) as server, Client(server.address, timeout=60) as client:
        for remake in remakes[1:]:
            policy = client.policy("q")
            space = remake.manifest.action_space
            shutil.rmtree(store.root / "q")
            wait_until(lambda: "q" not in [info.name for info in client.list_policies()])
            store.publish("q", remake)
            assert client.policy("q").info.action_space == space
            for call, argument in (
                (policy.predict, [1]),
                (policy.episode().predict, [1]),
                (policy.predict_batch, [[1]]),
            ):
                with pytest.raises(Incompatible, match="made again with other actions"):
                    call(argument)

"""Policies with memory behind real servers, on every protocol."""

import asyncio
import base64
import contextlib
import json
import shutil
import struct
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf.json_format import Parse

from actserve.v1 import open_inference_pb2 as oip
from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client import AsyncClient, Client, InvalidInput, NotFound
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.scoring import evaluate
from actserve_policy import Store, spaces
from actserve_policy.wire import read_tensor, read_value, write_value
from tests.bundles import FOUR_FLOATS, network_bundle, random_observations
from tests.commands import actserve
from tests.programs import require
from tests.recurrent import Recurrent, balancer
from tests.server.inference import PEERS, call
from tests.servers import ANY_PORT, Server, http, wait_until

ACTIONS = spaces.Box.of(-9, 9, [2])
IMAGES = spaces.Box.of(0, 255, [84, 84, 1], np.uint8)
MODELS = {version: Recurrent(action_space=ACTIONS, output="gaussian", seed=version) for version in (1, 2)}
X = [0.1, 0.2, 0.3, 0.4]


def publish(models):
    """Version 1 of "maze" is live."""
    store = Store(models)
    for model in MODELS.values():
        store.publish("maze", model.bundle())
    return store


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = publish(tmp_path_factory.mktemp("memory"))
    store.publish("plain", network_bundle(action_space=ACTIONS, output="gaussian"))
    store.publish("pixels", Recurrent(IMAGES).bundle())
    store.publish("pole", balancer().bundle())
    return store


@pytest.fixture(scope="module")
def server(store):
    with Server(store.root, "--http-address", ANY_PORT, "--max-message-mib", 1) as server:
        yield server
        assert '"level": "error"' not in server.log()


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


def assert_trained(actions, observations, version=1):
    """Within the bundle's tolerance, at every step."""
    trained = MODELS[version].play(observations)["mean"]
    allowed = MODELS[version].bundle().manifest.tolerance * (1 + np.abs(trained).max(axis=1, keepdims=True))
    assert np.shape(actions) == trained.shape
    assert (np.abs(actions - trained) <= allowed).all()


class Refused(Exception):
    pass


class Protocols:
    """Each takes one step, as a caller with no client of ours would, and gives the action, version and state."""

    def __init__(self, server, channel):
        self._server = server
        self._channel = channel
        self._stub = PolicyServiceStub(channel)

    def _single(self, send, name, observation, state, version):
        value = {"array": {"values": observation}}
        reply = send(pb.PredictActionRequest(policy=name, version=version, observation=value, state=state))
        return read_value(reply.action, ACTIONS, ""), reply.version, reply.state if reply.HasField("state") else None

    def unary(self, *step):
        return self._single(self._stub.PredictAction, *step)

    def stream(self, *step):
        def send(request):
            (reply,) = self._stub.StreamActions(iter([pb.StreamActionsRequest(predict=request)]))
            if reply.HasField("error"):
                (code,) = (code for code in grpc.StatusCode if code.value[0] == reply.error.code)
                raise Refused(f"{code.name}: {reply.error.message}")
            return reply.predict

        return self._single(send, *step)

    def batch(self, name, observation, state, version):
        """Here and below, the episode is the second row, after one that starts."""
        request = pb.PredictActionBatchRequest(
            policy=name, version=version, states=[] if state is None else [b"", state]
        )
        write_value(request.observations, FOUR_FLOATS, iter([np.array([X, observation])]), batch=True)
        reply = self._stub.PredictActionBatch(request)
        return read_tensor(reply.actions, "")[1], reply.version, reply.states[1] if reply.states else None

    def http(self, name, observation, state, version):
        text = None if state is None else base64.b64encode(state).decode()
        body = {"observation": observation, "version": version, "state": text}
        status, reply = http(self._server, f"/v1/policies/{name}/predict", body)
        if status != 200:
            raise Refused(f"{ {400: 'INVALID_ARGUMENT', 404: 'NOT_FOUND'}[status] }: {reply['error']}")
        state = base64.b64decode(reply["state"], validate=True) if "state" in reply else None
        return reply["action"], reply["version"], state

    def typed(self, name, observation, state, version):
        inputs = [{"name": "observation", "datatype": "FP32", "shape": [2, 4]}]
        inputs[0]["contents"] = {"fp32_contents": X + observation}
        if state is not None:
            inputs.append(
                {"name": "state", "datatype": "BYTES", "shape": [2], "contents": {"bytes_contents": [b"", state]}}
            )
        reply = call(self._channel, "ModelInfer", model_name=name, model_version=str(version), inputs=inputs)
        outputs = {output.name: output.contents for output in reply.outputs}
        state = outputs["state"].bytes_contents[1] if "state" in outputs else None
        return outputs["action"].fp32_contents[2:], int(reply.model_version), state

    def raw(self, name, observation, state, version):
        inputs = [{"name": "observation", "datatype": "FP32", "shape": [2, 4]}]
        raws = [np.float32(X + observation).tobytes()]
        if state is not None:
            inputs.append({"name": "state", "datatype": "BYTES", "shape": [2, 1]})
            raws.append(struct.pack("<II", 0, len(state)) + state)
        model = {"model_name": name, "model_version": str(version)}
        reply = call(self._channel, "ModelInfer", **model, inputs=inputs, raw_input_contents=raws)
        action, *states = reply.raw_output_contents
        state = states[0][len(states[0]) // 2 + 4 :] if states else None
        return np.frombuffer(action, np.float32)[2:], int(reply.model_version), state


@pytest.fixture(params=["unary", "stream", "batch", "http", "typed", "raw"])
def step(request, server, channel):
    def step(name, observation, state, version=0):
        try:
            return getattr(Protocols(server, channel), request.param)(name, observation, state, version)
        except grpc.RpcError as error:
            raise Refused(f"{error.code().name}: {error.details()}") from None

    return step


def test_a_state_carries_an_episode_and_pins_its_version(step):
    observations = np.array(random_observations(FOUR_FLOATS, 20)).tolist()
    actions = []
    state = b""
    for observation in observations:
        action, version, state = step("maze", observation, state, 0 if state else 2)
        assert version == 2
        actions.append(action)
    assert_trained(actions, np.float32(observations), version=2)
    assert step("maze", X, b"")[1] == 1


def test_a_state_that_is_missing_damaged_or_another_models_is_refused(step, store):
    state = step("maze", X, b"")[2]
    policy = store.load("maze")
    rows, started, memory = policy.states.decode([state], True)

    def flipped(place):
        return state[:place] + bytes([state[place] ^ 2]) + state[place + 1 :]

    def of(model, version):
        return model.bundle().open("maze", version).predict(X, state=b"").state

    for name, given, version, problem in [
        ("maze", None, 0, "INVALID_ARGUMENT: .* missing, but maze@1 has memory"),
        ("maze", flipped(40), 0, "INVALID_ARGUMENT: .* does not match its checksum"),
        ("maze", flipped(4), 0, "INVALID_ARGUMENT: .* is damaged"),  # in the version, which must not then be looked for
        ("maze", state[:-2], 0, "INVALID_ARGUMENT: .* has 72 bytes"),
        ("maze", policy.states.encode([rows, started, memory * np.nan], 1)[0], 0, "INVALID_ARGUMENT: .* no finite"),
        ("maze", state, 2, "INVALID_ARGUMENT: .* is from version 1, but maze@2 was chosen"),
        ("maze", of(MODELS[2], 1), 0, "INVALID_ARGUMENT: .* from another model than maze@1"),
        ("maze", of(MODELS[2], 7), 0, "NOT_FOUND: the model that gave this state is gone.* no version 7"),
        ("plain", state, 0, "INVALID_ARGUMENT: .* plain@1 has no memory"),
    ]:
        with pytest.raises(Refused, match=problem):
            step(name, X, given, version)
    assert step("maze", X, state, 1)[1] == 1


def test_a_policy_without_memory_gives_a_state_only_for_an_empty_one(step):
    without = step("plain", X, None)
    empty = step("plain", X, b"")
    assert (without[2], empty[2]) == (None, b"")
    assert list(without[0]) == list(empty[0])


def test_both_clients_give_what_the_policy_gives_in_process(server, store):
    local = store.load("maze")
    state = local.predict(X, state=b"").state
    calls = {
        "predict": ([X], {"state": state}),
        "sample": ([X], {"state": state, "seed": 1}),
        "predict_batch": ([[X, X]], {"states": [state, b""]}),
        "sample_batch": ([[X, X]], {"states": (b"", state), "seeds": [1, 2]}),
    }

    def plain(decided):
        one = hasattr(decided, "action")
        return (decided.action.tolist(), decided.state) if one else (decided.actions.tolist(), decided.states)

    async def awaited():
        async with AsyncClient(server.address, timeout=60) as client:
            policy = client.policy("maze")
            return [plain(await getattr(policy, name)(*args, **options)) for name, (args, options) in calls.items()]

    def blocking(policy):
        return [plain(getattr(policy, name)(*args, **options)) for name, (args, options) in calls.items()]

    with Client(server.address, timeout=60) as client:
        assert client.policy("maze").info.state == local.info.state
        assert blocking(client.policy("maze")) == asyncio.run(awaited()) == blocking(local)
        other = client.policy("maze@2").predict(X, state=b"").state
        with pytest.raises(InvalidInput, match=r"states\[1\] is from version 2, but maze@1"):
            client.policy("maze").predict_batch([X, X], states=[state, other])


@pytest.mark.slow
def test_long_episodes_go_on_beside_others_through_a_release_a_restart_and_a_failover(tmp_path):
    store = publish(tmp_path)
    options = ("--metrics-address", ANY_PORT)
    episodes = [random_observations(FOUR_FLOATS, 1000, seed) for seed in range(4)]
    actions = [[] for _ in episodes]

    async def streamed(policy, row):
        async with policy.episode() as episode:
            for observation in episodes[row]:
                actions[row].append((await episode.predict(observation)).action)

    async def unary(policy, row):
        state = b""
        for observation in episodes[row]:
            decision = await policy.predict(observation, state=state)
            state = decision.state
            actions[row].append(decision.action)
            if len(actions[row]) % 50 == 0:  # a neighbour in the merged batch, which must cost the others nothing
                with pytest.raises(InvalidInput, match="damaged"):
                    await policy.predict(observation, state=state[:30] + bytes(8) + state[38:])

    def merged(server):
        return server.metric("merged_calls_sum") > server.metric("merged_calls_count")

    async def disturb(first, second):
        """The episodes stand still meanwhile, with calls in flight, so none can end before all this has happened."""

        async def reach(steps):
            while max(map(len, actions)) < steps:
                await asyncio.sleep(0.001)

        await reach(200)
        store.promote("maze", 2)
        wait_until(lambda: first.metric("serving_workers", version=2))
        await reach(400)
        assert merged(first)
        assert first.stop() == 0
        first.start()
        await reach(600)
        second.start()
        first.kill()

    async def main(first, second):
        async with AsyncClient([first.address, second.address], timeout=60) as client:
            policy = client.policy("maze")
            players = (play(policy, row) for row, play in enumerate([streamed, streamed, unary, unary]))
            await asyncio.gather(disturb(first, second), *players)
            assert (await policy.predict(X, state=b"")).version == 2

    with Server(store.root, *options) as first, Server(store.root, *options) as second:
        second.stop()
        asyncio.run(main(first, second))
        assert second.metric("observations_total", version=1) >= 4 * 390
    for played, observations in zip(actions, episodes, strict=True):
        assert_trained(played, observations)


def test_a_blocking_episode_keeps_its_state_through_a_restart_but_not_once_its_model_is_gone(tmp_path):
    store = publish(tmp_path)
    observations = random_observations(FOUR_FLOATS, 6)
    with Server(store.root) as server, Client(server.address, timeout=60) as client:
        with client.policy("maze").episode() as episode:
            decisions = [episode.predict(observation) for observation in observations[:3]]
            with pytest.raises(InvalidInput, match="epsilon"):
                episode.sample(X, epsilon=0.5)
            store.promote("maze", 2)
            server.kill()
            server.start()
            decisions += [episode.predict(observation) for observation in observations[3:]]
        assert_trained([decision.action for decision in decisions], observations)
        shutil.rmtree(tmp_path / "maze" / "1")

        def refused():
            with contextlib.suppress(NotFound):
                return not client.policy("maze").predict(X, state=decisions[-1].state)
            return True

        wait_until(refused)


def test_evaluation_against_a_server_gives_the_returns_of_one_in_process(server, store):
    with Client(server.address, timeout=60) as client:
        remote, local = (
            evaluate(policy, EnvMaker("CartPole-v1"), range(10), concurrency=4).returns.tolist()
            for policy in (client.policy("pole"), store.load("pole"))
        )
    assert remote == local
    assert len(set(local)) > 5


def test_a_batch_has_no_more_rows_than_the_next_request_could_bring_states_for(server):
    with Client(server.address, timeout=60) as client:
        policy = client.policy("pixels")
        images = np.zeros((148, *IMAGES.shape), np.uint8)
        assert sum(map(len, policy.predict_batch(images[:147], states=[b""] * 147).states)) <= 2**20
        with pytest.raises(InvalidInput, match="148 rows, but this server takes 147"):
            policy.predict_batch(images, states=[b""] * 148)


def test_http_names_a_state_that_is_no_base64(server):
    for state in "not base64!", 7:
        status, reply = http(server, "/v1/policies/maze/sample", {"observation": X, "state": state})
        assert (status, reply["error"][:29]) == (400, "the body does not fit: state:")


@pytest.mark.parametrize(
    ("tensor", "raw", "problem"),
    [
        ({"datatype": "UINT8", "shape": [1]}, b"\0", "BYTES of shape"),
        ({"datatype": "BYTES", "shape": [2**40]}, bytes(8), "BYTES of shape"),
        ({"datatype": "BYTES", "shape": [1]}, b"\x09\0\0\0short", "not the 1 elements"),
        ({"datatype": "BYTES", "shape": [1]}, bytes(8), "not the 1 elements"),
        ({"datatype": "BYTES", "shape": [2]}, bytes(8), "a list of 1 is needed"),
    ],
)
def test_open_inference_names_a_misshapen_state(channel, tensor, raw, problem):
    inputs = [{"name": "observation", "datatype": "FP32", "shape": [1, 4]}, {"name": "state"} | tensor]
    with pytest.raises(grpc.RpcError, match=f"(?s)INVALID_ARGUMENT.*{problem}"):
        call(channel, "ModelInfer", model_name="maze", inputs=inputs, raw_input_contents=[bytes(16), raw])


def test_open_inference_metadata_has_the_state(channel):
    described = call(channel, "ModelMetadata", name="maze")
    state = oip.ModelMetadataResponse.TensorMetadata(name="state", datatype="BYTES", shape=[-1])
    assert described.inputs[1:] == described.outputs[1:] == [state]


@pytest.mark.parametrize("peer", ["tritonclient", "kserve"])
def test_an_unmodified_open_inference_client_plays_episodes(server, peer):
    require(PEERS.exists(), f"{peer} (make tools)")
    steps = np.random.default_rng(0).normal(size=(5, 2, 4)).astype(np.float32)
    command = [PEERS, "-P", Path(__file__).with_name("peer_states.py"), peer, server.address]
    done = subprocess.run(command, input=json.dumps(steps.tolist()), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    actions = np.array([json.loads(line) for line in done.stdout.splitlines()[-5:]])
    for row in range(2):
        assert_trained(actions[:, row], steps[:, row])


def test_show_names_the_state_and_its_example_starts_an_episode(server, channel):
    assert "memory (float32, shape [8])" in " ".join(
        actserve("show", "maze", "--server", server.address).stdout.split()
    )
    example = actserve("show", "maze", "--server", server.address, "--example", "--json").stdout
    assert PolicyServiceStub(channel).PredictAction(Parse(example, pb.PredictActionRequest())).state

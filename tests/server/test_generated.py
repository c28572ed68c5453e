"""Generated requests and damaged manifests: a refusal that explains itself, never INTERNAL, a crash or a hang."""

import itertools
import json
import shutil

import grpc
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import given, settings
from hypothesis import strategies as st

from actserve.v1 import open_inference_pb2 as oip
from actserve.v1 import policy_pb2 as pb
from actserve_policy import Store
from actserve_policy.spaces import leaves, stack
from actserve_policy.wire import write_value
from tests.server.catalogue import EXAMPLES, NAMES
from tests.server.logged import post
from tests.server.seeding import seeded
from tests.servers import ANY_PORT, Server, http

EXPLAINED = {grpc.StatusCode[name] for name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION")}
WORDS = [*NAMES, "1", "observation", "mask", "seed", "step", "sample", "epsilon", "action", "value", "stock", "day"]
WORDS += ["FP16", "FP32", "INT8", "INT64", "UINT64", "BOOL"]
TEXT = st.sampled_from(WORDS) | st.text(max_size=4)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=6,
)
SCALARS = {
    Field.CPPTYPE_BOOL: st.booleans(),
    Field.CPPTYPE_DOUBLE: st.floats(),
    Field.CPPTYPE_FLOAT: st.floats(width=32),
    Field.CPPTYPE_ENUM: st.integers(0, 14),
    Field.CPPTYPE_INT32: st.integers(-3, 5) | st.integers(-(2**31), 2**31 - 1),
    Field.CPPTYPE_INT64: st.integers(-3, 5) | st.integers(-(2**63), 2**63 - 1),
    Field.CPPTYPE_UINT32: st.integers(0, 5) | st.integers(0, 2**32 - 1),
    Field.CPPTYPE_UINT64: st.integers(0, 2**64 - 1),
    Field.CPPTYPE_STRING: TEXT,
}


def change(draw, message):
    """Sets one field somewhere inside a message, more likely beside those that are set."""
    field = draw(st.sampled_from([field for field, _ in message.ListFields()] * 2 + list(message.DESCRIPTOR.fields)))
    held = getattr(message, field.name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        change(draw, held[draw(st.sampled_from([*sorted(held), "sample", "epsilon", "episode_key"]))])
    elif field.message_type and field.is_repeated:
        index = draw(st.integers(0, len(held)))
        change(draw, held[index] if index < len(held) else held.add())
    elif field.message_type:
        change(draw, held)
    elif field.is_repeated:
        size = draw(st.just(len(held)) | st.integers(0, 5))
        held[:] = [
            draw(st.binary(max_size=16) if field.type == Field.TYPE_BYTES else SCALARS[field.cpp_type])
            for _ in range(size)
        ]
    elif field.type == Field.TYPE_BYTES:
        setattr(message, field.name, draw(st.binary(min_size=len(held), max_size=len(held)) | st.binary()))
    else:
        setattr(message, field.name, draw(SCALARS[field.cpp_type]))


def good_requests(policy):
    info = policy.info
    space = info.observation_space
    name = info.name
    parts = policy.inputs.observations(stack(space, [info.example.observation]))
    for method in ("PredictAction", "SampleAction", "PredictActionBatch", "SampleActionBatch"):
        request = getattr(pb, f"{method}Request")(policy=name)
        batch = "Batch" in method
        write_value(request.observations if batch else request.observation, space, iter(parts), batch=batch)
        yield f"/actserve.v1.PolicyService/{method}", request
    request = oip.ModelInferRequest(model_name=name)
    for (path, _), part in zip(leaves(space), parts, strict=True):
        request.inputs.add(name=path, datatype="FP64", shape=part.shape, contents={"fp64_contents": part.ravel()})
    yield "/inference.GRPCInferenceService/ModelInfer", request


def test_changed_requests(channel, catalogue_store):
    requests = [pair for name in NAMES for pair in good_requests(catalogue_store.load(name))]
    codes = set()

    @settings(seeded, max_examples=400)
    @given(st.data())
    def check(data):
        path, good = requests[data.draw(st.integers(0, len(requests) - 1))]
        request = type(good).FromString(good.SerializeToString())
        for _ in range(data.draw(st.integers(1, 3))):
            change(data.draw, request)
        reply = channel.unary_unary(path).future(request.SerializeToString(), timeout=60)
        assert reply.code() in EXPLAINED, request
        codes.add(reply.code())

    check()
    assert len(codes) == 3


@settings(seeded, max_examples=200)
@given(st.sampled_from(["PredictAction", "SampleActionBatch", "StreamActions", "GetPolicy"]), st.binary(max_size=30))
def test_random_bytes(channel, method, data):
    assert channel.unary_unary(f"/actserve.v1.PolicyService/{method}").future(data, timeout=60).code() in EXPLAINED


@settings(seeded, max_examples=400)
@given(
    st.sampled_from(NAMES),
    st.sampled_from(["observation", "mask", "seed", "step", "epsilon", "version", "episode_id"]),
    JSON,
)
def test_changed_json(catalogue_server, name, field, value):
    example = EXAMPLES[name]
    assert http(catalogue_server, f"/v1/policies/{name}/sample", example | {field: value})[0] in (200, 400, 404)


@settings(seeded, max_examples=200)
@given(st.sampled_from(NAMES), st.sampled_from(["episode_id", "step", "reward", "observation", "version"]), JSON)
def test_changed_rewards(logging_server, name, field, value):
    """The fixture checks that each one that was taken could also be written."""
    good = {"episode_id": "e", "step": 0, "reward": 1, "truncated": True, "observation": EXAMPLES[name]["observation"]}
    assert post(logging_server, f"{name}/reward", **good | {field: value})[0] in (200, 400)


def test_damaged_manifests(catalogue_store, tmp_path):
    store = Store(tmp_path)
    count = itertools.count()

    @settings(seeded, max_examples=250)
    @given(st.sampled_from(NAMES), st.data())
    def check(name, data):
        manifest = parent = json.loads((catalogue_store.folder(name, 1) / "manifest.json").read_text())
        while True:
            key = data.draw(st.sampled_from(sorted(parent) if isinstance(parent, dict) else range(len(parent))))
            if not (isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 3))):
                break
            parent = parent[key]
        parent[key] = data.draw(JSON)
        damaged = f"damaged{next(count)}"
        folder = shutil.copytree(catalogue_store.folder(name, 1), store.root / damaged / "1")
        (folder / "manifest.json").write_text(json.dumps(manifest))
        status, reply = http(server, f"/v1/policies/{damaged}@1/sample", EXAMPLES[name] | {"details": True})
        assert status in (200, 400, 409), reply
        shutil.rmtree(folder.parent)

    with Server(store.root, "--http-address", ANY_PORT, "--metrics-address", ANY_PORT) as server:
        check()
        assert server.metric("loads_total", result="failed") > 100
        assert "Traceback" not in server.log()

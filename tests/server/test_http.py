import numpy as np
import pytest

from actserve_policy.spaces import plain
from tests.bundles import random_observations
from tests.server.catalogue import NAMES
from tests.servers import http


def test_plain_json_in_and_out(catalogue_server, catalogue_store):
    body = {"observation": {"stock": [20], "day": 3}, "mask": [1, 0, 1]}
    action = catalogue_store.load("stock").predict(**body).action
    assert http(catalogue_server, "/v1/policies/stock/predict", body) == (200, {"action": action, "version": 1})


def test_a_body_saved_with_a_byte_order_mark_reads_the_same(catalogue_server):
    body = '{\r\n"observation": 12\r\n}\r\n'.encode("utf-8-sig")
    assert http(catalogue_server, "/v1/policies/cliffwalking-sarsa/predict", body)[1]["action"] == 1


@pytest.mark.parametrize("name", NAMES)
def test_every_space_answers_as_in_process(catalogue_server, catalogue_store, name):
    local = catalogue_store.load(name)
    space = local.info.observation_space
    body = {"observation": plain(space, *random_observations(space, 1)), "mask": local.info.example.mask}
    draw = {"seed": 2**64 - 1, "step": 3, "details": True}
    _, greedy = http(catalogue_server, f"/v1/policies/{name}@1/predict", body)
    _, drawn = http(catalogue_server, f"/v1/policies/{name}/sample", body | draw)
    expected = local.sample(**body, **draw)
    assert greedy["action"] == np.asarray(local.predict(**body).action).tolist()
    assert drawn["action"] == np.asarray(expected.action).tolist()
    assert (drawn.get("log_prob"), drawn.get("value")) == (expected.log_prob, expected.details.value)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("nope/predict", {"observation": 0}, 404, 'no policy "nope"'),
        ("deep/predict", {"observation": [0] * 4, "version": 5}, 404, "no version 5"),
        ("deep/predict", {}, 400, "observation is missing"),
        ("deep/predict", {"observation": [0] * 4, "masks": [1]}, 400, "masks: Extra inputs are not permitted"),
        ("deep/predict", {"observation": ["0"] * 4}, 400, "numbers"),
        ("deep/predict", b'{"observation": [NaN, 0, 0, 0]}', 400, "observation[0] is nan"),
        ("deep/predict", b"{", 400, "Invalid JSON"),
        ("deep/predict", b'{"observation": ' + b"[" * 100_000, 400, "recursion limit"),
        ("deep/predict", b" " * (2**22 + 1), 413, "4 MiB"),
        ("deep/sample", {"observation": [0] * 4, "seed": -1}, 400, "seed is -1"),
        ("deep/act", {}, 404, "/predict and /sample"),
        ("deep/predict", None, 405, "POST"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_json_that_names_its_cause(catalogue_server, path, body, status, message):
    given, reply = http(catalogue_server, f"/v1/policies/{path}", body)
    assert given == status
    assert message in reply["error"]


def test_policies_describe_themselves(catalogue_server):
    assert [info["name"] for info in http(catalogue_server, "/v1/policies")[1]["policies"]] == NAMES
    _, described = http(catalogue_server, "/v1/policies/cartpole-a2c")
    assert described["versions"] == [1]
    assert described["policy"]["observation_space"]["box"]["high"][1] == "Infinity"

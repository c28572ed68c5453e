import gzip
import json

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


def test_whole_numbers_may_have_a_point_and_what_is_unset_may_be_null(catalogue_server):
    path = "/v1/policies/cliffwalking-sarsa"
    whole = {"observation": 36, "version": 1, "seed": 7, "step": 3, "epsilon": 1}
    status, expected = http(catalogue_server, f"{path}/sample", whole)
    assert status == 200
    assert http(catalogue_server, f"{path}/sample", {name: float(whole[name]) for name in whole}) == (200, expected)
    unset = dict.fromkeys(["mask", "version", "episode_key", "details", "seed", "step", "epsilon"])
    assert http(catalogue_server, f"{path}/predict", unset | {"observation": 36})[1]["action_name"] == "Up"
    assert http(catalogue_server, f"{path}/sample", unset | {"observation": 36})[0] == 200


def test_a_body_may_be_compressed(catalogue_server):
    path = "/v1/policies/cliffwalking-sarsa/predict"
    headers = {"Content-Encoding": "gzip"}
    assert http(catalogue_server, path, gzip.compress(b'{"observation": 12}'), headers)[1]["action"] == 1
    assert http(catalogue_server, path, gzip.compress(bytes(2**23)), headers)[0] == 413
    assert http(catalogue_server, path, b'{"observation": 12}', headers)[0] == 400


@pytest.mark.parametrize("name", NAMES)
def test_every_space_answers_as_in_process(catalogue_server, catalogue_store, name):
    local = catalogue_store.load(name)
    space = local.info.observation_space
    actions = local.info.action_space
    body = {"observation": plain(space, *random_observations(space, 1)), "mask": local.info.example.mask}
    draw = {"seed": 2**64 - 1, "step": 3, "details": True}
    _, greedy = http(catalogue_server, f"/v1/policies/{name}@1/predict", body)
    _, drawn = http(catalogue_server, f"/v1/policies/{name}/sample", body | draw)
    expected = local.sample(**body, **draw)
    assert json.dumps(greedy["action"]) == json.dumps(plain(actions, local.predict(**body).action))
    assert json.dumps(drawn["action"]) == json.dumps(plain(actions, expected.action))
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
        ("deep/predict", b" " * 2**25, 413, "--max-body-mib"),
        ("deep/predict", {"observation": [0] * 4, "seed": 7}, 400, "seed"),
        ("deep/sample", {"observation": [0] * 4, "seed": 7.5}, 400, "seed: Input should be a valid integer"),
        ("deep/sample", {"observation": [0] * 4, "seed": 1e19}, 400, "seed: Input should be a valid integer"),
        ("deep/sample", {"observation": [0] * 4, "version": True}, 400, "version: Input should be a valid integer"),
        ("deep/sample", {"observation": [0] * 4, "seed": -1}, 400, "seed is -1"),
        ("deep/act", {}, 404, "/predict, /sample and /reward"),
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

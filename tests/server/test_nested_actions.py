"""Dict and Tuple actions where the protocols differ. The catalogue's "mixed" is also in every test of all spaces."""

import numpy as np

from actserve_policy.spaces import flatten
from tests.server.catalogue import BUNDLES, MIXED
from tests.server.inference import call
from tests.server.logged import awaited, post
from tests.servers import wait_until

LEAVES = [("action.move", "INT64", []), ("action.hand[0]", "FP32", [2]), ("action.hand[1]", "INT64", [2])]
ONLY = {"move": [0, 0, 1], "hand": [None, [[0, 1], [1, 0]]]}


def test_each_leaf_is_an_output_of_the_open_inference_protocol(channel, catalogue_store):
    described = call(channel, "ModelMetadata", name="mixed").outputs
    assert [(one.name, one.datatype, one.shape[1:]) for one in described] == LEAVES
    observations = np.arange(8).reshape(2, 4) / 8
    masks = np.array([[1, 0, 0, 1, 1, 0, 1], [0, 1, 1, 0, 1, 1, 1]], bool)
    inputs = [
        {"name": "observation", "datatype": "FP64", "shape": [2, 4]},
        {"name": "mask", "datatype": "BOOL", "shape": [2, 7]},
        {"name": "seed", "datatype": "INT64", "shape": [2]},
    ]
    raw = [array.tobytes() for array in (observations, masks, np.array([5, 6]))]
    sample = {"sample": {"bool_param": True}}
    reply = call(channel, "ModelInfer", model_name="mixed", inputs=inputs, raw_input_contents=raw, parameters=sample)
    drawn = catalogue_store.load("mixed").sample_batch(observations, masks, seeds=[5, 6])
    names = [name for name, _, _ in LEAVES]
    assert [output.name for output in reply.outputs] == [*names, "log_prob", *(f"unclipped_{name}" for name in names)]
    expected = [*flatten(MIXED, drawn.actions), drawn.log_probs, *flatten(MIXED, drawn.unclipped_actions)]
    assert reply.raw_output_contents == [array.tobytes() for array in expected]


def test_a_mask_by_parts_in_json_is_obeyed_logged_flat_and_counted_by_leaf(logging_server):
    server = logging_server
    server.store.publish("parts", BUNDLES["mixed"])
    _, reply = post(server, "parts/sample", observation=[0, 0, 0, 0], mask=ONLY)
    assert (reply["action"]["move"], reply["action"]["hand"][1]) == (1, [1, 0])
    (row,) = awaited(1, server.folder, "parts")
    assert row["mask"] == [0, 0, 1, 0, 1, 1, 0]
    assert row["action"] == {"move": 1, "hand": {"0": reply["action"]["hand"][0], "1": [1, 0]}}
    wait_until(lambda: server.metric("actions_total", policy="parts") == 5)
    assert server.metric("actions_total", policy="parts", part="move", action=1) == 1
    assert server.metric("actions_total", policy="parts", part="hand[1][1]", action=0) == 1

import dataclasses
import json

import numpy as np
import onnx
import pytest

from actserve_policy import BrokenBundle, InvalidInput, Store, load, spaces, wire
from actserve_policy.bundle import NETWORK, Bundle
from actserve_policy.description import EnvSpec, Score
from tests.bundles import cartpole_bundle, cliff_bundle, network_bundle, table_bundle


def published(tmp_path, bundle):
    Store(tmp_path).publish("demo", bundle)
    return tmp_path / "demo" / "1"


def with_graph(bundle, change):
    model = onnx.load_from_string(bundle.files[NETWORK])
    change(model)
    return Bundle.build(bundle.manifest, (NETWORK, model.SerializeToString()), bundle.manifest.probes)


def test_a_manifest_is_strict_json_even_with_infinite_bounds(tmp_path):
    folder = published(tmp_path, cartpole_bundle())
    json.loads((folder / "manifest.json").read_text(), parse_constant=pytest.fail)
    assert load(folder).info.observation_space.high[1] == np.inf


def test_an_argument_that_json_cannot_hold_is_not_quietly_changed(tmp_path):
    env = EnvSpec(id="Some-v0", kwargs={"limit": float("inf")}, max_episode_steps=1)
    with pytest.raises(InvalidInput, match="not finite"):
        published(tmp_path, table_bundle([[0, 1]], env=env))


def test_a_table_is_plain_json_with_every_digit(tmp_path):
    q_values = np.random.default_rng(0).normal(size=(6, 2))
    space = spaces.Tuple((spaces.Discrete(2, start=1), spaces.Discrete(3)))
    folder = published(tmp_path, table_bundle(q_values, space))
    assert json.loads((folder / "q_table.json").read_text())["q_values"] == q_values.tolist()
    assert load(folder).predict((2, 1), details=True).details.q_values.tolist() == q_values[4].tolist()


def test_a_model_that_answers_differently_is_never_published(tmp_path):
    trained = network_bundle(seed=0)
    other = network_bundle(seed=1)
    with pytest.raises(BrokenBundle, match="answers differently from the one trained"):
        published(tmp_path, dataclasses.replace(other, manifest=trained.manifest))
    assert Store(tmp_path).names() == []


@pytest.mark.parametrize("size", [1, 4])
def test_a_frozen_batch_size_is_caught(size):
    def freeze(model):
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = size

    with pytest.raises(BrokenBundle, match="fails on its probes"):
        with_graph(network_bundle(), freeze).open("demo", 1)


def test_a_graph_cannot_read_weights_from_another_file(tmp_path, monkeypatch):
    def move_weights_out(model):
        weights = model.graph.initializer[0]
        (tmp_path / "weights.bin").write_bytes(weights.raw_data)
        onnx.external_data_helper.set_external_data(weights, "weights.bin")
        weights.ClearField("raw_data")

    monkeypatch.chdir(tmp_path)
    with pytest.raises(BrokenBundle, match="does not load"):
        with_graph(network_bundle(), move_weights_out).open("demo", 1)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("q_table.json", lambda data: data[:100], "q_table.json does not match its checksum"),
        ("manifest.json", lambda data: data[:100], "manifest.json is not valid JSON"),
        ("manifest.json", lambda data: data.replace(b'"format": 3', b'"format": 99'), "has format 99.*upgrade"),
        ("manifest.json", lambda data: data.replace(b"q_table.json", b"../q_table.json"), "checksums"),
        ("manifest.json", lambda data: data.replace(b'"n": 48', b'"n": 47'), "47"),
        ("manifest.json", lambda data: data.replace(b'"action_space":', b'"action_space": null, "":'), "not a space"),
    ],
)
def test_damage_is_named(tmp_path, file, change, message):
    folder = published(tmp_path, cliff_bundle())
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    with pytest.raises(BrokenBundle, match=f"demo@1: .*{message}"):
        load(folder)


def test_a_description_survives_the_wire():
    image = spaces.Box.of(0, 255, [9, 9], np.uint8)
    space = spaces.Dict({"z": image, "a": spaces.Tuple((spaces.Discrete(3, -1), spaces.MultiBinary((2, 2))))})
    estimate = Score(mean_return=0.25, episodes=100, interval=(0, 0.5))
    masked = network_bundle(space, spaces.MultiDiscrete.of([2, 3]), needs_mask=True, score=estimate)
    for bundle in (cliff_bundle(), masked):
        info = bundle.open("demo", 3).info
        assert wire.decode_info(wire.encode_info(info)) == info

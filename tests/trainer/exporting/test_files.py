"""What a file refuses, what it says of itself, and when none is written."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from actserve_cli.main import main
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.scoring import evaluate
from actserve_policy import BrokenBundle, InvalidInput, Store
from actserve_policy.description import EnvSpec
from actserve_policy.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from actserve_policy.wire_spaces import space_from_json
from actserve_trainer.envs.seeds import scoring_seeds
from actserve_trainer.envs.task import Task
from actserve_trainer.exporting import export_policy, files, heads
from actserve_trainer.importing import import_policy
from tests.bundles import cartpole_bundle, cliff_bundle, network_bundle, table_bundle
from tests.commands import ROOT
from tests.evaluation.simulators import FILE as SIMULATORS
from tests.trainer.importing.graphs import graph

WORKSHOP = f"{ROOT}/examples/workshop.py:Workshop"
ZEROS = np.zeros((1, 4), np.float32)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exported(bundle):
    """A function from the file's inputs to its action."""
    export_policy(f"p@{Store('models').publish('p', bundle)}", "p.onnx")
    session = onnxruntime.InferenceSession("p.onnx")
    return lambda feeds: session.run(["action"], feeds)[0].tolist()


def test_a_draw_by_hand():
    """With ε = 0.3 and actions 1 to 3 allowed, their cumulative probabilities are 0.1, 0.9 and 1."""
    act = exported(table_bundle([[9, 0, 5, 1, 9]], epsilon=0.3))
    u = np.array([[0], [0.09], [0.11], [0.89], [0.91], [1]])
    feeds = {"observation": np.zeros(6, np.int64), "mask": np.tile([False, True, True, True, False], (6, 1))}
    assert act(feeds) == [2] * 6
    assert act(feeds | {"random": u}) == [1, 1, 2, 2, 3, 3]
    assert act(feeds | {"random": u, "epsilon": np.zeros(6)}) == [2] * 6
    assert act(feeds | {"random": u[:0], "mask": feeds["mask"][:0]}) == [0] * 6


def test_a_random_number_of_0_gives_a_finite_action():
    act = exported(network_bundle(action_space=Box.of(-np.inf, np.inf, [1]), output="gaussian"))
    assert act({"observation": ZEROS, "random": np.zeros((1, 2))}) == [[pytest.approx(np.sqrt(106 * np.log(2)))]]


def test_a_file_has_no_cast_that_other_runtimes_warn_of():
    text = """(float[N, 4] x) => (float[N, 4] actions) <int64 two = {2}>
        { z = Neg(x)  scale = CastLike(two, z)  actions = Mul(z, scale) }"""
    onnx.save(graph(text), "source.onnx")
    import_policy("source.onnx", name="p", output="action")
    export_policy("p", "p.onnx")
    assert onnxruntime.InferenceSession("p.onnx").run(["action"], {"observation": ZEROS + 1})[0].tolist() == [[-2] * 4]
    assert "CastLike" not in {node.op_type for node in onnx.load("p.onnx").graph.node}


def _tuples():
    return table_bundle(np.zeros((200, 2)), Tuple((Discrete(2), Box.of(0, 99, [], np.int64))))


def _dials():
    return network_bundle(action_space=MultiDiscrete.of([2, 3]))


@pytest.mark.parametrize(
    ("bundle", "feeds", "message"),
    [
        (cliff_bundle, {"observation": [-1]}, r"observation is outside its space \(Discrete, 0 to 47\)"),
        (lambda: network_bundle(Discrete(5)), {"observation": [5]}, "observation is outside its space"),
        (_tuples, {"observation[0]": [0], "observation[1]": [100]}, "the Q-table has no row"),
        (cartpole_bundle, {"observation": ZEROS + np.nan}, "observation is not finite"),
        (cartpole_bundle, {"observation": ZEROS + 3e38}, "raw.logits is not finite"),
        (_dials, {"observation": ZEROS, "mask": [[True, True, False, False, False]]}, "the mask allows no action"),
        (_dials, {"observation": ZEROS, "random": [[0.5, -0.3]]}, "random is not from 0 to 1"),
        (cliff_bundle, {"observation": [0], "random": [[0.5]], "epsilon": [5.0]}, "epsilon is not from 0 to 1"),
        (lambda: network_bundle(needs_mask=True), {"observation": ZEROS}, r"\['mask'\]\) are missing"),
        (_dials, {"observation": ZEROS, "mask": [[True] * 6]}, "invalid dimensions for input: mask"),
    ],
)
def test_a_call_that_the_server_refuses_fails_by_name(bundle, feeds, message):
    act = exported(bundle())
    with pytest.raises(Exception, match=message):
        act({name: np.array(values) for name, values in feeds.items()})


def test_the_command_writes_the_live_version_with_its_metadata(capsys):
    env = EnvSpec(id="shop.py:Shop", kwargs={"password": "secret"}, max_episode_steps=7)
    store = Store("models")
    for seed in range(2):
        store.publish("shop", network_bundle(seed=seed, env=env, needs_mask=True))
    assert main(["export", "shop", "--out", "shop.onnx", "--json"]) == 0
    printed = capsys.readouterr()
    assert "exported shop@1 to shop.onnx\n  takes observation: float32 [N, 4]\n  takes mask: bool [N, 2]" in printed.err
    assert json.loads(printed.out)["inputs"][-1] == {
        "name": "random",
        "dtype": "float64",
        "shape": [1],
        "optional": True,
    }

    metadata = onnxruntime.InferenceSession("shop.onnx").get_modelmeta().custom_metadata_map
    live = store.load("shop")
    assert [metadata[key] for key in ("name", "version", "digest")] == ["shop", "1", live.digest]
    assert space_from_json(json.loads(metadata["observation_space"])) == live.info.observation_space
    assert space_from_json(json.loads(metadata["action_space"])) == live.info.action_space
    assert b"secret" not in onnx.load("shop.onnx").SerializeToString()

    assert main(["export", "shop@2", "--out", "shop.onnx"]) == 0
    assert onnxruntime.InferenceSession("shop.onnx").get_modelmeta().custom_metadata_map["version"] == "2"


@pytest.mark.parametrize(
    ("policy", "out", "message"),
    [
        ("q", "p.onnx", 'no policy "q"'),
        ("p", "models", "is no file"),
        ("p", "absent/p.onnx", "there is no folder absent"),
        ("p", "models/p/1/policy.onnx", "must never change"),
    ],
)
def test_a_wrong_call_writes_nothing(policy, out, message, capsys, tmp_path):
    Store("models").publish("p", cartpole_bundle())
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert main(["export", policy, "--out", out]) == 2
    assert message in capsys.readouterr().err
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


def _other_weights(monkeypatch):
    right = files.exported_model
    other = cartpole_bundle((1, 2, 3, 4)).files["policy.onnx"]
    monkeypatch.setattr(files, "exported_model", lambda description, _, minimal: right(description, other, minimal))


def _no_mask(monkeypatch):
    right = heads.CategoricalNodes
    monkeypatch.setattr(heads, "CategoricalNodes", lambda leaf, outputs, mask: right(leaf, outputs, None))


@pytest.mark.parametrize(
    ("fault", "message"), [(_other_weights, "answers differently"), (_no_mask, "but the server's would be")]
)
def test_a_file_that_fails_its_probes_does_not_replace_the_last(fault, message, monkeypatch, tmp_path):
    Store("models").publish("p", cartpole_bundle())
    (tmp_path / "p.onnx").write_text("the last")
    fault(monkeypatch)
    with pytest.raises(BrokenBundle, match=message):
        export_policy("p", "p.onnx")
    assert (tmp_path / "p.onnx").read_text() == "the last"


def test_a_file_can_go_round_again_and_be_scored():
    exported(cartpole_bundle())
    for _ in range(2):
        again = import_policy("p.onnx", name="again", env="CartPole-v1", score_episodes=1)
        export_policy(f"again@{again.version}", "p.onnx")
    assert again.description.score.mean_return == 500
    assert Store("models").manifest("again", 2).settings["exported_from"]["name"] == "again"


def test_a_file_that_goes_round_again_keeps_what_its_numbers_mean():
    exported(table_bundle(np.eye(2), categories={"device": ("phone", "laptop")}))
    assert import_policy("p.onnx", name="again").description.categories == {"device": ("phone", "laptop")}


def test_a_file_with_mixed_actions_is_scored_in_its_environment():
    """Its entries are taken by their places, so the same ones in another order are refused."""
    task = Task.inspect(EnvMaker(WORKSHOP))
    exported(network_bundle(task.observation_space, task.action_space, "logits+gaussian", needs_mask=True))
    score = import_policy("p.onnx", name="again", env=WORKSHOP, score_episodes=3).description.score
    returns = evaluate(Store("models").load("p"), EnvMaker(WORKSHOP), scoring_seeds(3)).returns
    assert score.mean_return == pytest.approx(np.mean(returns))
    reordered = Dict(dict(reversed(task.action_space.entries.items())))
    with pytest.raises(InvalidInput, match="action space of the file"):
        import_policy("p.onnx", name="again", action_space=reordered)


def test_a_file_that_holds_its_normalisation_does_not_get_it_twice():
    text = "(float[N, 1] x) => (float[N, 2] q_values) { q_values = MatMul(x, w) }"
    onnx.save(graph(text, w=np.float32([[1, -1]])), "buyer.onnx")
    env = f"{SIMULATORS}:normalized_prices"
    import_policy("buyer.onnx", name="p", env=env, env_kwargs={"frozen": True}, score_episodes=2)
    export_policy("p", "p.onnx")
    assert import_policy("p.onnx", name="again", env=env, score_episodes=2).description.score.mean_return == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [({"output": "logits"}, "describes itself"), ({"action_space": "Discrete(3)"}, "action space of the file")],
)
def test_options_that_contradict_a_file_are_refused(options, message):
    exported(cartpole_bundle())
    with pytest.raises(InvalidInput, match=message):
        import_policy("p.onnx", name="again", **options)


def test_a_file_whose_action_was_changed_is_not_imported_without_the_change():
    exported(network_bundle(action_space=Box.of(-1, 1, [2]), output="action"))
    model = onnx.load("p.onnx")
    model.graph.node[-1].output[0] = "unchanged"
    model.graph.node.append(helper.make_node("Neg", ["unchanged"], ["action"]))
    onnx.save(model, "p.onnx")
    with pytest.raises(InvalidInput, match="has been changed since actserve exported it: its action is"):
        import_policy("p.onnx", name="again")

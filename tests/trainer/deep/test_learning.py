"""Whole runs, with the settings that users get."""

import importlib.resources
import itertools
import tomllib

import gymnasium
import numpy as np
import onnx
import pytest

from actserve_client import Client
from actserve_evaluation.environments import EnvMaker
from actserve_evaluation.scoring import evaluate
from actserve_policy import load
from actserve_trainer import train
from actserve_trainer.settings.resolving import resolve_settings
from tests.commands import ROOT
from tests.marks import slow
from tests.servers import Server
from tests.trainer.deep.tasks import Cue, Lamp, Lock, Tank, Tolls


def mean_return(env, act):
    totals = np.zeros(200)
    for seed in range(len(totals)):
        observation, _ = env.reset(seed=seed)
        over = False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            totals[seed] += reward
            over = terminated or truncated
    return totals.mean()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("env", "tolerance"), [(Tolls, 0.01), (Lock, 0), (Tank, 0.05)])
def test_the_defaults_find_the_best_policy_of_an_unknown_task(env, tolerance, seed, tmp_path):
    policy = load(tmp_path / train("a2c", env, models=tmp_path, seed=seed).name)
    found = mean_return(env(), lambda seen: policy.predict(seen).action)
    best = mean_return(env(), env.best)
    print(f"{env.__name__}, seed {seed}: {found:.5g} of {best:.5g}")
    assert found == pytest.approx(best, rel=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(("env", "tolerance"), [(Tolls, 0.01), (Lock, 0), (Tank, 0.05)])
def test_so_does_ppo_in_a_short_run(env, tolerance, tmp_path):
    policy = load(tmp_path / train("ppo", env, models=tmp_path, steps=250_000).name)
    found = mean_return(env(), lambda seen: policy.predict(seen).action)
    best = mean_return(env(), env.best)
    assert found == pytest.approx(best, rel=tolerance)


@pytest.mark.parametrize(("algorithm", "env", "steps"), [slow("a2c", Tolls, 60_000), ("ppo", Tank, 30_000)])
def test_a_brief_run_comes_close(algorithm, env, steps, tmp_path):
    policy = load(tmp_path / train(algorithm, env, models=tmp_path, steps=steps, evaluations=2).name)
    found = mean_return(env(), lambda seen: policy.predict(seen).action)
    assert found == pytest.approx(mean_return(env(), env.best), rel=0.05 if env is Tolls else 0.25)


@pytest.mark.parametrize(
    ("algorithm", "remembering"),
    [
        ("a2c", {"memory": "gru"}),
        slow("ppo", {"memory": "lstm"}),
        ("a2c", {"frames": 4}),
        slow("a2c", {"frames": 3}),
    ],
)
def test_a_cue_is_remembered_only_with_memory_that_reaches_back_to_it(algorithm, remembering, tmp_path):
    trained = train(algorithm, Cue, models=tmp_path, steps=20_000, evaluations=2, **remembering)
    policy = load(tmp_path / trained.name)
    served = evaluate(policy, EnvMaker(Cue), range(100)).returns.mean()
    if remembering == {"frames": 3}:
        assert served == pytest.approx(0.5, abs=0.15)
    else:
        assert served == trained.score.mean_return == 1


@pytest.mark.slow
def test_a_trained_memory_is_served(tmp_path):
    name = train("ppo", Cue, models=tmp_path, steps=20_000, evaluations=2, memory="gru", frames=2).name
    with Server(tmp_path) as server, Client(server.address) as client:
        assert evaluate(client.policy(name), EnvMaker(Cue), range(100)).returns.mean() == 1
        for cue in 1, 2:
            with client.policy(name).episode() as episode:
                assert [episode.predict(seen).action for seen in (cue, 0, 0, 0)][-1] == cue - 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["observation", "reward"])
def test_one_wild_value_does_not_spoil_a_run(kind, tmp_path):
    steps = itertools.count()

    class Glitching(gymnasium.Wrapper):
        def __init__(self):
            super().__init__(gymnasium.make("CartPole-v1"))

        def step(self, action):
            observation, reward, *rest = super().step(action)
            if self.np_random_seed < 2**30 or next(steps) != 300:  # only training meets it
                return observation, reward, *rest
            return (observation + 1e6, reward, *rest) if kind == "observation" else (observation, -1e9, *rest)

    assert train("ppo", Glitching, models=tmp_path, steps=40_000).score.mean_return > 475
    assert next(steps) > 300


@pytest.mark.slow
def test_an_image_is_read_by_convolutions(tmp_path):
    trained = train("ppo", Lamp, models=tmp_path, steps=8000, max_episode_steps=2, rollout_steps=32, evaluations=1)
    graph = onnx.load_from_string(trained.bundle.files["policy.onnx"]).graph
    assert graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.UINT8
    assert [node.op_type for node in graph.node].count("Conv") == 3
    assert trained.score.mean_return == 2


@pytest.mark.slow
@pytest.mark.parametrize("form", ["shared", "separate"])
def test_the_textbook_experiment_reaches_200(form, tmp_path):
    trained = train("a2c", "CartPole-v1", models=tmp_path, config=ROOT / f"examples/a2c-{form}.toml")
    assert trained.score.mean_return == 200
    assert "value" not in trained.bundle.manifest.probes[0].outputs  # standardised returns have no units


@pytest.mark.slow
def test_the_demos_run_still_scores_500_at_its_end(tmp_path):
    assert train("a2c", "CartPole-v1", models=tmp_path, keep="last").score.mean_return == 500


def test_every_preset_is_valid_and_for_a_real_environment():
    presets = tomllib.loads((importlib.resources.files("actserve_trainer") / "presets/a2c.toml").read_text())
    assert len(presets) == 6
    for env_id, preset in presets.items():
        assert env_id in gymnasium.registry
        assert resolve_settings("a2c", env_id).model_fields_set == preset.keys()

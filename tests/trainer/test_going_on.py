"""`--from`, `--max-seconds`, and what a run reports on its way."""

import json
import re
import shutil
import signal

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from actserve_cli.main import main
from actserve_policy import InvalidInput, Store
from actserve_trainer import Interrupted, train
from tests.bundles import cartpole_bundle
from tests.store.policies import FIRST_RELEASE
from tests.trainer.deep.tasks import Wages

BRIEF = {"evaluations": 1, "eval_episodes": 2, "score_episodes": 2}


@pytest.fixture
def store(tmp_path):
    return Store(shutil.copytree(FIRST_RELEASE, tmp_path / "models"))


@pytest.mark.parametrize(
    ("algorithm", "name", "env"), [("a2c", "cartpole-a2c", "CartPole-v1"), ("ppo", "pendulum-a2c", "Pendulum-v1")]
)
def test_a_network_goes_on_with_the_weights_and_the_shape_that_it_has(store, algorithm, name, env):
    still = {"steps": 3000, "learning_rate": 1e-12, "critic_learning_rate": 1e-12}
    result = train(algorithm, env, models=store.root, start_from=name, **still, **BRIEF)
    assert (result.name, result.version) == (name, 2)
    observations = [probe.observation for probe in store.manifest(name, 1).probes]
    first, second = (store.load(name, v).sample_batch(observations, seeds=range(len(observations))) for v in (1, 2))
    np.testing.assert_allclose(second.log_probs, first.log_probs, atol=0.05)
    assert result.history.evaluation.returns[0] == pytest.approx(result.history.evaluation.returns[1], rel=0.2)


@pytest.mark.parametrize("settings", [{"start_from": "imported"}, {"start_from": "cartpole-a2c", "hidden": (32,)}])
@pytest.mark.slow
def test_an_import_or_a_network_of_another_shape_is_cloned(store, settings):
    store.publish("imported", cartpole_bundle())
    still = {"steps": 1500, "learning_rate": 1e-12, "max_episode_steps": 50, "epochs": 1}
    result = train("ppo", "CartPole-v1", models=store.root, **settings, **still, **BRIEF)
    observations = [probe.observation for probe in result.bundle.manifest.probes]
    first, second = (store.load(result.name, v).predict_batch(observations).actions for v in (1, result.version))
    assert (first == second).mean() > 0.8


def test_a_table_goes_on_from_what_it_knows(store, capsys):
    source = "cliffwalking-q-learning"
    cliff = ("q-learning", "CliffWalking-v1")
    options = "--from", f"{source}@1", "--episodes", 3, "--keep", "last", "--models", store.root, "--json"
    assert main(["train", *cliff, *map(str, options)]) == 0
    done = json.loads(capsys.readouterr().out)
    assert (done["policy"], done["version"], done["score"]["mean_return"]) == (source, 3, -13)
    assert train(*cliff, models=store.root, name="new", episodes=3, max_episode_steps=50).score.mean_return < -13


@pytest.mark.parametrize(
    ("algorithm", "env", "settings", "cause"),
    [
        ("ppo", "Acrobot-v1", {"start_from": "cartpole-a2c", "name": "new"}, "it has the observation space"),
        ("sarsa", "CliffWalking-v1", {"start_from": "cartpole-a2c"}, "only from a table"),
    ],
)
def test_a_version_that_does_not_fit_is_named(store, algorithm, env, settings, cause):
    with pytest.raises(InvalidInput, match=f"cannot go on from {settings['start_from']}@1: .*{cause}"):
        train(algorithm, env, models=store.root, on_progress=pytest.fail, **settings)


@pytest.mark.parametrize(("algorithm", "env"), [("sarsa", "FrozenLake-v1"), ("a2c", "CartPole-v1")])
def test_a_time_budget_moves_the_schedules_on_and_counts_across_a_resume(tmp_path, algorithm, env, monkeypatch):
    def stopped():
        """What the checkpoint holds after a moment's training."""
        with pytest.raises(Interrupted):
            train(algorithm, env, on_progress=lambda _: signal.raise_signal(signal.SIGINT), **settings)
        with np.load(next(tmp_path.rglob("checkpoint.npz"))) as checkpoint:
            return dict(checkpoint)

    def as_if_after(seconds, arrays):
        np.savez(next(tmp_path.rglob("checkpoint.npz")), **arrays | {"run/seconds": np.array(seconds)})

    monkeypatch.setattr("actserve_trainer.run.simulator_learner._PAUSE_SECONDS", 0.01)
    settings = {"models": tmp_path, "max_seconds": 10_000, "resume": True}
    seen = []
    as_if_after(5000.0, stopped())
    halfway = stopped()
    assert 5000 < halfway["run/seconds"] < 5300
    if algorithm == "sarsa":
        share = halfway["run/seconds"] / 10_000
        assert halfway["learner/learning_rate"] == pytest.approx([0.1 * 0.02**share], rel=1e-3)
        assert halfway["learner/excess"] == pytest.approx([np.exp(-share / 0.125)], rel=1e-3)
    as_if_after(9999.9, halfway)
    assert train(algorithm, env, on_progress=seen.append, **settings).ending == "budget"
    assert seen[0].share > 0.9999


def test_a_start_in_a_config_file_names_the_policy_and_counts_its_steps(store, tmp_path):
    (tmp_path / "on.toml").write_text('start_from = "pendulum-a2c"\ninitial_std = 3\nsteps = 1\nscore_episodes = 1')
    main(["train", "a2c", "Pendulum-v1", f"--config={tmp_path / 'on.toml'}", f"--models={store.root}"])
    first, second = (store.manifest("pendulum-a2c", version) for version in (1, 2))
    assert second.settings["steps_used"] == first.settings["steps_used"] + 64 * 16
    assert second.probes[0].outputs["log_std"] == pytest.approx([np.log(3 * 2)])  # the bounds are ±2


def test_steps_that_are_given_still_end_a_run_with_a_time_budget(tmp_path):
    assert train("a2c", "CartPole-v1", models=tmp_path, max_seconds=1000, steps=768, **BRIEF).steps == 768


def test_tensorboard_gets_what_tells_how_learning_goes(tmp_path):
    result = train("ppo", Wages, models=tmp_path, max_episode_steps=7, steps=8192, rollout_steps=128, **BRIEF)
    events = EventAccumulator(str(result.run_folder)).Reload()
    last = {tag: events.Scalars(tag)[-1].value for tag in events.Tags()["scalars"]}
    assert (last["episode/length"], last["return/training"]) == (7, 19)
    assert 0 < last["policy/kl"] < 0.1 < last["policy/entropy"] <= np.log(2)
    assert 0 < last["critic/explained_variance"] <= 1
    assert abs(last["loss/policy"]) < 1
    assert last["loss/value"] > 0
    assert [event.step for event in events.Scalars("loss/value")] == [2048, 4096, 6144, 8192]


def test_a_log_shows_the_rate_and_the_time_left(tmp_path, capsys):
    assert main(["train", "a2c", "CartPole-v1", "--steps=20000", f"--models={tmp_path}"]) == 0
    line = r"cartpole-a2c +[5-9]\d% [\d,]+ steps, .*, [\d,]+ steps/s, \d:\d\d:\d\d left"
    assert re.search(line, capsys.readouterr().err)

import dataclasses
import signal
import subprocess
import time

import gymnasium
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from actserve_evaluation.environments.recordings import FIRST_SEED
from actserve_evaluation.tasks import default_name
from actserve_policy import InvalidInput, Store
from actserve_trainer import Diverged, Interrupted, train
from actserve_trainer.run.curve import MAX_POINTS, CurveRecorder
from actserve_trainer.run.learner import EndedEpisodes
from actserve_trainer.training import finished_version
from tests.commands import ACTSERVE, actserve, environment

LAKE = "sarsa", "FrozenLake-v1"
QUICK = {"episodes": 600, "evaluations": 5, "eval_episodes": 20, "score_episodes": 10}


def ctrl_c_at(share):
    return lambda progress: progress.share >= share and signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("engine", ["table", "gymnasium"])
def test_the_seed_alone_decides_the_policy(tmp_path, engine):
    first, again, other = (train(*LAKE, models=tmp_path, seed=s, engine=engine, **QUICK) for s in (0, 0, 1))
    assert first.bundle.files == again.bundle.files != other.bundle.files
    assert (other.version, Store(tmp_path).load(other.name).info.version) == (3, 1)


@pytest.mark.parametrize("engine", ["table", "gymnasium"])
def test_ctrl_c_publishes_the_best_so_far_and_resuming_ends_as_if_nothing_had_happened(tmp_path, engine):
    settings = QUICK | {"engine": engine, "learners": 2, "models": tmp_path}
    with pytest.raises(Interrupted) as caught:
        train(*LAKE, on_progress=ctrl_c_at(0.4), **settings)
    stopped = caught.value.published
    assert Store(tmp_path).manifest(stopped.name, 1).ending == "interrupted"
    assert Store(tmp_path).current(stopped.name) is None
    assert finished_version(Store(tmp_path), stopped.name, *LAKE) is None

    with pytest.raises(InvalidInput, match="seed was 0, and is 5"):
        train(*LAKE, resume=True, seed=5, **settings)
    shares = []
    resumed = train(*LAKE, resume=True, on_progress=lambda progress: shares.append(progress.share), **settings)
    whole = train(*LAKE, **settings)
    assert min(shares) > 0.4
    assert Store(tmp_path).current(stopped.name).live == resumed.version == 2
    assert (resumed.bundle.files, resumed.findings) == (whole.bundle.files, whole.findings)
    assert not list(tmp_path.rglob("checkpoint.npz"))


STEPPED = {"engine": "gymnasium", "episodes": 1000, "evaluations": 20, "eval_episodes": 10}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(*LAKE, models=tmp_path_factory.mktemp("whole"), **STEPPED)


@pytest.mark.parametrize("fatal", [signal.SIGKILL, signal.SIGTERM])
def test_the_command_resumes_after_a_signal(whole, tmp_path, fatal):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in STEPPED.items()]
    command = ["train", *LAKE, *flags, "--checkpoint-seconds=0"]
    with subprocess.Popen([*ACTSERVE, *command], cwd=tmp_path, env=environment(), stderr=subprocess.PIPE) as process:
        while process.poll() is None and not list(tmp_path.rglob("checkpoint.npz")):
            time.sleep(0.01)
        process.send_signal(fatal)
        stderr = process.stderr.read()
    store = Store(tmp_path / "models")
    name = "frozenlake-sarsa"
    assert store.versions(name) == ([1] if fatal == signal.SIGTERM else [])
    assert (b"--resume" in stderr) == (fatal == signal.SIGTERM)

    assert "resuming after" in actserve(*command, "--resume", "--if-missing", cwd=tmp_path).stderr
    assert store.bundle(name, store.versions(name)[-1]).files == whole.bundle.files


def test_the_best_evaluated_policy_is_kept_unless_the_last_is_asked_for(tmp_path):
    erratic = {
        "models": tmp_path,
        "episodes": 5000,
        "learning_rate": 0.9,
        "final_learning_rate": 0.9,
        "epsilon_end": 0.5,
    }
    best = train(*LAKE, **erratic)
    last = train(*LAKE, keep="last", **erratic)
    evaluations = best.history.evaluation.returns
    assert best.findings.exact_return == max(evaluations) > evaluations[-1] == last.findings.exact_return


def test_a_run_stops_at_its_target_and_logs_for_tensorboard(tmp_path):
    result = train(*LAKE, models=tmp_path, target_return=0.5)
    evaluation = result.history.evaluation
    assert result.ending == "target"
    assert max(evaluation.returns[:-1], default=0) < 0.5 <= evaluation.returns[-1]
    logged = EventAccumulator(str(result.run_folder)).Reload().Scalars("return/evaluation")
    assert [event.step for event in logged] == evaluation.steps
    assert [event.value for event in logged] == pytest.approx(evaluation.returns)


def test_training_selection_and_scoring_never_share_a_seed(tmp_path):
    seeds = []

    class Watched(gymnasium.Wrapper):
        def reset(self, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    settings = {"episodes": 50, "evaluations": 1, "eval_episodes": 7, "score_episodes": 9, "masks": False}
    train("sarsa", lambda: Watched(gymnasium.make("FrozenLake-v1")), models=tmp_path, **settings)
    seeds = [seed for seed in seeds if not FIRST_SEED - 1 <= seed < 2**30]  # the check repeats its own
    assert len(set(seeds)) == 50 + 7 + 9
    assert len(seeds) <= 50 + 7 + 2 * 9  # the untrained policy plays the score's seeds too
    assert min(seeds) >= 10**9


def test_a_run_that_turns_non_finite_publishes_nothing(tmp_path):
    def broken():
        return gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), lambda _: float("nan"))

    with pytest.raises(Diverged, match="not finite"):
        train("sarsa", broken, models=tmp_path, **QUICK)
    assert Store(tmp_path).names() == []


@pytest.mark.parametrize("follows", [False, True])
def test_a_version_from_a_log_is_not_taken_for_a_finished_run(tmp_path, follows):
    trained = train(*LAKE, models=tmp_path, **QUICK)
    manifest = trained.bundle.manifest
    from_log = manifest.model_copy(update={"settings": manifest.settings | {"follow": follows}})
    store = Store(tmp_path)
    assert store.publish(trained.name, dataclasses.replace(trained.bundle, manifest=from_log)) == 2
    assert finished_version(store, trained.name, *LAKE) == 1


def test_other_spaces_under_a_name_are_refused_before_training(tmp_path):
    train(*LAKE, name="lake", models=tmp_path, **QUICK)
    with pytest.raises(InvalidInput, match="choose another name"):
        train("sarsa", "FrozenLake8x8-v1", name="lake", models=tmp_path, on_progress=pytest.fail)


def test_a_long_curve_keeps_a_bounded_number_of_means_wherever_the_run_paused():
    curves = []
    for pieces in (1, 37):
        recorder = CurveRecorder()
        for piece in np.array_split(np.arange(2 * MAX_POINTS + 2), pieces):
            recorder.add(EndedEpisodes(piece + 1, piece * 1.0, np.ones(len(piece))))
        curves.append(recorder.curve())
    assert curves[0] == curves[1]
    assert (curves[0].steps[:2], curves[0].returns[:2]) == ([4, 8], [1.5, 5.5])
    assert (curves[0].steps[-1], curves[0].returns[-1]) == (2 * MAX_POINTS + 2, 2 * MAX_POINTS + 0.5)


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ("CliffWalking-v1", "cliffwalking-sarsa"),
        ("shop:Acme/Stock-v12", "acme-stock-sarsa"),
        ("code/My Env.py:make", "my-env-sarsa"),
        (gymnasium.Env, "env-sarsa"),
    ],
)
def test_the_default_name(env, name):
    assert default_name("sarsa", env) == name


@pytest.mark.parametrize("value", [np.zeros(2), float("inf"), {1: 2}, [object()]])
def test_an_argument_that_a_bundle_cannot_record_is_refused_before_training(tmp_path, value):
    def make(extra):
        return gymnasium.make("FrozenLake-v1")

    with pytest.raises(InvalidInput, match=r"argument extra .* inside a factory"):
        train("sarsa", make, env_kwargs={"extra": value}, models=tmp_path, on_progress=pytest.fail)

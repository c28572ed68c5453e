"""Training on environments that are slow, limited, fragile or wrapped, or have less usual spaces."""

import signal
import subprocess
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from actserve_evaluation.environments import recordings
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.scoring import evaluate
from actserve_policy import ActserveError, InvalidInput, Store, load
from actserve_trainer import Interrupted, train
from actserve_trainer.envs.seeds import training_seed
from actserve_trainer.envs.task import Task
from tests.commands import ACTSERVE, actserve, environment
from tests.evaluation.simulators import FILE, Prices, Walk
from tests.marks import slow

BRIEF = {"evaluations": 3, "eval_episodes": 4, "score_episodes": 8}
LEARNERS = [
    ("a2c", {"steps": 600, "envs": 4, "rollout_steps": 5, "hidden": (8,)} | BRIEF),
    ("sarsa", {"episodes": 30} | BRIEF),
    ("q-learning", {"episodes": 60, "envs": 4} | BRIEF),
]


@pytest.mark.parametrize(("algorithm", "settings"), LEARNERS)
def test_the_policy_does_not_depend_on_where_instances_run_or_on_lending_them(
    algorithm, settings, tmp_path, monkeypatch
):
    """With a limit of 4, evaluations borrow the instances that hold the training episodes."""
    alone = train(algorithm, Walk, models=tmp_path, **settings)
    lent = train(algorithm, Walk, models=tmp_path, concurrency=4, **settings)
    isolated = train(algorithm, f"{FILE}:SharedWorld", models=tmp_path, concurrency=4, **settings)
    monkeypatch.setattr(recordings, "SLOW_STEP_SECONDS", 0)
    in_workers = train(algorithm, Walk, models=tmp_path, concurrency=8, **settings)
    assert alone.bundle.files == lent.bundle.files == isolated.bundle.files == in_workers.bundle.files
    assert alone.score == lent.score == isolated.score == in_workers.score


@pytest.mark.parametrize(
    "budget",
    [
        slow(["a2c", "--steps=4000", "--learning-rate=0.01"]),
        ["sarsa", "--episodes=300"],
    ],
)
def test_one_instance_is_enough_to_train_score_and_promote(tmp_path, budget):
    env = f"{FILE}:Licensed", "--env-kwargs", f'{{"folder": "{tmp_path}", "seats": 2}}'
    command = "train", *budget, *env, "--name=walk", "--evaluations=2", "--concurrency=1", "--promote"
    actserve(*command, cwd=tmp_path)
    assert "walk@2 is live" in actserve(*command, cwd=tmp_path).stdout
    assert [path.name for path in tmp_path.glob("used-*")] == ["used-0"]
    assert load(tmp_path / "models" / "walk").info.score.mean_return == pytest.approx(-6.25, abs=0.4)


@pytest.mark.parametrize(("algorithm", "settings"), LEARNERS)
def test_after_a_workers_death_the_run_resumes_as_if_nothing_had_happened(algorithm, settings, tmp_path):
    trigger = tmp_path / "trigger"
    settings = settings | {
        "models": tmp_path,
        "concurrency": 4,
        "env_kwargs": {"how": "crash", "trigger": str(trigger)},
    }
    with pytest.raises(ActserveError, match=r"worker \d of .*Fragile .* died .*The checkpoint stays"):
        train(algorithm, f"{FILE}:Fragile", on_progress=lambda now: now.share > 0.3 and trigger.touch(), **settings)
    trigger.unlink()
    shares = []
    resumed = train(
        algorithm, f"{FILE}:Fragile", resume=True, on_progress=lambda now: shares.append(now.share), **settings
    )
    assert min(shares) > 0.3
    assert resumed.bundle.files == train(algorithm, Walk, **settings | {"env_kwargs": {}}).bundle.files


@pytest.mark.parametrize(
    "seeds", [range(2**30, 2**31), range(1_020_000_000, 1_030_000_000)], ids=["training", "evaluation"]
)
@pytest.mark.parametrize(("algorithm", "settings"), LEARNERS)
def test_a_stop_in_the_middle_of_an_episode_changes_nothing(algorithm, settings, seeds, tmp_path):
    countdown = [0]

    class Signalling(Walk):
        def step(self, action):
            countdown[0] -= self.seed in seeds
            if self.seed in seeds and countdown[0] == 0:
                signal.raise_signal(signal.SIGTERM)
            return super().step(action)

    whole = train(algorithm, Signalling, models=tmp_path / "whole", **settings)
    countdown[0] = 53
    with pytest.raises(Interrupted) as caught:
        train(algorithm, Signalling, models=tmp_path, **settings)
    assert caught.value.published.ending == "interrupted"
    assert train(algorithm, Signalling, models=tmp_path, resume=True, **settings).bundle.files == whole.bundle.files


def test_a_stop_does_not_wait_for_a_slow_environment(tmp_path):
    """Scoring would take minutes, so the policy is published without a score."""
    command = ["train", "sarsa", f"{FILE}:Walk", "--env-kwargs", '{"wait": 0.04}', "--concurrency=1", "--name=slow"]
    command += ["--score-episodes=10000"]
    with subprocess.Popen(
        [*ACTSERVE, *command], cwd=tmp_path, env=environment(), stderr=subprocess.PIPE, text=True
    ) as run:
        assert any("training on" in line for line in run.stderr)
        time.sleep(0.5)
        run.terminate()
        assert run.stderr.readline().startswith("stopping")
        assert "--resume" in run.stderr.read()
    assert run.returncode == 1
    manifest = Store(tmp_path / "models").manifest("slow", 1)
    assert (manifest.ending, manifest.score) == ("interrupted", None)
    assert list(tmp_path.rglob("checkpoint.npz"))


def test_a_stop_ends_a_call_that_hangs_in_this_process(tmp_path):
    class Hanging(Walk):
        def step(self, action):
            if self.seed == training_seed(0, 5):
                signal.raise_signal(signal.SIGTERM)
                time.sleep(1000)
            return super().step(action)

    with pytest.raises(Interrupted) as caught:
        train("sarsa", Hanging, models=tmp_path)
    assert caught.value.published.steps > 0


def test_a_policy_trained_behind_normalisers_takes_raw_observations_and_is_scored_in_raw_rewards(tmp_path):
    env = f"{FILE}:normalized_prices"
    result = train("a2c", env, name="buyer", models=tmp_path, steps=15_000, evaluations=2, normalize_observations=False)
    policy = load(tmp_path / "buyer")
    assert 3.7 < result.score.mean_return <= 4
    raw, wrapped = (evaluate(policy, EnvMaker(source), range(100)).returns for source in (Prices, env))
    assert raw.tolist() == wrapped.tolist()
    assert raw.mean() > 3.7


def aim(space, targets):
    """One step, which shows one of two situations and costs the distance from its target, as a share of the range."""

    class Aim(gymnasium.Env):
        observation_space = spaces.Discrete(2)
        action_space = space

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.situation = int(self.np_random.integers(2))
            return self.situation, {}

        def step(self, action):
            assert action.dtype == space.dtype
            assert space.contains(action)
            span = np.ptp(np.array(targets, float))
            return 0, -float(np.abs(action - np.array(targets[self.situation], float)).sum() / span), True, False, {}

    return Aim


@pytest.mark.parametrize(
    ("space", "targets", "error"),
    [
        slow(spaces.MultiBinary([2, 2]), [[[1, 0], [0, 1]], [[0, 0], [1, 1]]], 0),
        slow(spaces.MultiDiscrete([3, 4], np.int32), [[2, 0], [1, 3]], 0),
        (spaces.Box(0, 9, (2,), np.uint8), [[0, 6], [9, 3]], 0),
        slow(spaces.Box(0, 10**6, (1,), np.int64), [[200_000], [700_000]], 30_000),
        slow(spaces.Box(0, 1e6, (1,)), [[2e5], [7e5]], 3e4),
    ],
    ids=str,
)
def test_ordinary_action_spaces_are_learnt_and_served(space, targets, error, tmp_path):
    train("a2c", aim(space, targets), name="aim", models=tmp_path, steps=16_000, rollout_steps=4, evaluations=1)
    policy = load(tmp_path / "aim")
    for situation, target in enumerate(targets):
        assert policy.predict(situation).action.astype(float) == pytest.approx(np.array(target), abs=error)
        assert space.contains(policy.sample(situation).action)


@pytest.mark.slow
def test_the_width_of_the_bounds_is_only_a_unit(tmp_path):
    learnt = []
    for top in 1, 1e12:
        env = aim(spaces.Box(-top, top, (1,), np.float64), [[0], [0.7 * top]])
        policy = train(
            "a2c", env, name=f"to-{top:.0f}", models=tmp_path, steps=16_000, rollout_steps=4, evaluations=1
        ).bundle.open("a", 1)
        learnt.append(policy.predict_batch([0, 1]).actions / top)
    assert learnt[1] == pytest.approx(learnt[0], abs=1e-4)
    assert learnt[1][1] - learnt[1][0] > 0.3


class Shelves(gymnasium.Env):
    """Pays for naming the fuller of two shelves. It gives the hour bare, and a note that its space does not have."""

    observation_space = spaces.Dict(shelves=spaces.Box(-1, 2, (2,), np.int8), hour=spaces.Box(3, 4, (1,), np.uint64))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {"shelves": self.np_random.choice([-1, 0, 1, 2], 2, replace=False), "hour": 4, "note": "quiet"}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.seen["shelves"].argmax()), True, False, {}


def test_a_table_takes_small_integer_boxes_and_the_environments_own_observations(tmp_path):
    assert train("sarsa", Shelves, name="shelves", models=tmp_path, episodes=1000, evaluations=1).score.mean_return == 1
    policy = load(tmp_path / "shelves")
    assert policy.predict({"shelves": [-1, 2], "hour": 4, "note": "quiet"}).action == 1
    with pytest.raises(InvalidInput, match=r"observation.shelves\[1\] is 3, but the Q-table has rows only for -1 to 2"):
        policy.predict({"shelves": [0, 3], "hour": 4})


def test_a_score_that_the_default_limit_cut_says_so(tmp_path, caplog):
    class Year(Walk):
        def step(self, action):
            return 0, 1.0, False, False, {}

    brief = {"episodes": 1, "evaluations": 1, "eval_episodes": 1, "score_episodes": 2, "models": tmp_path}
    train("sarsa", Year, max_episode_steps=50, **brief)
    assert "cut off" not in caplog.text
    train("sarsa", Year, **brief)
    assert "the default limit of 10,000 steps cut off every episode" in caplog.text


@pytest.mark.parametrize(("side", "instances"), [(8, 32), (64, 4)])
def test_scoring_opens_fewer_instances_of_a_lake_the_longer_each_takes_to_make(side, instances):
    lake = ["SH" + "F" * (side - 2), "H" * side, *["F" * side] * (side - 3), "F" * (side - 1) + "G"]
    widths = []

    def act(batch):
        widths.append(len(batch.seeds))
        return np.ones(len(batch.seeds), int)

    with Task.inspect(EnvMaker("FrozenLake-v1", {"desc": lake})).player() as player:
        player.returns(act, range(40))
    assert max(widths) == instances

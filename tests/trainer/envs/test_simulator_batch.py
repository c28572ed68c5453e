"""Training in batched simulators."""

import json
import logging
import signal

import numpy as np
import pytest
import torch

from actserve_evaluation.environments import EnvMaker
from actserve_evaluation.environments.batched import kept
from actserve_evaluation.environments.batched.batch_pool import BatchPool
from actserve_evaluation.environments.instance import EnvRecipe
from actserve_evaluation.environments.pool import PoolLayout
from actserve_policy import InvalidInput, Store
from actserve_trainer import Interrupted, train
from actserve_trainer.envs.simulator_batch import SimulatorBatch
from actserve_trainer.envs.task import Task
from actserve_trainer.sweeps import sweep
from tests import batches
from tests.commands import actserve
from tests.marks import slow_but
from tests.servers import Server

BRIEF = {"evaluations": 1, "eval_episodes": 2, "score_episodes": 2}
SMALL = {"hidden": (16,), "rollout_steps": 4, "discount": 0.8, "learning_rate": 0.02, "critic_learning_rate": 0.05}


def door_at_the_start(kind, tmp_path, algorithm="a2c", settings=SMALL):
    train(algorithm, kind, models=tmp_path, name="doors", steps=4000, keep="last", **settings, **BRIEF)
    policy = Store(tmp_path).load("doors", 1)
    start = np.eye(3)[batches.START]
    return policy.predict({"policy": start} if hasattr(policy.info.observation_space, "entries") else start).action


@pytest.mark.parametrize("kind", slow_but(batches.WITH_LAST_OBSERVATIONS, batches.next_step, batches.IsaacLab))
def test_the_true_last_observation_gives_the_right_policy(kind, tmp_path):
    assert door_at_the_start(kind, tmp_path) == 1


@pytest.mark.parametrize("kind", slow_but([batches.next_step, batches.IsaacLab], batches.next_step))
def test_sac_learns_from_it_too(kind, tmp_path):
    small = {"hidden": (16,), "critic_hidden": (16,), "batch_size": 64, "updates_per_step": 0.1}
    assert door_at_the_start(kind, tmp_path, "sac", small | {"discount": 0.8, "learning_rate": 0.01}) == 1


def test_without_it_the_other_door_looks_better(tmp_path):
    assert door_at_the_start(batches.isaac_lab_by_default, tmp_path) == 0


@pytest.mark.parametrize("kind", batches.IN_NUMPY)
def test_a_table_learns_the_values_that_the_last_observation_gives(kind, tmp_path):
    settings = {"env_kwargs": {"task": "NumberedDoors"}, "discount": 0.5, "episodes": 1500, "keep": "last"}
    train("q-learning", kind, models=tmp_path, name="doors", **settings, **BRIEF)
    q_values = Store(tmp_path).load("doors", 1).predict(batches.START, details=True).details.q_values
    assert q_values == pytest.approx([0.2, 1], abs=0.1)  # the rich room is worth 1 / (1 - 0.5)


def steps_in(maker, count):
    """For each step, what the slots showed before it, and its result. Every action is 1."""
    task = Task.inspect(maker)
    with task.pool:
        envs = SimulatorBatch(task.pool, torch.device("cpu"))
        envs.reset(0)
        with torch.inference_mode():
            return [(envs.observe(), envs.step([torch.ones(envs.size, dtype=torch.int64)])) for _ in range(count)]


def test_a_reset_step_is_not_valid_and_repeats_a_real_observation():
    (first, ending), (repeated, resetting), (_, next_ending) = steps_in(EnvMaker(batches.next_step), 3)
    assert [step.valid.unique().tolist() for step in (ending, resetting, next_ending)] == [[True], [False], [True]]
    assert resetting.terminated.all()  # so that neither returns nor memory pass through it
    assert torch.equal(repeated.observations[0], first.observations[0])


@pytest.mark.parametrize(("kind", "lost"), [(batches.IsaacLab, False), (batches.isaac_lab_by_default, True)])
def test_a_lost_last_observation_is_marked_and_the_steps_own_stands_in(kind, lost):
    ((seen, step),) = steps_in(EnvMaker(kind), 1)
    rooms = seen.observations[0].argmax(1)
    reached = rooms if lost else rooms.masked_fill(rooms == batches.START, batches.RICH)
    assert batches.START in rooms
    assert torch.equal(step.final_observations[0].argmax(1), reached)
    assert step.lost.unique().tolist() == [lost]


def test_tensors_stay_on_their_device_and_no_value_is_read():
    """A tensor on torch's meta device has no values, so reading one or copying it to the CPU raises."""

    class Elsewhere(batches.Reach):
        def reset(self, seed=None, options=None):
            return self.observe(), {}

        def step(self, action):
            flags = action[:, 0] > 0
            return self.observe(), action[:, 0], flags, ~flags, {"final_obs": self.observe()}

        def observe(self):
            return {name: torch.empty(64, size, device="meta") for name, size in (("policy", 1), ("critic", 2))}

    with BatchPool(EnvRecipe(EnvMaker(Elsewhere)), PoolLayout()) as pool:
        envs = SimulatorBatch(pool, torch.device("meta"))
        envs.reset(0)
        steps = [envs.step([envs.observe().observations[-1][:, :1]]) for _ in range(10)]
    assert all(tensor.is_meta for step in steps for tensor in (step.rewards, step.lost, *step.final_observations))


@pytest.mark.parametrize("kind", batches.ALL_KINDS)
def test_training_cuts_off_episodes_that_never_end(kind):
    steps = steps_in(EnvMaker(kind, {"task": "Clock"}, max_episode_steps=3, envs=2), 6)
    assert [seen.observations[0][0].item() for seen, _ in steps] == [0, 1, 2, 0, 1, 2]
    assert [step.final_observations[0][0].item() for _, step in steps] == [1, 2, 3, 1, 2, 3]
    assert [step.truncated.all().item() for _, step in steps] == [False, False, True] * 2


@pytest.mark.parametrize("kind", batches.IN_NUMPY)
def test_masks_hold_in_training_and_reset_steps_are_no_episodes(kind, tmp_path):
    result = train("a2c", kind, models=tmp_path, env_kwargs={"task": "Gates"}, steps=2000, hidden=(16,), **BRIEF)
    assert result.bundle.manifest.needs_mask
    assert np.mean(result.history.training.returns) == pytest.approx(2, abs=0.1)


def test_the_same_seed_gives_the_same_policy_in_a_batch_that_was_used_before(tmp_path):
    first, second = (train("a2c", batches.same_step, models=tmp_path, steps=500, **SMALL, **BRIEF) for _ in range(2))
    assert first.bundle.files == second.bundle.files


@pytest.mark.parametrize(("updates", "length"), [(2, 8), (60, 8), (60, 200)])
def test_evaluations_in_thousands_of_slots_fit_the_budget(updates, length, tmp_path):
    steps = 2048 * 4 * updates
    settings = {"envs": 2048, "steps": steps, "env_kwargs": {"max_episode_length": length}}
    kept.close()
    result = train("a2c", batches.Reach, models=tmp_path, **settings, **SMALL)
    checked = 2 * 3
    beside_training = (kept.find(EnvMaker(batches.Reach, settings["env_kwargs"])).env.calls - checked) * 2048 - steps
    assert result.evaluation_steps == beside_training <= steps
    assert result.score.episodes == 100
    assert (len(result.history.evaluation.returns) > 3) == (updates > 5 * length)


def test_a_resumed_run_goes_on_with_new_episodes_and_says_so(tmp_path, caplog):
    def interrupt(progress):
        if progress.share >= 0.5:
            signal.raise_signal(signal.SIGINT)

    settings = {"models": tmp_path, "steps": 2560, "evaluations": 2, **SMALL}
    with pytest.raises(Interrupted) as stop:
        train("a2c", batches.Reach, on_progress=interrupt, **settings)
    kept.close()
    with caplog.at_level(logging.INFO):
        result = train("a2c", batches.Reach, resume=True, **settings)
    assert (stop.value.published.steps, result.steps, result.ending) == (1280, 2560, "budget")
    assert "cannot be saved, so the run goes on with new episodes" in caplog.text


def test_an_import_is_scored_in_a_batch(tmp_path):
    (tmp_path / "q.csv").write_text("0.0,0.5\n" * 3)
    options = "--env", f"{batches.__file__}:next_step", "--env-kwargs", '{"task": "NumberedDoors"}'
    actserve("import", "q.csv", "--name", "doors", *options, cwd=tmp_path)
    assert Store(tmp_path / "models").manifest("doors", 1).score.mean_return == pytest.approx(1 / 3, abs=0.15)


@pytest.mark.slow
def test_a_sweep_trains_and_scores_in_a_batch(tmp_path):
    (tmp_path / "sweep.toml").write_text(
        f"algorithm = 'q-learning'\nenv = '{batches.__file__}:same_step'\nseeds = 1\n[search]\ndiscount = [0.0, 0.5]\n"
        "[settings]\nepisodes = 600\nkeep = 'last'\nscore_episodes = 2000\nenv_kwargs = {task = 'NumberedDoors'}"
    )
    swept = sweep(tmp_path / "sweep.toml", models=tmp_path / "models", workers=1)
    assert [entry.failures for entry in swept.ranking] == [{}, {}]
    assert swept.score.mean_return == pytest.approx(0.4, abs=0.04)  # within one step, door 0 earns more


def test_monte_carlo_returns_are_refused(tmp_path):
    with pytest.raises(InvalidInput, match="one episode at a time"):
        train("a2c", batches.next_step, models=tmp_path, returns="monte-carlo")


ONCE = """
from tests.batches import Reach

made = []

def make(num_envs):
    assert not made, "the simulation context already exists"
    made.append(Reach(num_envs))
    return made[0]
"""


def test_a_simulator_that_can_be_made_only_once_is_trained_gated_served_and_scored(tmp_path):
    (tmp_path / "arm.py").write_text(ONCE)
    training = "train", "a2c", "arm.py:make", "--envs", 48, "--hidden", 16, "--rollout-steps", 4, "--json"
    actserve(*training, "--steps", 200, cwd=tmp_path)
    gated = actserve(*training, "--steps", 20_000, "--learning-rate", 0.02, "--promote", cwd=tmp_path)
    assert json.loads(gated.stdout)["live"] == 2
    checked = json.loads(actserve("check", "arm.py:make", "--json", cwd=tmp_path).stdout)
    assert (checked["batch"]["slots"], checked["batch"]["device"]) == (48, "cpu")
    with Server(tmp_path / "models") as server:
        scoring = "eval", "arm-a2c", "--server", server.address, "--env", "arm.py:make", "--report", "report"
        actserve(*scoring, "--episodes", 100, "--min-return", -0.3, cwd=tmp_path)  # doing nothing earns -5/3

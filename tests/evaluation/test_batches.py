"""Checking batched simulators, and playing whole episodes in them."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, TimeLimit

from actserve_evaluation.comparison import Terms, compare
from actserve_evaluation.environments import EnvMaker
from actserve_evaluation.environments.batched import kept
from actserve_evaluation.environments.checking import check
from actserve_evaluation.environments.instance import EnvFailed, EnvRecipe
from actserve_evaluation.episodes import Player
from actserve_evaluation.tasks import Variant
from actserve_policy import InvalidInput
from tests import batches


def always_1(batch):
    return np.ones(len(batch.seeds), int)


def played(maker, episodes, act=always_1, **recipe):
    with Player(check(EnvRecipe(maker, **recipe))) as player:
        return list(player.play(act, range(episodes)))


@pytest.mark.parametrize("kind", batches.ALL_KINDS)
def test_short_episodes_are_not_favoured(kind):
    # Among the first 64 to end in 64 slots, nearly all would be short ones.
    outcomes = played(EnvMaker(kind, {"task": "Fuse"}, envs=64), 200)
    assert sorted(outcome.seed for outcome in outcomes) == list(range(200))
    assert {(outcome.total, outcome.length, outcome.truncated) for outcome in outcomes} == {(1, 1, 0), (19, 19, 0)}
    assert np.mean([outcome.total for outcome in outcomes]) == pytest.approx(10, abs=2)  # three standard errors


@pytest.mark.parametrize("kind", batches.ALL_KINDS)
def test_an_episode_that_never_ends_is_cut_off(kind):
    outcomes = played(EnvMaker(kind, {"task": "Clock"}, max_episode_steps=7, envs=4), 6)
    assert [(outcome.total, outcome.truncated) for outcome in outcomes] == [(7, True)] * 6


@pytest.mark.parametrize("kind", batches.IN_NUMPY)
def test_masks_hold_in_played_and_in_idle_slots(kind):
    outcomes = played(EnvMaker(kind, {"task": "Gates"}), 20, lambda batch: batch.masks.argmax(1))
    assert {outcome.total for outcome in outcomes} == {1, 2, 3}


@pytest.mark.parametrize("kind", batches.IN_NUMPY)
def test_numbers_in_info_are_those_of_the_episode(kind):
    for outcome in played(EnvMaker(kind, {"task": "Fuse"}), 20, info_keys=("length",)):
        assert (outcome.numbers["length"].count, outcome.numbers["length"].last) == (outcome.length, outcome.length)


def test_a_few_episodes_are_spread_over_the_slots():
    class Terrains(batches.Reach):
        def step(self, action):
            observations, rewards, *rest = super().step(action)
            return observations, rewards.new_tensor(range(self.num_envs)), *rest

    outcomes = played(EnvMaker(Terrains, {"max_episode_length": 1}, envs=1000), 50, lambda batch: batch.steps[:, None])
    assert np.mean([outcome.total for outcome in outcomes]) == pytest.approx(500, abs=125)


def test_episodes_are_whole_where_a_reset_staggers_them():
    class Staggered(batches.Reach):
        def reset(self, seed=None, options=None):
            result = super().reset()
            self.episode_length_buf.random_(self.max_episode_length)
            return result

    outcomes = played(EnvMaker(Staggered), 64, lambda batch: batch.steps[:, None])
    assert {outcome.length for outcome in outcomes} == {5}


def test_a_batch_is_made_again_only_for_other_arguments():
    made = []

    def factory(lengths):
        made.append(lengths[0])
        return batches.Reach(max_episode_length=lengths[0])

    maker = EnvMaker(factory, {"lengths": [2]})
    limits = [check(maker).facts.step_limit for _ in range(2)]
    maker.kwargs["lengths"][0] = 3
    assert (*limits, check(maker).facts.step_limit) == (2, 2, 3)
    assert made == [2, 3]


def test_a_batch_is_made_again_once_a_variable_that_its_factory_reads_has_changed():
    config = {"length": 2}

    def length():
        return config["length"]

    maker = EnvMaker(lambda: batches.Reach(max_episode_length=length()))
    assert check(maker).facts.step_limit == 2
    config["length"] = 3
    assert check(maker).facts.step_limit == 3


def test_slots_come_from_the_option_or_else_from_the_factory():
    def without_default(num_envs):
        return batches.Reach(num_envs)

    assert check(EnvMaker(batches.next_step, envs=3)).batch.slots == 3
    kept.close()
    assert check(EnvMaker(batches.next_step), concurrency=1).batch.slots == 16
    assert check(EnvMaker(without_default)).batch.slots == 64
    fixed = check(EnvMaker(lambda: batches.Reach(5), envs=8))
    assert fixed.batch.slots == 5
    assert "has 5 slots, not 8" in fixed.notes()[0]


def test_the_check_finds_the_limit_the_seeding_and_lost_observations():
    timed = check(EnvMaker(lambda: SyncVectorEnv([lambda: TimeLimit(batches.Clock(), 12)] * 2)))
    assert (timed.facts.step_limit, timed.batch.repeats, timed.batch.loses_last_observations) == (12, True, False)
    reach = check(EnvMaker(batches.Reach))
    assert (reach.facts.step_limit, reach.batch.repeats, reach.batch.loses_last_observations) == (5, False, True)


def test_a_registered_batch_is_played_without_the_wrappers_of_make(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Reach-v0", batches.Reach)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    outcomes = played(EnvMaker(spec.id, max_episode_steps=3), 70, lambda batch: batch.steps[:, None])
    assert {outcome.length for outcome in outcomes} == {3}


def normalized_batch():
    return gymnasium.wrappers.vector.NormalizeObservation(batches.next_step(2))


def normalized_slots():
    return SyncVectorEnv([lambda: NormalizeObservation(batches.Doors())] * 2)


def normalized_by_sb3():
    from stable_baselines3.common.vec_env import VecNormalize

    return VecNormalize(batches.sb3(2))


def wrong_about_its_mode():
    env = batches.ManiSkill()
    env.auto_reset = None
    env.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    return env


def with_a_wrong_space():
    env = batches.ManiSkill()
    env.single_observation_space = gymnasium.spaces.Box(0, 1, (4,))
    return env


@pytest.mark.parametrize(
    ("factory", "cause"),
    [
        (normalized_batch, "normalises by NormalizeObservation"),
        (normalized_slots, "normalises by NormalizeObservation"),
        (normalized_by_sb3, "normalises by VecNormalize"),
        (wrong_about_its_mode, "If it resets in the same step, set its metadata"),
        (with_a_wrong_space, "gave a wrong observation"),
    ],
)
def test_a_batch_that_would_give_wrong_results_is_refused(factory, cause):
    with pytest.raises(InvalidInput, match=cause):
        check(EnvMaker(factory))


def test_a_batch_that_fails_is_closed_and_not_used_again():
    made = []

    class Brittle(batches.Reach):
        closed = False

        def step(self, action):
            if action.any():
                raise RuntimeError("the solver diverged")
            return super().step(action)

        def close(self):
            self.closed = True

    def factory():
        made.append(Brittle())
        return made[-1]

    with pytest.raises(EnvFailed, match=r"the step of .* failed with RuntimeError: the solver diverged"):
        played(EnvMaker(factory), 2, lambda batch: np.ones((len(batch.seeds), 1)))
    check(EnvMaker(factory))
    assert [env.closed for env in made] == [True, False]


@pytest.fixture
def rules(tmp_path):
    source = """
def near(observation): return observation["policy"]
def far(observation): return -observation["policy"]
def pay(observation): return 1
"""
    (tmp_path / "rules.py").write_text(source)
    return f"{tmp_path / 'rules.py'}:"


def test_a_batch_that_repeats_gives_both_sides_the_same_episodes(rules):
    terms = Terms(Variant(batches.same_step, {"task": "Fuse"}), episodes=40)
    comparison = compare(rules + "pay", rules + "pay", terms)
    assert (comparison.paired, comparison.difference, tuple(comparison.interval)) == (True, 0, (0, 0))


def test_drift_in_a_batch_favours_neither_side(rules):
    terms = Terms(Variant(batches.Reach, {"drift": 10.0}), episodes=100)
    same = compare(rules + "near", rules + "near", terms)
    assert (same.paired, same.difference) == (False, 0)
    assert compare(rules + "near", rules + "far", Terms(Variant(batches.Reach))).verdict == "better"

"""Training in environments with several agents."""

import numpy as np
import pytest
import torch

from actserve_evaluation.scoring import evaluate
from actserve_evaluation.tasks import Variant
from actserve_policy.errors import InvalidInput
from actserve_policy.store import Store
from actserve_trainer import train
from actserve_trainer.run.simulator_run import SimulatorRun
from actserve_trainer.settings.resolving import resolve_settings
from tests import games
from tests.bundles import table_bundle
from tests.games import Messenger, Nim, Recall, RockPaperScissors, Shifts
from tests.marks import slow_but

FILE = games.__file__
SMALL = {"hidden": (32,), "evaluations": 2, "eval_episodes": 20, "score_episodes": 20}
ROLLOUTS = {"envs": 32, "rollout_steps": 16}


def run_of(algorithm, env, **given):
    return SimulatorRun(algorithm, env, resolve_settings(algorithm, "game", SMALL | ROLLOUTS | given))


def trained(folder, algorithm, env, **given):
    small = SMALL if algorithm == "bc" else SMALL | ROLLOUTS
    run = train(algorithm, env, name="p", models=folder, **small | given)
    return run, Store(folder).load("p", run.version)


def test_a_trajectory_holds_each_agents_own_steps_and_no_others():
    learner = run_of("ppo", Shifts)._learner
    data = learner.collector.next(learner.policy)
    valid = data.valid.T.flatten()
    (observations,) = data.observations
    (actions,) = data.actions
    assert torch.equal(data.rewards, (observations == actions).float())
    assert not data.masks.gather(2, (observations[..., None] + 1) % 3).any()
    ends = data.ended.T.flatten()[valid].nonzero().flatten()
    lengths = ends.diff(prepend=torch.tensor([-1]))
    assert sorted(lengths.tolist()) == [2] * 64 + [3] * 128
    assert torch.equal(data.truncated.T.flatten()[ends], lengths == 2)


@pytest.mark.parametrize("algorithm", slow_but(["ppo", "a2c", "sac", "bc"], "ppo"))
def test_a_team_whose_agents_come_and_go_learns_its_task(tmp_path, algorithm):
    given = {
        "ppo": {"steps": 6000},
        "a2c": {"steps": 30_000},
        "sac": {"steps": 1500, "envs": 1, "critic_hidden": (32, 32)},
        "bc": {"steps": 1000, "teacher": f"{FILE}:name_it", "gradient_steps": 300},
    }[algorithm]
    run, policy = trained(tmp_path, algorithm, Shifts, **given)
    assert (run.score.mean_return, policy.info.sample) == (8, False)
    assert 0 < run.history.training.returns[-1] <= 8


@pytest.mark.parametrize("rule", ["sarsa", "q-learning"])
def test_a_table_learns_from_rewards_that_come_in_the_others_turn(tmp_path, rule):
    given = {"episodes": 600, "discount": 0.5, "learning_rate": 1, "final_learning_rate": 1, "evaluations": 1}
    train(rule, Nim, name="p", models=tmp_path, others=f"{FILE}:best_move", **given)
    details = Store(tmp_path).load("p").predict_batch([3, 2, 7], details=True).details
    np.testing.assert_allclose(details.q_values[0], [-1, -1])
    assert details.q_values[1:].argmax(1).tolist() == [1, 0]
    np.testing.assert_allclose(details.q_values[1:, 1], [1, -0.5])


def test_a_team_learns_into_one_table(tmp_path):
    run = train("q-learning", Shifts, models=tmp_path, episodes=200, discount=0.5, evaluations=1)
    assert (run.score.mean_return, run.steps) == (8, 8 * 200)


@pytest.mark.slow
@pytest.mark.parametrize("memory", [{"memory": "gru"}, {"frames": 2}], ids=str)
def test_each_agent_has_a_memory_of_its_own(tmp_path, memory):
    run, _ = trained(tmp_path, "ppo", Recall, steps=30_000, **memory)
    assert run.score.mean_return > -0.2  # the best without memory is -1


def test_one_group_learns_to_play_with_a_version_of_another(tmp_path):
    store = Store(tmp_path)
    store.publish("speaker", table_bundle([[0, 0, 1], [0, 1, 0]]))
    run, policy = trained(tmp_path, "ppo", Messenger, agents="listener", others="speaker", steps=3000)
    assert [policy.predict(word).action for word in (2, 1)] == [0, 1]
    assert (run.score.mean_return, policy.info.env.seating.others) == (1, ("speaker@1",))
    again = Variant(Messenger, find_policy=store.load).maker(policy.info)
    assert evaluate(policy, again, range(20)).returns.mean() == 1


def test_self_play_finds_the_best_moves_and_never_reports_its_own_return(tmp_path):
    run, policy = trained(tmp_path, "ppo", Nim, self_play=True, steps=15_000)
    assert [policy.predict(stones).action for stones in (2, 4, 5, 7)] == [2, 1, 2, 1]
    assert policy.info.sample
    assert run.history.training.returns == []
    assert run.history.evaluation.returns[-1] > 0.5


@pytest.mark.slow
def test_self_play_settles_where_best_replies_would_cycle(tmp_path):
    class Biased(RockPaperScissors):
        """A game between rock and scissors counts double, so the equilibrium is 1/4, 1/2, 1/4."""

        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            stake = 2 if set(actions.values()) == {0, 2} else 1
            return observations, {agent: stake * reward for agent, reward in rewards.items()}, *rest

    train("ppo", Biased, name="p", models=tmp_path, self_play=True, steps=800_000)
    probabilities = Store(tmp_path).load("p").predict(1, details=True).details.probabilities
    np.testing.assert_allclose(probabilities, [0.25, 0.5, 0.25], atol=0.06)


def test_the_best_evaluated_policy_is_kept_only_if_it_beats_the_last():
    run = run_of("ppo", RockPaperScissors, self_play=True)

    def always(sign):
        return run._learner.parameters() | {"actor_output.bias": 30 * np.eye(3, dtype="f")[sign]}

    for last, best, kept in (0, 1, 1), (1, 0, 1), (2, 2, 2):
        play = run._judge.final()
        assert max(last, best, key=lambda sign: play(always(sign))) == kept


def test_a_run_goes_on_from_its_state_exactly_with_its_pool():
    def learner():
        return run_of("ppo", Nim, self_play=True, steps=4000)._learner

    def advance(learner, until):
        while learner.progress < until:
            learner.advance(until)

    whole = learner()
    advance(whole, 0.5)
    resumed = learner()
    resumed.restore(whole.state())
    for each in whole, resumed:
        advance(each, 1)
    assert whole.state()["opponents.size"] > 4
    np.testing.assert_equal(resumed.state(), whole.state())


@pytest.mark.parametrize(
    ("env", "given", "expected"),
    [
        (Shifts, {}, {"discount": 0.99}),
        (Recall, {"max_episode_steps": 1}, {"discount": 0.9}),
        (Nim, {"self_play": True}, {"discount": 1, "rollout_steps": 128}),
        (Nim, {"self_play": True, "steps": 300_000}, {"rollout_steps": 32}),
    ],
)
def test_the_defaults_fit_the_games_length_and_the_budget(env, given, expected):
    run = SimulatorRun("ppo", env, resolve_settings("ppo", "game", given))
    assert run._settings.model_dump(include=set(expected)) == expected


@pytest.mark.parametrize(
    ("algorithm", "env", "given", "message"),
    [
        ("ppo", Nim, {}, "no team: train ppo with `self_play=True`"),
        ("a2c", Shifts, {"returns": "monte-carlo"}, "for one agent"),
        ("sac", Shifts, {"her": True}, "for one agent"),
    ],
)
def test_what_does_not_fit_a_game_is_refused(algorithm, env, given, message):
    with pytest.raises(InvalidInput, match=message):
        run_of(algorithm, env, **given)

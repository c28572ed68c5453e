"""Scores and comparisons in environments with several agents."""

import random
from collections import Counter

import numpy as np
import pytest

from actserve_evaluation import gate
from actserve_evaluation.baselines import random_actor
from actserve_evaluation.comparison import Terms, compare, play_rounds
from actserve_evaluation.environments.checking import check
from actserve_evaluation.environments.instance import EnvFailed
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.games.player import GamePlayer
from actserve_evaluation.scoring import evaluate
from actserve_evaluation.tasks import Variant
from actserve_policy.description import EnvSpec, Seating
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Discrete
from actserve_policy.store import Store
from tests import games
from tests.bundles import table_bundle
from tests.games import Messenger, Nim, RockPaperScissors, Shifts, signs

FILE = games.__file__
TIC_TAC_TOE = "pettingzoo:classic/tictactoe-v3"
SIGNS = Variant(f"{FILE}:RockPaperScissors")


def player(env, limit=None, width=None, **seating):
    return GamePlayer(check(EnvMaker(env, max_episode_steps=limit, seating=Seating(**seating))), width=width)


def played(player, act, seeds):
    with player:
        return sorted(player.play(act, seeds, record=100), key=lambda outcome: outcome.seed)


def test_agents_join_and_leave_and_the_score_is_the_teams():
    (game,) = played(player(Shifts), lambda batch: batch.observations, [0])
    assert (game.total, game.length) == (8, 4)
    episodes = [(each.agent, each.length, each.total, each.truncated) for each in game.episodes]
    assert episodes == [("worker_0", 3, 3, False), ("worker_1", 3, 3, False), ("worker_2", 2, 2, True)]
    assert [each.last_observation is not None for each in game.episodes] == [False, False, True]


def test_the_loser_gets_its_last_reward_without_acting():
    first, second = played(player(Nim, others=(f"{FILE}:best_move",)), lambda batch: batch.steps * 0 + 2, [0, 1])
    assert [(step.observation, step.reward) for step in first.steps] == [(7, 0), (3, -1)]
    assert [(step.observation, step.reward) for step in second.steps] == [(6, 0), (3, -1)]
    assert [(game.total, game.truncated) for game in (first, second)] == [(-1, False)] * 2


def test_the_step_limit_truncates_the_agent_that_waits_too():
    games = played(player(Nim, limit=3, others=(f"{FILE}:take_one",)), lambda batch: batch.steps * 0 + 1, [0, 1])
    episodes = [game.episodes[0] for game in games]
    assert [(each.length, each.truncated, each.last_observation) for each in episodes] == [(2, True, 4), (1, True, 4)]


@pytest.mark.parametrize("env", [TIC_TAC_TOE, Shifts])
def test_a_seed_gives_the_same_game_however_many_are_played_at_once(env):
    def returns(width):
        with player(env, width=width) as playing:
            return playing.returns(random_actor(playing.env.facts.action_space), range(40)).tolist()

    assert returns(1) == returns(16)
    assert len(set(returns(16))) > 2


def test_a_game_of_pettingzoos_goes_as_in_its_own_loop():
    import pettingzoo

    for game in played(player(TIC_TAC_TOE, others=(f"{FILE}:first_free",)), random_actor(Discrete(9)), range(20)):
        (own,) = game.episodes
        moves = iter(own.steps)
        env = pettingzoo.make("aec", "classic/tictactoe-v3")
        env.reset()
        total = 0
        for agent in env.agent_iter():
            observation, reward, terminated, _, _ = env.last()
            total += reward * (agent == own.agent)
            env.step(
                None if terminated else next(moves).action if agent == own.agent else games.first_free(observation)
            )
        assert (total, list(moves)) == (game.total, [])


def test_an_illegal_move_is_punished_as_the_game_says():
    with player(TIC_TAC_TOE, others=(f"{FILE}:first_free",)) as playing:
        assert playing.returns(lambda batch: batch.steps * 0, range(2)).tolist() == [-1, -1]


def test_agents_that_differ_are_refused_by_their_groups():
    with pytest.raises(InvalidInput, match=r"speaker \(observations: Discrete, 0 to 1; .*; listener \(.*`agents=`"):
        check(EnvMaker(Messenger))


@pytest.mark.parametrize(
    ("env", "seating", "message"),
    [
        (Messenger, {"agents": ("driver",)}, "has no agent 'driver': it has speaker, listener"),
        (Messenger, {"agents": ("speaker",), "others": ("speaker=random",)}, "in both"),
        (Shifts, {"agents": ("worker",), "others": ("random",)}, "no agent left"),
        (Nim, {"agents": ("player_0",), "self_play": True}, "does not go with"),
        (Nim, {"others": ("rules.py",)}, "name the function"),
        ("CartPole-v1", {"self_play": True}, "has one agent"),
        ("pettingzoo:classic/tictactoe-v1", {}, "Available version: v3"),
        ("tests.games:classic/tictactoe-v1", {}, "Available version: v3"),
    ],
)
def test_wrong_seats_are_refused(env, seating, message):
    with pytest.raises(InvalidInput, match=message):
        check(EnvMaker(env, seating=Seating(**seating)))


def test_teams_are_sides():
    class Doubles(RockPaperScissors):
        possible_agents = ("red_0", "blue_0", "red_1", "blue_1")

        def step(self, actions):
            result = self._all(1), self._all(0), self._all(True), self._all(False), self._all({})
            self.agents = []
            return result

    assert player(Doubles, self_play=True).roster.sides == ((0, 2), (1, 3))


def test_games_that_interfere_are_played_one_at_a_time():
    class Dice(Shifts):
        def reset(self, seed=None, options=None):
            random.seed(seed)
            return super().reset(0)

        def _show(self):
            self.rng = np.random.default_rng(random.getrandbits(32))
            return super()._show()

    checked = check(EnvMaker(Dice))
    assert (checked.layout.width, checked.widest) == (1, 1)
    assert "global generator" in checked.notes()[0]
    assert check(EnvMaker(Shifts)).layout.width > 1


def test_a_reward_that_is_not_finite_is_an_error():
    class Broken(Nim):
        def move(self, agent, action):
            self.rewards[agent] = np.nan
            return True

    with pytest.raises(EnvFailed, match="not finite"):
        check(EnvMaker(Broken))


def test_a_rule_that_only_a_bundle_names_is_never_run():
    seating = Seating(agents=("listener",), others=(f"speaker={FILE}:say_the_door_backwards",))
    spec = EnvSpec(id=f"{FILE}:Messenger", max_episode_steps=10, seating=seating)
    policy = table_bundle([[0, 0], [0, 1], [1, 0]], env=spec).open("listener", 1)
    with pytest.raises(InvalidInput, match="only runs if you name it with `others=`"):
        evaluate(policy, Variant(spec.id).maker(policy.info), range(10))
    named = Variant(spec.id, others=seating.others).maker(policy.info)
    assert evaluate(policy, named, range(10)).returns.tolist() == [1] * 10


def test_two_players_meet_from_both_seats():
    best = f"{FILE}:best_move"
    won = compare(best, f"{FILE}:take_one", Terms(Variant(Nim), episodes=10))
    assert (won.verdict, won.difference, vars(won.games)) == ("better", 2, {"wins": 20, "draws": 0, "losses": 0})
    even = compare(best, best, Terms(Variant(Nim), episodes=10))
    assert (even.verdict, vars(even.games)) == ("within margin", {"wins": 10, "draws": 0, "losses": 10})


@pytest.mark.parametrize(
    ("variant", "sample"),
    [(Variant(Nim), True), (Variant(Nim, {"stones": [4, 5, 6, 7]}), False), (Variant(RockPaperScissors), True)],
    ids=["one game", "chance and nothing hidden", "hidden moves"],
)
def test_a_match_samples_unless_greedy_games_vary_and_nothing_is_hidden(variant, sample):
    assert compare("random", "random", Terms(variant, episodes=2)).conditions["sample"] is sample


def test_a_mixed_strategy_is_scored_by_its_draws():
    mostly_rock = signs(2, 1, 1).open("signs", 1)
    paper = signs(0, 1, 0).open("signs", 2)
    drawn = compare(paper, mostly_rock, Terms(SIGNS, episodes=500))
    assert drawn.interval.low < 2 * (0.5 - 0.25) < drawn.interval.high < 1
    assert compare(paper, mostly_rock, Terms(SIGNS, episodes=10, sample=False)).difference == 2


def test_the_gate_refuses_a_candidate_that_goes_round_in_a_circle(tmp_path):
    store = Store(tmp_path)
    for shares in (1, 0, 0), (0, 1, 0), (0, 0, 1):
        store.publish("signs", signs(*shares))

    def judge(candidate, live):
        return compare(candidate, live, Terms(SIGNS, episodes=10), predecessors=gate.predecessors_of(store, live))

    assert gate.promote(store, "signs", 2, judge).live
    scissors = gate.promote(store, "signs", 3, judge)
    assert (scissors.live, scissors.comparison.games.wins, scissors.comparison.verdict) == (False, 20, "worse")
    (rock,) = scissors.comparison.predecessors
    assert (rock.conditions["against"], rock.candidate_mean, rock.baseline_mean) == ("signs@1", -1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("chances", [(0.5, 0, 0.5), (0.02, 0.96, 0.02)], ids=["no draws", "mostly draws"])
def test_equal_players_are_seldom_called_better(chances):
    rng = np.random.default_rng(0)

    def play(seeds):
        returns = rng.choice([-1.0, 0, 1], (len(seeds), 2), p=chances)
        return np.stack([returns, -returns])

    verdicts = Counter(play_rounds(("a", "b"), play, Terms()).verdict for _ in range(2000))
    assert verdicts["better"] <= 0.025 * 2000

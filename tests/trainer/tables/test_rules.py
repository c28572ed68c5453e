from collections import Counter

import pytest

from actserve_trainer.tables import rules

ALL = [True] * 3


def loop_settings(rule):
    return rules.LoopSettings(rule, 3, 100, 0.5, 1, False, 0, 1, 1)


def chosen(q, allowed, epsilon):
    """How often each action comes up over 600 evenly spread values of u."""
    return Counter(rules.epsilon_greedy(q, 0, allowed, 0, 3, epsilon, (i + 0.5) / 600) for i in range(600))


def test_the_target_bootstraps_until_termination():
    assert rules.td_target(-1.0, q_next=-10.0, terminated=False, discount=0.9) == -10.0
    assert rules.td_target(-1.0, q_next=-10.0, terminated=True, discount=0.9) == -1.0


def test_epsilon_greedy_draws_among_ties_and_only_allowed_actions():
    assert chosen([1, 5, 2], ALL, 0.3) == {0: 60, 1: 480, 2: 60}
    assert chosen([0, 0, 0], ALL, 0) == {0: 200, 1: 200, 2: 200}
    assert chosen([1, 5, 2], [True, False, True], 0.5) == {0: 150, 2: 450}


@pytest.mark.parametrize(("q", "allowed"), [([1, 5, 2], ALL), ([5, 5, 2], ALL), ([1, 5, 2], [True, False, True])])
def test_the_chance_of_an_action_is_how_often_it_is_drawn(q, allowed):
    chances = [rules.action_probability(q, 0, allowed, 0, 3, 0.3, action) for action in range(3)]
    assert chances == pytest.approx([chosen(q, allowed, 0.3)[action] / 600 for action in range(3)])


@pytest.mark.parametrize(
    ("rule", "allowed", "q_next"),
    [
        (rules.SARSA, ALL, 2),  # u = 0 explores to the first action, and Sarsa bootstraps from that
        (rules.Q_LEARNING, ALL, 12),
        (rules.Q_LEARNING, [True, True, False], 4),
        (rules.EXPECTED_SARSA, ALL, 0.5 * 12 + 0.5 * 6),
        (rules.EXPECTED_SARSA, [True, True, False], 0.5 * 4 + 0.5 * 3),
    ],
)
def test_one_update(rule, allowed, q_next):
    q = [10.0, 0, 0, 2, 4, 12]
    action = rules.learn(loop_settings(rule), q, 0, 1.0, False, 3, allowed, 0, learning_rate=0.25, epsilon=0.5, u=0.0)
    assert (action, q) == (0, [10 + 0.25 * (1 + 0.5 * q_next - 10), 0, 0, 2, 4, 12])


def test_sarsa_takes_the_action_it_bootstrapped_from_even_if_the_update_dethrones_it():
    for rule, next_action in [(rules.SARSA, 0), (rules.Q_LEARNING, 1)]:
        q = [1.0, 0.9, 0]
        assert (
            rules.learn(loop_settings(rule), q, 0, -5.0, False, 0, ALL, 0, learning_rate=1, epsilon=0, u=0.5)
            == next_action
        )
        assert q[0] == -4.5


def test_the_first_updates_average_until_the_step_size_is_larger():
    updates = [0, 2**16 - 1]
    assert [rules.step_size(updates, 0, 0.3, average_first=True) for _ in range(5)] == [1, 1 / 2, 1 / 3, 0.3, 0.3]
    assert rules.step_size(updates, 1, 1e-9, average_first=True) == 1e-9
    assert updates == [5, 2**16 - 1]
    assert rules.step_size([0], 0, 0.3, average_first=False) == 0.3

import pytest
import torch

from actserve_trainer.data.returns import lambda_returns, standardized, standardized_by_episode

NO = False
YES = True


def returns(terminated, ended, lam):
    """Rewards of 1, 2 and 4 lead to states worth 10, 20 and 40, with a discount of a half."""
    rewards = torch.tensor([[1.0], [2.0], [4.0]])
    flags = torch.tensor([terminated, ended])[..., None]
    return lambda_returns(rewards, rewards * 10, *flags, discount=0.5, lam=lam).flatten().tolist()


def test_n_step_returns_bootstrap_at_the_end_of_the_rollout():
    assert returns([NO] * 3, [NO] * 3, lam=1) == [1 + 14 / 2, 2 + 24 / 2, 4 + 40 / 2]


def test_lambda_zero_trusts_the_critic_after_one_step():
    assert returns([NO] * 3, [NO] * 3, lam=0) == [1 + 10 / 2, 2 + 20 / 2, 4 + 40 / 2]


def test_lambda_mixes_the_critic_with_the_next_return():
    assert returns([NO] * 3, [NO] * 3, lam=0.5) == [1 + (10 + 13) / 4, 2 + (20 + 24) / 4, 24]


def test_nothing_follows_termination():
    assert returns([NO, YES, YES], [NO, YES, YES], lam=1) == [1 + 2 / 2, 2, 4]


def test_a_time_limit_bootstraps_but_takes_nothing_from_the_next_episode():
    assert returns([NO] * 3, [NO, YES, NO], lam=1) == [1 + 12 / 2, 2 + 20 / 2, 24]


@pytest.mark.parametrize("values", [[5.0], [5.0, 5.0]])
def test_standardising_equal_values_gives_zeros(values):
    assert standardized(torch.tensor(values)).tolist() == [0] * len(values)


def test_each_episode_is_standardised_on_its_own():
    values = torch.tensor([[3.0], [1], [7], [10], [30]])
    ended = torch.tensor([[NO], [YES], [YES], [NO], [YES]])
    assert standardized_by_episode(values, ended).flatten().tolist() == [1, -1, 0, -1, 1]

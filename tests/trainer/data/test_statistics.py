"""The running statistics, and that no unit, offset, constant or wild value spoils them."""

import pytest
import torch

from actserve_trainer.data.episode_totals import EpisodeTotals
from actserve_trainer.data.normalizer import Normalizer
from actserve_trainer.data.reward_scale import RewardScale
from actserve_trainer.data.trajectory import Trajectory


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def fitted(*batches):
    normalizer = Normalizer(torch.zeros(batches[0].shape[1]), batches[0].dtype)
    for batch in batches:
        normalizer.observe(batch)
    return normalizer


def earning(rewards, ended=None):
    """One slot's steps, of which by default each is an episode."""
    rewards = torch.as_tensor(rewards).float()[:, None]
    ended = torch.ones_like(rewards, dtype=torch.bool) if ended is None else torch.tensor(ended).bool()[:, None]
    return Trajectory([], None, [], rewards, ended, torch.zeros_like(ended), None, [], {})


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-12, 0), (1e20, 0), (1e-3, 1e9)])
def test_no_unit_or_offset_changes_what_the_network_sees(unit, offset):
    values = normal(50, 3)
    raw = values * unit + offset
    expected = (values - values.mean(0)) / values.std(0, correction=0)
    torch.testing.assert_close(fitted(*raw.split([1, 9, 40]))(raw), expected.float(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("constant", [0, 0.1, -7e8])
def test_a_constant_element_is_ignored_until_it_varies(constant):
    still = torch.full((777, 1), constant, dtype=torch.float64)
    assert fitted(still, still)(still[:1] + 1e-5).item() == 0
    still[5] += 1
    assert fitted(still[10:], still)(still[5:6]).item() == 10


@pytest.mark.parametrize("batch", [0, 1])
@pytest.mark.parametrize("row", [0, 1000])
def test_one_wild_observation_barely_moves_the_statistics(batch, row):
    batches = normal(2, 2048, 1)
    batches[batch, row] = 1e6
    normalizer = fitted(*batches)
    assert (normalizer.mean.item(), normalizer.scale.item()) == pytest.approx((0, 1), abs=0.07)


def test_a_change_that_a_whole_batch_shares_counts_at_once():
    assert 1 / fitted(normal(500, 1), 1e6 + normal(500, 1)).scale.item() == pytest.approx(5e5, rel=1e-3)


def test_the_rewards_unit_is_the_root_mean_square_of_their_discounted_sums():
    scale = RewardScale(discount=0.5, slots=1)
    scale(earning([2, 2, 4], ended=[0, 1, 0]))
    rewards, unit = scale(earning([1], ended=[0]))
    assert unit.item() == pytest.approx(((2**2 + 3**2 + 4**2 + 3**2) / 4) ** 0.5)
    assert rewards.item() == pytest.approx(1 / unit.item())


@pytest.mark.parametrize("earlier_batches", [0, 3])
def test_one_wild_reward_counts_for_a_hundred_ordinary_ones(earlier_batches):
    scale = RewardScale(discount=0.99, slots=0)
    for _ in range(earlier_batches):
        scale(earning([1] * 1000))
    rewards, unit = scale(earning([1] * 999 + [-1e9]))
    assert (rewards * unit)[-2:, 0].tolist() == pytest.approx([1, -100])


def test_a_large_reward_that_recurs_soon_counts_in_full():
    scale = RewardScale(discount=0.99, slots=0)
    counted = [torch.mul(*scale(earning([1, 1, 1e6])))[-1].item() for _ in range(4)]
    assert counted == pytest.approx([1e2, 1e4, 1e6, 1e6])


def test_the_first_reward_of_a_sparse_task_counts_in_full():
    scale = RewardScale(discount=0.99, slots=0)
    assert scale(earning([0, 0]))[1] == 1
    assert torch.mul(*scale(earning([0, 5000])))[-1].item() == pytest.approx(5000)


def test_an_episode_is_added_up_across_trajectories():
    totals = EpisodeTotals(slots=1)
    assert totals(earning([1, 2], ended=[0, 0])) == {"episodes": 0, "returns": 0, "lengths": 0}
    assert totals(earning([4, 8, 16], ended=[1, 1, 0])) == {"episodes": 2, "returns": 15, "lengths": 4}
    assert totals(earning([32], ended=[1])) == {"episodes": 1, "returns": 48, "lengths": 2}

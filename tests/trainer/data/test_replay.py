from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch

from actserve_policy import InvalidInput
from actserve_policy.spaces import Box, Discrete
from actserve_trainer.data.replay import ReplayBuffer
from actserve_trainer.data.return_scale import ReturnScale
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.sources.logged_steps import trajectory_of
from tests.trainer.deep.tasks import advance, learning
from tests.trainer.traffic.played import episodes_of, setup_for

TINY = {"hidden": (4,), "critic_hidden": (4,), "batch_size": 4, "warm_up_steps": 10**6}


def buffer_of(slots=1, frames=1, megabytes=1.0, observations=Discrete(1000)):  # noqa: B008
    spaces = SimpleNamespace(observation_space=observations, action_space=Discrete(2))
    return ReplayBuffer(spaces, slots=slots, frames=frames, megabytes=megabytes, device=torch.device("cpu"))


def counting(first, last, ends=(), cuts=(), dropped=()):
    """One slot, in which state s pays s and leads to s + 1. After `cuts` it leads to 900 + s."""
    states = torch.arange(first, last)
    terminated, truncated, invalid = (torch.isin(states, torch.tensor(some)) for some in (ends, cuts, dropped))
    return Trajectory(
        observations=[states[:, None]],
        masks=None,
        actions=[states[:, None] % 2],
        rewards=states[:, None].float(),
        terminated=terminated[:, None],
        truncated=truncated[:, None],
        final_indices=torch.arange(len(states)),
        final_observations=[states + torch.where(truncated, 900, 1)],
        first_state={},
        valid=~invalid[:, None],
    )


def sampled(buffer):
    return buffer.sample(2000, torch.Generator().manual_seed(0))


def contents(buffer):
    """By reward: the frames of s, those of s', and whether the step terminated."""
    batch = sampled(buffer)
    columns = batch.observations[0].tolist(), batch.next_observations[0].tolist(), batch.terminated.tolist()
    return dict(zip(batch.rewards.int().tolist(), zip(*columns, strict=True), strict=True))


def test_frames_reach_across_rollouts_but_not_across_episodes():
    buffer = buffer_of(frames=3)
    buffer.add(counting(0, 2))
    buffer.add(counting(2, 7, cuts=[3], ends=[5]))
    assert contents(buffer) == {
        0: ([0, 0, 0], [0, 0, 1], False),
        1: ([0, 0, 1], [0, 1, 2], False),
        2: ([0, 1, 2], [1, 2, 3], False),
        3: ([1, 2, 3], [2, 3, 903], False),
        4: ([4, 4, 4], [4, 4, 5], False),
        5: ([4, 4, 5], [4, 5, 5], True),
        6: ([6, 6, 6], [6, 6, 7], False),
    }


def test_a_stretch_sums_its_discounted_rewards_and_stays_within_its_episode():
    buffer = buffer_of(frames=2)
    buffer.add(counting(1, 3))
    buffer.add(counting(3, 7, cuts=[4], ends=[6]))
    batch = buffer.sample(2000, torch.Generator().manual_seed(0), longest=3, discount=0.5)
    columns = batch.observations[0], batch.actions[0], batch.rewards, batch.next_observations[0], batch.terminated
    keys = zip(batch.observations[0][:, 1].tolist(), batch.steps.tolist(), strict=True)
    found = dict(zip(keys, zip(*(column.tolist() for column in columns), strict=True), strict=True))
    assert found.keys() == {
        (1, 1),
        (1, 2),
        (1, 3),
        (2, 1),
        (2, 2),
        (2, 3),
        (3, 1),
        (3, 2),
        (4, 1),
        (5, 1),
        (5, 2),
        (6, 1),
    }
    assert found[1, 3] == ([1, 1], 1, 1 + 2 / 2 + 3 / 4, [3, 4], False)
    assert found[3, 2] == ([2, 3], 1, 3 + 4 / 2, [4, 904], False)
    assert found[5, 2] == ([5, 5], 1, 5 + 6 / 2, [6, 6], True)


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_step_is_dropped_if_it_is_not_valid_or_its_last_observation_is_lost(is_lost):
    buffer = buffer_of(frames=2)
    data = counting(0, 3, cuts=[1], dropped=[1])
    buffer.add(data._replace(valid=None, lost=~data.valid) if is_lost else data)
    assert contents(buffer) == {0: ([0, 0], [0, 1], False), 2: ([2, 2], [2, 3], False)}


@pytest.mark.parametrize("rollout", [4, 100])
def test_a_full_buffer_holds_the_newest_steps(rollout):
    buffer = buffer_of(frames=2, megabytes=0.001)
    for first in range(0, 100, rollout):
        buffer.add(counting(first, first + rollout))
    oldest = 100 - buffer.capacity
    expected = {s: ([max(s - 1, oldest), s], [s, s + 1], False) for s in range(oldest, 100)}
    assert 0 < oldest < 99
    assert contents(buffer) == expected


def test_a_pinned_log_outlasts_other_steps_and_fills_half_of_each_batch():
    buffer = buffer_of(frames=2, megabytes=0.001)
    buffer.add(counting(0, 3, ends=[2]), is_log=True)
    buffer.pin()
    buffer.add(counting(100, 200))
    assert (sampled(buffer).rewards < 3).sum() == 1000
    assert contents(buffer).keys() == {0, 1, 2, *range(200 - buffer.capacity + 3, 200)}
    assert contents(buffer)[2] == ([1, 2], [2, 2], True)


def test_logged_episodes_run_on_from_slot_to_slot():
    episodes = [[(s, 0, 0.5, s) for s in states] for states in ([1, 2, 3], [4, 5])]
    steps = episodes_of(episodes, cut_at={1: 9}, masks={2: [True, False]})
    buffer = buffer_of(slots=0, frames=2)
    policy = setup_for("ppo", gymnasium.make("FrozenLake-v1")).learner.policy
    buffer.add(trajectory_of(steps, 2, policy), is_log=True)
    assert contents(buffer) == {
        1: ([1, 1], [1, 2], False),
        2: ([1, 2], [2, 3], False),
        3: ([2, 3], [3, 3], True),
        4: ([4, 4], [4, 5], False),
        5: ([4, 5], [5, 9], False),
    }
    batch = sampled(buffer)
    assert batch.next_masks[batch.rewards == 2].unique(dim=0).tolist() == [[True, False]]


def test_images_stay_bytes_within_the_limit_and_only_used_rows_are_saved():
    picture = Box.of(0, 255, (84, 84), np.uint8)
    buffer = buffer_of(frames=4, megabytes=10, observations=picture)
    assert sum(column.nbytes for column in buffer.columns.values()) <= 10 * 2**20
    assert buffer.capacity > 0.99 * 10 * 2**20 / (2 * 84 * 84)
    assert buffer.state_dict()["observations.0"].shape == (0, 84, 84)
    with pytest.raises(InvalidInput, match=r"a step takes 14,137 bytes, so fewer than 16 fit"):
        buffer_of(megabytes=0.1, observations=picture)


class Turns(gymnasium.Env):
    """Counts up to a time limit of 5. Only the action with the count's parity is allowed."""

    observation_space = gymnasium.spaces.Discrete(6)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return 0, {"action_mask": [1, 0]}

    def step(self, action):
        self.count += 1
        return self.count, 0.0, False, self.count == 5, {"action_mask": np.arange(2) == self.count % 2}


def test_the_next_mask_is_that_of_the_next_observation_at_a_time_limit_and_between_rollouts():
    with learning(Turns, "sac", steps=48, envs=2, rollout_steps=3, **TINY) as learner:
        advance(learner)
        batch = sampled(learner.algorithm.buffer)
    reached = batch.next_observations[0][:, 0]
    assert reached.unique().tolist() == [1, 2, 3, 4, 5]
    assert torch.equal(reached, batch.observations[0][:, 0] + 1)
    assert torch.equal(batch.next_masks, torch.arange(2) == reached[:, None] % 2)


class Walk(gymnasium.Env):
    """Goes one further with each of its 4 steps, and never reaches its goal of 50."""

    observation_space = gymnasium.spaces.Dict(
        dict.fromkeys(["achieved_goal", "desired_goal"], gymnasium.spaces.Box(0, 50, (1,)))
    )
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return self.seen(), {}

    def step(self, action):
        self.place += 1
        return self.seen(), self.place - 50.0, False, self.place == 4, {}

    def seen(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([50])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(achieved_goal[0] - desired_goal[0])

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(achieved_goal[0] == desired_goal[0])


def test_a_relabelled_goal_is_a_later_state_with_its_own_reward_and_termination():
    with learning(Walk, "sac", her=True, frames=2, steps=96, envs=2, rollout_steps=3, **TINY) as learner:
        advance(learner)
        batch = sampled(learner.algorithm.buffer)
        assert learner.policy.preprocessor.rows.normalizer.scale.all()
    reached = batch.next_observations[0][:, -1, 0]
    goals = torch.cat([batch.observations[1], batch.next_observations[1]], 1)[..., 0]
    assert (goals == goals[:, :1]).all()
    pairs = set(zip(reached.tolist(), goals[:, 0].tolist(), strict=True))
    assert pairs == {(place, goal) for place in range(1, 5) for goal in [*range(place, 5), 50]}
    assert torch.equal(batch.rewards, reached - goals[:, 0])
    assert torch.equal(batch.terminated, reached == goals[:, 0])
    assert (goals[:, 0] == 50).float().mean() == pytest.approx(0.2, abs=0.03)


def test_hindsight_names_what_an_environment_lacks():
    with pytest.raises(InvalidInput, match="achieved_goal and desired_goal"), learning(Turns, "sac", her=True):
        pass
    without_rewards = type("Stroll", (Walk,), {"compute_reward": None})
    with pytest.raises(InvalidInput, match="the method compute_reward"), learning(without_rewards, "sac", her=True):
        pass


@pytest.mark.parametrize(("ending", "largest"), [({"ends": [1]}, 1), ({"cuts": [1]}, 10)])
def test_the_support_has_room_for_what_follows_a_time_limit(ending, largest):
    scale = ReturnScale(discount=0.9, slots=1, limit=5)
    scale.observe(counting(1, 2, **ending))
    assert scale.unit == pytest.approx(largest / 5)

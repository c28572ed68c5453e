"""What each step earned, by the rules for late rewards and for several rewards of one step."""

from typing import NamedTuple

import numpy as np

from actserve_policy.decisions.rows import by_step, indices_in, run_starts, step_names
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array


class StepRewards(NamedTuple):
    """An entry in each array for every step that has a reward in time, in the order of `step_names`."""

    rewards: Array
    """`REWARD` rows, with the value of all the step's rewards. Any one of those can end the episode."""
    rows: Array
    """The row that the step's last observation is in, if it has one."""
    steps: Array
    """The index of the step's decision, or -1 if that was lost."""
    first_times: Array
    """When its first reward came. `rewards` has the time of the last one that was not a retry."""
    ignored: Array
    """The absolute size of the later rewards that were ignored, as no rule says how to combine them."""

    def where(self, chosen: Array) -> "StepRewards":
        return self if chosen.all() else StepRewards(*(column[chosen] for column in self))


class LateRewards(NamedTuple):
    """Those that came after the window."""

    steps: Array
    times: Array


def step_rewards(decisions: Array, rewards: Array, rules: RewardRules) -> tuple[StepRewards, LateRewards]:
    """`decisions` has one row for each step, in the order of `step_names`."""
    order, _ = by_step(rewards)
    ordered = rewards.take(order)
    steps = indices_in(step_names(decisions), step_names(ordered))
    is_late = np.zeros(len(steps), bool)
    if rules.window and len(decisions):
        is_late = (steps >= 0) & (ordered["time"] - decisions["time"][steps] > rules.window * 1e6)
    late = LateRewards(steps[is_late], ordered["time"][is_late])
    if is_late.any():
        ordered = ordered.compress(~is_late)
        order = order[~is_late]
        steps = steps[~is_late]

    firsts = run_starts(step_names(ordered))
    found = StepRewards(
        rewards=ordered.take(firsts),
        rows=order[firsts],
        steps=steps[firsts],
        first_times=ordered["time"][firsts],
        ignored=np.zeros(len(firsts)),
    )
    if len(firsts) < len(ordered):
        _add_further_rewards(found, ordered, order, firsts, rules)
    return found, late


def _add_further_rewards(found: StepRewards, ordered: Array, order: Array, firsts: Array, rules: RewardRules) -> None:
    """Changes the steps that have several rewards, for which `found` holds the first."""
    counts = np.diff(firsts, append=len(ordered))
    indices = np.flatnonzero(np.repeat(counts > 1, counts))
    owners = np.repeat(np.arange(len(firsts)), counts)[indices]
    rewards = ordered.take(indices)
    combined = found.rewards

    cut = rewards["truncated"] & ~combined["truncated"][owners]
    found.rows[owners[cut]] = order[indices[cut]]
    combined["truncated"][owners[cut]] = True
    combined["terminated"][owners[rewards["terminated"]]] = True

    further = ~_are_retries(rewards, owners) & (indices != firsts[owners])
    owners = owners[further]
    values = rewards["reward"][further]
    lasts = np.flatnonzero(np.diff(owners, append=-1))
    combined["time"][owners[lasts]] = rewards["time"][further][lasts]
    if rules.combine == "sum":
        combined["reward"] += np.bincount(owners, values, len(combined))
    elif rules.combine == "last":
        combined["reward"][owners[lasts]] = values[lasts]
    elif rules.combine is None:
        # It may have been meant as an addition, or as a correction.
        sizes = np.maximum(np.abs(values), np.abs(values - combined["reward"][owners]))
        found.ignored[:] = np.bincount(owners, sizes, len(combined))


def _are_retries(rewards: Array, owners: Array) -> Array:
    """Whether an earlier reward of the same step has the same value and id."""
    alike = np.lexsort((rewards["id"], rewards["reward"], owners))
    repeated = np.zeros(len(rewards), bool)
    same = [column[alike[1:]] == column[alike[:-1]] for column in (owners, rewards["reward"], rewards["id"])]
    repeated[alike[1:]] = np.logical_and.reduce(same)
    return repeated

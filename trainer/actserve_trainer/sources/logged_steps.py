"""Logged episodes as a trajectory."""

import math

import numpy as np
import torch
from torch import Tensor

from actserve_policy.actions import unclipped_space, unpacked
from actserve_policy.spaces import flatten
from actserve_trainer.data.trajectory import Leaves, State, Trajectory, as_tensor, selected
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.traffic.steps import Steps


def trajectory_of(steps: Steps, length: int, policy: PolicyNetwork) -> Trajectory:
    """The episodes lie end to end, and are cut into slots of `length`. The first steps pad the last slot."""
    slots = math.ceil(len(steps) / length)
    positions = torch.arange(slots * length).view(slots, length).T.contiguous()
    rows = positions % len(steps)
    observations = [as_tensor(leaf.copy()) for leaf in steps.observations]
    drawn = unclipped_space(policy.heads.space)
    ended = torch.tensor(steps.ended)
    terminated = torch.tensor(steps.terminated)
    truncated = ended & ~terminated

    is_final = truncated[rows]
    is_final[-1] = True
    final_rows = rows[is_final]
    # A step leads to the next row, or to its episode's last observation. Those are appended after the rows.
    episodes = torch.searchsorted(torch.tensor(steps.ends), final_rows)
    successors = torch.where(ended[final_rows], len(steps) + episodes, final_rows + 1)
    pairs = zip(observations, steps.last_observations, strict=True)
    reachable = [torch.cat([leaf, as_tensor(last.copy())]) for leaf, last in pairs]

    masks = None if steps.masks is None else torch.tensor(steps.masks)

    return Trajectory(
        observations=[leaf[rows] for leaf in observations],
        masks=None if masks is None else masks[rows],
        actions=[as_tensor(leaf)[rows] for leaf in flatten(drawn, unpacked(drawn, steps.actions))],
        rewards=torch.tensor(steps.rewards).float()[rows],
        terminated=terminated[rows],
        truncated=truncated[rows],
        final_indices=is_final.flatten().nonzero().flatten(),
        final_observations=selected(reachable, successors),
        first_state=_states_before(rows[0], steps, observations, policy),
        log_probs=torch.tensor(steps.log_probs).float()[rows],
        valid=positions < len(steps),
        final_masks=None if masks is None else masks[final_rows + ~ended[final_rows]],
    )


@torch.no_grad()
def _states_before(rows: Tensor, steps: Steps, observations: Leaves, policy: PolicyNetwork) -> State:
    """Replays each row's episode up to it. The logged states are of no use, as other weights made them."""
    wanted = policy.initial_state(len(rows))
    if not wanted:
        return wanted
    starts = steps.starts[np.searchsorted(steps.ends, rows.numpy())]
    if not policy.memory:  # Older steps leave no trace in a stack of frames.
        starts = np.maximum(starts, rows.numpy() - policy.preprocessor.frames + 1)
    starts, replay_of_row = np.unique(starts, return_inverse=True)
    depths = rows.numpy() - starts[replay_of_row]  # how many steps are replayed before each row
    needed = np.zeros(len(starts), np.int64)
    np.maximum.at(needed, replay_of_row, depths)

    state = policy.initial_state(len(starts))
    for depth in range(depths.max()):
        playing = np.flatnonzero(needed > depth)
        shown = selected(observations, torch.tensor(starts[playing] + depth))
        _, after = policy.step(shown, {name: held[playing] for name, held in state.items()})
        reached = np.flatnonzero(depths == depth + 1)
        for name, held in state.items():
            held[playing] = after[name]
            wanted[name][reached] = held[replay_of_row[reached]]
    return wanted

"""What a policy does in each cell of a grid world."""

from dataclasses import dataclass

import numpy as np

from actserve_evaluation.episodes import Outcome, Player, actor_of
from actserve_evaluation.scoring import Evaluation
from actserve_policy.interface import Policy
from actserve_policy.spaces import Array, Discrete

MOST_CELLS = 2500
_MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_MOVES |= {"north": (-1, 0), "south": (1, 0), "west": (0, -1), "east": (0, 1)}


@dataclass(frozen=True)
class GridMap:
    layout: Array
    """[rows, columns] letters: S is a start, G a goal, and H a hole or cliff."""
    moves: Array
    """[rows, columns, 2]: where the greedy action points, down and to the right. Zero for no move or no preference."""
    values: Array
    """[rows, columns], NaN where the policy has no value."""
    path: Array
    """[steps + 1, 2]: the rows and columns that the episode went through."""
    outcome: Outcome


def grid_map(policy: Policy, evaluation: Evaluation, episode: Array) -> GridMap | None:
    """The map with one of the evaluation's episodes, if the observations number the cells of a grid row by row."""
    info = policy.info
    space = policy.info.observation_space
    if not isinstance(space, Discrete) or not isinstance(info.action_space, Discrete) or space.n > MOST_CELLS:
        return None
    if info.needs_mask or info.state:  # the action then depends on more than the cell
        return None
    facts = evaluation.checked.facts
    names = facts.action_names or info.action_names
    directions = np.array([_MOVES.get(name.lower(), (0, 0)) for name in names])
    if len(set(map(len, facts.grid))) != 1 or len(names) != info.action_space.n or not directions.any():
        return None
    if (layout := np.array([list(row) for row in facts.grid])).size != space.n:
        return None
    with Player(evaluation.checked, width=1) as player:
        (outcome,) = player.play(actor_of(policy, sample=evaluation.sample), [int(episode["seed"])], record=2**32)
    decisions = policy.predict_batch(np.arange(space.n) + space.start, details=True)
    assert decisions.details is not None
    q_values = decisions.details.q_values
    values = decisions.details.value
    blank = np.isin(layout.ravel(), ("G", "H"))
    if q_values is not None:
        values = q_values.max(axis=1)
        blank |= np.ptp(q_values, axis=1) == 0  # still the initial values: nothing was learnt here
    cells = np.array([*(step.observation for step in outcome.steps), outcome.last_observation]) - space.start
    moves = directions[decisions.actions - info.action_space.start] * ~blank[:, None]
    return GridMap(
        layout=layout,
        moves=moves.reshape(*layout.shape, 2),
        values=np.where(blank, np.nan, np.nan if values is None else values).reshape(layout.shape),
        path=np.column_stack(np.unravel_index(cells, layout.shape)),
        outcome=outcome,
    )

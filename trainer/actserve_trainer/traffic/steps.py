"""Logged episodes as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from actserve_policy.actions import boxes, packed, unclipped_space
from actserve_policy.decisions.columns import from_column, masks_from_column
from actserve_policy.spaces import Array
from actserve_trainer.envs.task import Spaces
from actserve_trainer.run.learner import EndedEpisodes

COLUMNS = "observation", "mask", "action", "unclipped_action", "log_prob"
"""The decision columns that `Steps.of` reads."""
_PLAIN = "actions", "log_probs", "versions", "rewards", "terminated", "ended"


@dataclass(frozen=True)
class Steps:
    """Whole episodes, end to end. Every array has a row for each step, but for `last_observations`."""

    observations: list[Array]
    """One array for each leaf of the space."""
    last_observations: list[Array]
    """What each episode's last step led to. Where the caller did not say, that step's own observation."""
    masks: Array | None
    actions: Array
    """As they were drawn, which for a Box is before any clipping. Dict and Tuple actions are `packed`."""
    log_probs: Array
    """Under the version that answered the step. NaN where no action was drawn."""
    versions: Array
    rewards: Array
    terminated: Array
    ended: Array

    @classmethod
    def of(cls, table: pa.Table, spaces: Spaces) -> "Steps":
        """From a table that the log's readers give."""
        ended = np.roll(table["step"].to_numpy() == 0, -1)
        actions = table["action"]
        if boxes(spaces.action_space):
            actions = pc.coalesce(table["unclipped_action"], actions.cast(table["unclipped_action"].type))
        last = table.select(["last_observation", "observation"]).filter(ended)
        return cls(
            observations=from_column(spaces.observation_space, table["observation"]),
            last_observations=from_column(spaces.observation_space, pc.coalesce(*last.columns)),
            masks=masks_from_column(table["mask"]),
            actions=packed(from_column(unclipped_space(spaces.action_space), actions)),
            log_probs=table["log_prob"].to_numpy(),
            versions=table["version"].to_numpy(),
            rewards=table["reward"].to_numpy(),
            terminated=table["terminated"].to_numpy(),
            ended=ended,
        )

    @classmethod
    def joined(cls, parts: Sequence["Steps"]) -> "Steps":
        widths = [part.masks.shape[1] for part in parts if part.masks is not None]
        return cls(
            observations=_joined_leaves([part.observations for part in parts]),
            last_observations=_joined_leaves([part.last_observations for part in parts]),
            masks=np.concatenate([part.allowed(widths[0]) for part in parts]) if widths else None,
            **{name: np.concatenate([getattr(part, name) for part in parts]) for name in _PLAIN},
        )

    def __len__(self) -> int:
        return len(self.ended)

    @cached_property
    def ends(self) -> Array:
        """Each episode's last step."""
        return np.flatnonzero(self.ended)

    @cached_property
    def lengths(self) -> Array:
        return np.diff(self.ends, prepend=-1)

    @cached_property
    def starts(self) -> Array:
        starts: Array = self.ends - self.lengths + 1
        return starts

    @property
    def returns(self) -> Array:
        return np.add.reduceat(self.rewards, self.starts)

    @property
    def sampled(self) -> Array:
        """Whether all of each episode's actions were drawn."""
        return np.logical_and.reduceat(np.isfinite(self.log_probs), self.starts)

    def summary(self, steps_before: int = 0) -> EndedEpisodes:
        return EndedEpisodes(steps_before + self.ends + 1, self.returns, self.lengths)

    def allowed(self, actions: int) -> Array:
        return np.ones((len(self), actions), bool) if self.masks is None else self.masks

    def episodes(self, chosen: Array | slice) -> "Steps":
        """These episodes, in this order."""
        starts = self.starts[chosen]
        lengths = self.lengths[chosen]
        rows = np.arange(lengths.sum()) + np.repeat(starts - lengths.cumsum() + lengths, lengths)
        return Steps(
            observations=[leaf[rows] for leaf in self.observations],
            last_observations=[leaf[chosen] for leaf in self.last_observations],
            masks=None if self.masks is None else self.masks[rows],
            **{name: getattr(self, name)[rows] for name in _PLAIN},
        )


def _joined_leaves(batches: Sequence[list[Array]]) -> list[Array]:
    return [np.concatenate(leaf) for leaf in zip(*batches, strict=True)]

"""What a policy is asked, and what it answers."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from actserve_policy.actions import action_at
from actserve_policy.spaces import Array, Discrete, Space


@dataclass(slots=True)
class Query:
    """A checked batch of N observations, and how to decide them. `Inputs` makes these."""

    observations: list[Array]
    """An [N, ...] array for each leaf of the observation space."""
    masks: Array | None = None
    """[N, actions] booleans. None allows every action."""
    details: bool = False
    single: bool = False
    """Whether the caller gave one bare observation, and so wants a `Decision`."""
    steps: Any = None
    """For a draw, N unsigned integers of 64 bits: a list if `single`, or else an array.
    None asks for the greedy actions."""
    seeds: Any = None
    """As `steps`. Without them, draws are independent."""
    epsilon: Any = None
    """One number, or [N] of them. None is the policy's own."""
    abandoned: Callable[[], bool] | None = None
    """Called between the chunks of a large batch. If it is true, the work stops with `CancelledError`."""
    states: list[bytes] | None = None
    """One for each row. `Inputs` checks only their type, and the model that gave them checks the rest."""
    episode_ids: list[str] | None = None
    """One for each row. With `episode_steps`, they name the decisions in a server's log."""
    episode_steps: Any = None
    """In the form of `steps`. For a draw, they equal `steps`."""

    def __len__(self) -> int:
        return len(self.observations[0])

    @property
    def form(self) -> Hashable:
        """Queries of one form can be merged."""
        return (
            self.single,
            self.details,
            self.masks is None,
            self.steps is None,
            self.seeds is None,
            self.epsilon is None,
            self.states is None,
            self.episode_ids is None,
        )

    def as_singles(self) -> "Query":
        """Makes a batch what `merged` would make of one `single` query for each of its rows."""
        self.single = True
        for name in ("steps", "seeds", "episode_steps"):
            if (counters := getattr(self, name)) is not None:
                setattr(self, name, counters.tolist())
        return self

    @classmethod
    def merged(cls, queries: Sequence["Query"]) -> "Query":
        """The rows of queries of one form, end to end."""
        first = queries[0]
        if len(queries) == 1:
            return first
        leaves = zip(*[query.observations for query in queries], strict=True)
        merged = cls([np.concatenate(leaf) for leaf in leaves], details=first.details, single=first.single)
        if first.masks is not None:
            merged.masks = np.concatenate([query.masks for query in queries])
        if first.steps is not None:
            merged.steps = _joined([query.steps for query in queries])
        if first.seeds is not None:
            merged.seeds = _joined([query.seeds for query in queries])
        if first.epsilon is not None:
            merged.epsilon = np.concatenate([np.full(len(query), query.epsilon) for query in queries])
        if first.states is not None:
            merged.states = [state for query in queries for state in query.states or ()]
        if first.episode_ids is not None:
            merged.episode_ids = [episode_id for query in queries for episode_id in query.episode_ids or ()]
            merged.episode_steps = _joined([query.episode_steps for query in queries])
        return merged


@dataclass(slots=True)
class Details:
    """What a decision was based on. For a batch, each field has a leading axis of rows."""

    q_values: Array | None = None
    probabilities: Array | None = None
    """The chance that `sample` draws each action, laid out like the mask."""
    value: Any = None
    """The state's value in reward units, if the policy has one."""

    def rows(self, index: int | slice) -> "Details":
        value = _rows(self.value, index)
        return Details(
            q_values=_rows(self.q_values, index),
            probabilities=_rows(self.probabilities, index),
            value=float(value) if isinstance(value, np.floating) else value,
        )


@dataclass(slots=True)
class Decision:
    action: Any
    """What `env.step` takes: an int for Discrete actions, an array, or a dict or tuple of those."""
    version: int
    action_name: str | None = None
    log_prob: float | None = None
    """Of a sampled action, after masking. None from `predict` and from a deterministic policy."""
    unclipped_action: Any = None
    """The draw of a clipped Gaussian, which `log_prob` is the density of. It has all the parts of `action`."""
    details: Details | None = None
    state: bytes | None = field(default=None, repr=False)
    """What the next call must carry, if this one carried a state. It is empty for a policy without memory."""


@dataclass(slots=True)
class Decisions:
    """A `Decision` for each row of a batch, all from one version."""

    actions: Any
    """An [N, ...] array, or for Dict and Tuple actions a dict or tuple with one at each leaf."""
    version: int
    log_probs: Array | None = None
    unclipped_actions: Any = None
    details: Details | None = None
    names: Mapping[int, str] | None = field(default=None, repr=False)
    """For a `single` query: the names of its Discrete actions, if they have any."""
    states: list[bytes] | None = field(default=None, repr=False)

    def rows(self, index: slice) -> "Decisions":
        return Decisions(
            actions=_rows(self.actions, index),
            version=self.version,
            log_probs=_rows(self.log_probs, index),
            unclipped_actions=_rows(self.unclipped_actions, index),
            details=self.details and self.details.rows(index),
            names=self.names,
            states=self.states and self.states[index],
        )

    def row(self, index: int, space: Space) -> Decision:
        action = self.actions.item(index) if type(space) is Discrete else action_at(space, self.actions, index)
        decision = Decision(action, self.version)
        if self.names:
            decision.action_name = self.names[action]
        if self.log_probs is not None:
            decision.log_prob = self.log_probs.item(index)
        if self.unclipped_actions is not None:
            decision.unclipped_action = action_at(space, self.unclipped_actions, index)
        if self.details:
            decision.details = self.details.rows(index)
        if self.states:
            decision.state = self.states[index]
        return decision


def _joined(counters: list[Any]) -> Any:
    return [*chain.from_iterable(counters)] if type(counters[0]) is list else np.concatenate(counters)


def _rows(batch: Any, index: int | slice) -> Any:
    if type(batch) is dict:
        return {name: _rows(part, index) for name, part in batch.items()}
    if type(batch) is tuple:
        return tuple(_rows(part, index) for part in batch)
    return None if batch is None else batch[index]

"""A policy that runs in this process. The server answers with these too, so the two cannot differ."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import numpy as np

from actserve_policy import noise
from actserve_policy.episode import Episode, EpisodeProgress
from actserve_policy.errors import NoDecisionLog
from actserve_policy.heads import certainty, head_for
from actserve_policy.inputs import Inputs
from actserve_policy.interface import Policy
from actserve_policy.query import Decisions, Query
from actserve_policy.rewards import Reward
from actserve_policy.spaces import Array, Discrete, flatten
from actserve_policy.states import StateCodec

if TYPE_CHECKING:
    from actserve_policy.bundle.manifest import Manifest


class Model(Protocol):
    """A table or a network: from the leaves of a checked batch, then its state arrays, to the outputs in `names`."""

    @property
    def names(self) -> tuple[str, ...]: ...

    def __call__(self, observations: list[Array], abandoned: Callable[[], bool] | None = None) -> list[Array]: ...


class LocalPolicy(Policy):
    """It holds no state between calls, so threads may share it."""

    def __init__(self, name: str, version: int, digest: str, manifest: "Manifest", model: Model) -> None:
        self.manifest = manifest
        self.digest = digest
        self.model = model
        self.info = manifest.info(name, version)
        self.inputs = Inputs(name, manifest)
        self.states = StateCodec(name, version, digest, manifest.state)
        self._version = version
        self._state_count = len(manifest.state)
        self._head = head_for(manifest)
        space = manifest.action_space
        self._action_names = dict(enumerate(manifest.action_names, space.start)) if isinstance(space, Discrete) else {}

    def act(self, query: Query) -> Decisions:
        stateful = self._state_count or query.states is not None
        state = self.states.decode(query.states, query.single) if stateful else None
        outputs = self.model(query.observations + state if state else query.observations, query.abandoned)
        if query.steps is None:
            decisions = Decisions(self._head.greedy(outputs, query.masks), self._version)
        else:
            seeds = noise.fresh_seeds(len(query)) if query.seeds is None else np.asarray(query.seeds, np.uint64)
            draw = self._head.sample(outputs, query.masks, seeds, np.asarray(query.steps, np.uint64), query.epsilon)
            decisions = Decisions(
                draw.actions, self._version, log_probs=draw.log_probs, unclipped_actions=draw.unclipped
            )
        if stateful:
            decisions.states = self.states.encode(outputs[len(outputs) - self._state_count :], len(query))
        if query.single:
            decisions.names = self._action_names
        if query.details:
            decisions.details = self._head.details(outputs, query.masks, query.epsilon)
            if "value" in self.model.names:
                decisions.details.value = outputs[self.model.names.index("value")].astype(np.float64)
        return decisions

    def log_probs(self, query: Query, actions: list[Array], *, sampled: bool) -> Array:
        """The [N] log-probabilities of given actions, as leaves, under the query's masks, epsilon and states.

        Greedy play gives 0 or -inf. Continuous draws have a density, which for a clipped Gaussian is that of the
        unclipped action.
        """
        state = self.states.decode(query.states, query.single) if self._state_count else []
        outputs = self.model(query.observations + state, query.abandoned)
        if sampled:
            return self._head.log_probs(outputs, query.masks, actions, query.epsilon)
        return certainty(flatten(self.manifest.action_space, self._head.greedy(outputs, query.masks)), actions)

    def report(self, reward: Reward, durable: bool) -> None:
        raise NoDecisionLog("a policy in this process keeps no decision log: rewards need `actserve serve --decisions`")

    def episode(self, seed: int | None = None, key: str | None = None, *, episode_id: str | None = None) -> Episode:
        return Episode(EpisodeProgress(self.inputs, seed, episode_id), self.act, self.report)

"""The policy that is learnt: what it takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from actserve_policy.bundle.manifest import Manifest
from actserve_policy.description import Description
from actserve_policy.inputs import mask_leaves
from actserve_policy.spaces import Array, Space, mask_size, unflatten
from actserve_trainer.importing.given_spaces import random_leaves
from actserve_trainer.run.judge import Judged
from actserve_trainer.run.learner import Arrays, Exporter
from actserve_trainer.run.scoring import probe_count, probes_of

_INHERITED = "env", "action_names", "observation_names", "categories", "sample"


@dataclass(frozen=True)
class PolicySpec:
    algorithm: str
    observation_space: Space
    action_space: Space
    earlier: Manifest | None = None
    """A version whose callers the new ones will serve."""
    imported_names: Mapping[str, Any] = field(default_factory=dict)
    """What the log's imports call its columns, actions and categories. Later imports may have added categories."""

    needs_normalizing = False

    @classmethod
    def like(cls, algorithm: str, earlier: Manifest) -> "PolicySpec":
        return cls(algorithm, earlier.observation_space, earlier.action_space, earlier)

    def describe(self, learner: Exporter, parameters: Arrays, epsilon: float | None, needs_mask: bool | None) -> Judged:
        """The description, without a score, and its probes. `needs_mask=None` keeps the earlier version's."""
        space = self.observation_space
        inherited = {name: getattr(self.earlier, name) for name in _INHERITED} if self.earlier else {}
        inherited |= {name: value for name, value in self.imported_names.items() if value}
        if needs_mask is None:
            needs_mask = self.earlier is not None and self.earlier.needs_mask
        description = Description.checked(
            **inherited,
            needs_mask=needs_mask or bool(mask_leaves(space, self.action_space)),
            algorithm=self.algorithm,
            observation_space=space,
            action_space=self.action_space,
            output=learner.output,
            epsilon=epsilon,
            state=learner.state_tensors,
        )
        return Judged(description, probes_of(description, learner.outputs(parameters), self._examples()))

    def _examples(self) -> Sequence[tuple[Any, Array]]:
        """Observations to probe with, and their masks. Never logged ones, since any caller can ask for an example."""
        space = self.observation_space
        everything = np.ones(mask_size(self.action_space), bool)
        if self.earlier:
            probes = self.earlier.probes
            return [(p.observation, everything if p.mask is None else np.array(p.mask)) for p in probes]
        batch = random_leaves(space, probe_count(space))
        for i in mask_leaves(space, self.action_space):
            batch[i].fill(1)
        return [(unflatten(space, iter(row)), everything) for row in zip(*batch, strict=True)]

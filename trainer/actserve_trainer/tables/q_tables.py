"""What every Q-table learner shares, whether it plays an environment or reads a log."""

import numpy as np

from actserve_policy.bundle import TABLE
from actserve_policy.bundle.manifest import Range
from actserve_policy.bundle.probes import Outputs
from actserve_policy.description import Output
from actserve_policy.errors import InvalidInput
from actserve_policy.inputs import is_mask_path
from actserve_policy.models import table
from actserve_policy.spaces import Array, Discrete, leaves
from actserve_trainer.envs.task import Spaces
from actserve_trainer.run.learner import Arrays
from actserve_trainer.run.ranges import ranges_by_leaf


class QTableLearner:
    output: Output = "q_values"
    state_tensors = ()

    def __init__(self, rule: str, spaces: Spaces, task_name: str) -> None:
        """Refuses spaces that a table cannot hold."""
        self._spaces = spaces
        try:
            if not isinstance(spaces.action_space, Discrete):
                raise InvalidInput(f"a Q-table needs Discrete actions, but they are ({spaces.action_space})")
            self._index = table.StateIndex(spaces.observation_space)
            self._actions = spaces.action_space.n
            self._entries = self._index.states * self._actions
            if self._entries > table.MAX_ENTRIES:
                raise InvalidInput(
                    f"a Q-table holds {table.MAX_ENTRIES:,} values, but this one needs {self._entries:,}"
                )
        except InvalidInput as error:
            raise InvalidInput(f"{rule} does not fit {task_name}: {error}. Use a2c or ppo") from None

    def value_unit(self, parameters: Arrays) -> float:
        return 1

    def outputs(self, parameters: Arrays) -> Outputs:
        return lambda observations: {"q_values": parameters["q"][self._index(observations)]}

    def export(self, parameters: Arrays) -> tuple[str, bytes]:
        return TABLE, table.dumps(parameters["q"])

    def _ranges_of(self, states: Array) -> dict[str, Range]:
        """The extremes of the observations that have these rows."""
        if not len(states):
            return {}
        index = self._index
        digits = zip(index.strides, index.counts, index.starts, strict=True)
        elements = (states // stride % count + start for stride, count, start in digits)
        lows, highs = np.array([(values.min(), values.max()) for values in elements], float).T
        observed = [(path, leaf) for path, leaf in leaves(self._spaces.observation_space) if not is_mask_path(path)]
        return ranges_by_leaf(observed, lows, highs)

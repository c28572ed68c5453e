"""EnvPool: a `VectorEnv` that is seeded only as it is made, and that can step any of its slots alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from actserve_evaluation.environments.batched.simulator import Shown, Transition
from actserve_evaluation.environments.batched.vector_env import VectorEnvSimulator
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array

_NO_LIMIT = 2**31 - 1


class EnvPoolSimulator(VectorEnvSimulator):
    """Only a pool with no wrapper around it: a wrapper would not pass on which slots to step."""

    NAME = "EnvPool"
    steps_chosen_slots = True
    ignores_seeds = True

    def _own_limit(self) -> int | None:
        limit: int = self._layers[0].config["max_episode_steps"]
        return limit if 0 < limit < _NO_LIMIT else None

    def _reset_mode(self) -> AutoresetMode:
        return AutoresetMode.NEXT_STEP

    def _refuse_misfits(self) -> None:
        if self.env.is_async:
            raise InvalidInput(f"{self.name} steps only some of its slots in a call: leave batch_size out")
        if (players := self.env.config["max_num_players"]) > 1:
            raise InvalidInput(f"{self.name} has {players} players, but only EnvPool's tasks for one are supported")

    def _reset(self, seed: int) -> Shown:
        return self._shown_after_reset(self.env.reset())

    def step_slots(self, slots: Array, actions: Sequence[Array]) -> Transition:
        try:
            result: Any = self.env.step(self._own_actions(actions), slots.astype(np.int32))
        except Exception as error:
            raise self._explained("step", error) from error
        return self._rows_of(self._transition(result), np.arange(len(slots)))

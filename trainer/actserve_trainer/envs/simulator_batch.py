"""An `EnvBatch` in a batched simulator of any kind. On a GPU, a step reads no value, so it need not wait."""

import logging
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from actserve_evaluation.environments.batched.batch_pool import BatchPool
from actserve_evaluation.environments.batched.simulator import Shown, Transition
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Box, Leaf, leaves
from actserve_trainer.data.trajectory import Leaves, as_tensor
from actserve_trainer.envs.batch import EnvBatch, Observed, TimeStep
from actserve_trainer.envs.seeds import training_seed
from actserve_trainer.run.learner import Arrays

logger = logging.getLogger(__name__)


class SimulatorBatch(EnvBatch):
    """A step that only resets a slot is recorded as a one-step episode that is not `valid`."""

    _observed: Observed
    _before: Observed
    """What the slots showed before the latest step."""
    _waiting: Tensor
    """The slots whose next step only resets them."""
    _lengths: Tensor
    """The length so far of each slot's episode."""

    def __init__(self, pool: BatchPool, device: torch.device) -> None:
        simulator = pool.simulator
        self.engine = simulator.kind.partition(",")[0]
        self.size = simulator.size
        self._pool = pool
        self._simulator = simulator
        self._device = device
        self._forms = [
            ((self.size, *leaf.shape), as_tensor(np.empty(0, leaf.dtype)).dtype)
            for _, leaf in leaves(simulator.observation_space)
        ]
        self._action_leaves = [leaf for _, leaf in leaves(simulator.action_space)]
        self._all_false = torch.zeros(self.size, dtype=torch.bool, device=device)
        self._cuts_episodes = simulator.step_limit != simulator.own_limit
        self._seed = 0
        self._resets = 0
        self._oldest_at_mark = 0
        self._steps_since_mark = 0

    def reset(self, seed: int) -> None:
        self._seed = seed
        self._restart()

    def observe(self) -> Observed:
        return self._observed

    def step(self, actions: Leaves) -> TimeStep:
        self._pool.stop_if_asked()
        simulator = self._simulator
        given = list(map(_fitted, self._action_leaves, actions))
        # A simulator may need autograd, and could not reset tensors that it had made in inference mode.
        with torch.inference_mode(False):
            transition = simulator.step(given)
        terminated = self._copy(transition.terminated, (self.size,), torch.bool)
        truncated = self._copy(transition.truncated, (self.size,), torch.bool)
        ended = terminated | truncated
        only_truncated = ended ^ terminated
        resetting = self._waiting
        reached = self._advance(transition, ended)
        is_lost = reached is None
        final = self._where(only_truncated, self._before if reached is None else reached, self._observed)
        step = TimeStep(
            rewards=self._copy(transition.rewards, (self.size,), torch.float32),
            terminated=terminated | resetting if simulator.has_reset_steps else terminated,
            truncated=truncated,
            final_observations=final.observations,
            final_masks=self._final_masks(final.masks),
            valid=~resetting if simulator.has_reset_steps else None,
            lost=(only_truncated if is_lost else self._all_false) if simulator.may_lose_observations else None,
        )
        self._lengths = (self._lengths + 1).masked_fill_(step.terminated | truncated, 0)
        self._steps_since_mark += 1
        return self._within_step_limit(step) if self._cuts_episodes else step

    def mark(self) -> None:
        """A simulator cannot return to any point. This only notes how long the open episodes may have become."""
        longest = min(self._oldest_at_mark + self._steps_since_mark, self._simulator.step_limit)
        self._pool.longest_episode = max(self._pool.longest_episode, longest)
        self._oldest_at_mark = int(self._lengths.max())
        self._steps_since_mark = 0

    def rewind(self) -> bool:
        if not self._pool.disturbed:
            return True
        self._restart()
        return False

    def state(self) -> Arrays:
        return {"envs.resets": np.array(self._resets), "envs.slots": np.array(self.size)}

    def restore(self, state: Arrays) -> None:
        if (saved := int(state["envs.slots"])) != self.size:
            raise InvalidInput(f"the run trained in {saved:,} slots, but {self._simulator.name} now has {self.size:,}")
        self._resets = int(state["envs.resets"])
        self._pool.disturbed = True
        logger.info("the state of %s cannot be saved, so the run goes on with new episodes", self._simulator.name)

    def _restart(self) -> None:
        with torch.inference_mode(False):
            shown = self._simulator.reset(training_seed(self._seed, self._resets))
        self._resets += 1
        self._pool.disturbed = False
        self._observed = self._read(shown)
        self._waiting = self._all_false
        self._lengths = torch.zeros(self.size, dtype=torch.int64, device=self._device)
        self._steps_to_limit = self._simulator.step_limit

    def _advance(self, transition: Transition, ended: Tensor) -> Observed | None:
        """Stores the new observations.

        Returns those that truncated slots reached, or None if the simulator lost them.
        """
        self._before = self._observed
        shown = self._read(transition.shown)
        if not transition.restarted:
            # A terminal observation may be anything, so the reset step repeats a real one.
            self._observed = self._where(ended, self._before, shown)
            self._waiting = ended
            return shown
        self._observed = shown
        self._waiting = self._all_false
        return self._read(transition.reached) if transition.reached else None

    def _final_masks(self, masks: Tensor | None) -> Tensor | None:
        """An episode that has ended need not offer any action. Then the step's own mask stands in."""
        own = self._before.masks
        return None if masks is None or own is None else torch.where(masks.any(1, keepdim=True), masks, own)

    def _within_step_limit(self, step: TimeStep) -> TimeStep:
        """Enforces a step limit that the simulator does not. Slots can only be reset together, so all are truncated."""
        self._steps_to_limit -= 1
        if self._steps_to_limit == 0:  # only now can any have reached it
            self._steps_to_limit = self._simulator.step_limit - int(self._lengths.max())
        if self._steps_to_limit > 0:
            return step
        truncated = step.truncated | (self._lengths > 0)
        self._restart()
        return step._replace(truncated=truncated)

    def _where(self, slots: Tensor, there: Observed, elsewhere: Observed) -> Observed:
        if slots.is_cpu and not slots.any():
            return elsewhere
        pairs = zip(there.observations, elsewhere.observations, strict=True)
        observations = [torch.where(slots.view(-1, *[1] * (one.ndim - 1)), one, other) for one, other in pairs]
        if there.masks is None or elsewhere.masks is None:
            return Observed(observations, None)
        return Observed(observations, torch.where(slots[:, None], there.masks, elsewhere.masks))

    def _read(self, shown: Shown) -> Observed:
        pairs = zip(shown.observations, self._forms, strict=True)
        observations = [self._copy(leaf, shape, dtype) for leaf, (shape, dtype) in pairs]
        return Observed(
            observations, None if shown.masks is None else self._copy(shown.masks, (self.size, -1), torch.bool)
        )

    def _copy(self, array: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """A copy on the training device, as the simulator may overwrite its array. JAX's arrays cross by DLPack."""
        if isinstance(array, np.ndarray):
            return as_tensor(np.array(array.reshape(shape), order="C"), self._device).to(dtype)
        tensor = array.detach() if isinstance(array, Tensor) else from_dlpack(array)
        return tensor.to(self._device, dtype, copy=True).reshape(shape)


def _fitted(leaf: Leaf, actions: Tensor) -> Any:
    """A network clips to a Box in float32. Another dtype needs rounding, or has slightly other bounds."""
    return leaf.fitted(actions.numpy(force=True)) if isinstance(leaf, Box) and leaf.dtype != np.float32 else actions

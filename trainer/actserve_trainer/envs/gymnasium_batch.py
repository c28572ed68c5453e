"""An `EnvBatch` in the task's pool of gymnasium environments."""

import logging

import numpy as np
import torch
from torch import Tensor

from actserve_evaluation.environments import instance
from actserve_evaluation.episodes import stacked
from actserve_policy.actions import packed
from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.inputs import Inputs
from actserve_policy.spaces import Array, Box, leaves
from actserve_trainer.data.info_means import InfoMeans
from actserve_trainer.data.snapshots import save
from actserve_trainer.data.trajectory import Leaves, as_tensor
from actserve_trainer.envs.batch import EnvBatch, Observed, TimeStep
from actserve_trainer.envs.task import Task
from actserve_trainer.envs.training_envs import TrainingEnvs
from actserve_trainer.run.learner import Arrays

logger = logging.getLogger(__name__)


def _ordinary_torch() -> torch.inference_mode:
    """Collecting runs without autograd, but an environment that is built on torch may need it."""
    return torch.inference_mode(False)


class GymnasiumBatch(EnvBatch):
    engine = "gymnasium"

    def __init__(self, task: Task, size: int, inputs: Inputs, device: torch.device) -> None:
        self.size = size
        self._task = task
        self._action_leaves = leaves(task.action_space)
        self._inputs = inputs
        self._device = device
        self._info = InfoMeans()
        self._no_flags = self._tensor(np.zeros(size, bool))
        self._shown: Leaves = []
        self._shown_at_mark: Leaves = []

    def reset(self, seed: int) -> None:
        with _ordinary_torch():
            self._envs = TrainingEnvs(self._task.pool, self.size, seed)
        self._shown = self._read(self._envs.now)
        self.mark()

    def observe(self) -> Observed:
        masks = self._tensor(np.array([step.mask for step in self._envs.now])) if self._task.masked else None
        return Observed(self._shown, masks)

    def step(self, actions: Leaves) -> TimeStep:
        given = []
        for (_, leaf), tensor in zip(self._action_leaves, actions, strict=True):
            values = tensor.numpy(force=True)
            given.append(leaf.fitted(values) if isinstance(leaf, Box) else values)
        before = self._envs.now
        with _ordinary_torch():
            steps = self._envs.step(packed(given).tolist())
            ended = [slot for slot, step in enumerate(steps) if step.ended]
            truncated = [slot for slot in ended if not steps[slot].terminated]
            # Before the reset, which may overwrite them.
            last_observations = self._read([steps[slot] for slot in truncated]) if truncated else []
            for slot in ended:
                self._info.add(steps[slot].numbers)
            if ended:
                self._envs.restart(ended)
        self._shown = self._read(self._envs.now)
        finals = self._shown
        if truncated:
            finals = [_with_rows(leaf, truncated, rows) for leaf, rows in zip(finals, last_observations, strict=True)]
        final_masks = None
        if truncated and self._task.masked:  # a last step need not offer any action
            masks = [own.mask if step.mask is None else step.mask for own, step in zip(before, steps, strict=True)]
            final_masks = self._tensor(np.array(masks))
        return TimeStep(
            rewards=self._tensor(np.array([step.reward for step in steps])),
            terminated=self._flags([slot for slot in ended if steps[slot].terminated]),
            truncated=self._flags(truncated),
            final_observations=finals,
            final_masks=final_masks,
        )

    def take_scalars(self) -> dict[str, float]:
        return self._info.take()

    def mark(self) -> None:
        self._shown_at_mark = self._shown
        self._envs.mark()

    def rewind(self) -> bool:
        envs = self._envs
        if not envs.disturbed:
            return True
        seeded = self._task.env.seeded
        with _ordinary_torch():
            same = seeded and envs.replay() and all(map(torch.equal, self._read(envs.now), self._shown_at_mark))
            if not same:
                envs.restart(range(self.size))
        if seeded and not same:
            logger.warning(
                "%s does not repeat an episode from its seed and actions, so the run goes on with new episodes",
                self._task.spec.id,
            )
        self._shown = self._read(envs.now)
        self.mark()
        return same

    def state(self) -> Arrays:
        return self._envs.state() | save(dict(zip(self._leaf_names(), self._shown_at_mark, strict=False)))

    def restore(self, state: Arrays) -> None:
        if (saved := len(state["envs.seeds"])) != self.size:
            raise InvalidInput(
                f"the run trained in {saved} instances, but would go on in {self.size}: give it the same `concurrency=`"
            )
        self._envs.restore(state)
        # A migrated checkpoint has none, so its replay is trusted.
        self._shown_at_mark = [self._tensor(state[name].copy()) for name in self._leaf_names() if name in state]

    def _leaf_names(self) -> list[str]:
        return [f"envs.shown.{number}" for number in range(len(self._shown))]

    def _read(self, steps: list[instance.TimeStep]) -> Leaves:
        """Copies of the observations, checked as a served policy would check them."""
        try:
            parts = self._inputs.observations(stacked(self._task.env, [step.observation for step in steps]))
        except InvalidInput as error:
            raise ActserveError(f"{self._task.spec.id} gave a wrong observation: {error}") from error
        return [self._tensor(part) for part in parts]

    def _flags(self, slots: list[int]) -> Tensor:
        """True in these slots."""
        if not slots:
            return self._no_flags
        flags = np.zeros(self.size, bool)
        flags[slots] = True
        return self._tensor(flags)

    def _tensor(self, array: Array) -> Tensor:
        return as_tensor(array, self._device)


def _with_rows(leaf: Tensor, slots: list[int], rows: Tensor) -> Tensor:
    changed = leaf.clone()
    changed[slots] = rows
    return changed

"""An `EnvBatch` in the task's pool of gymnasium environments."""

import logging

import numpy as np
import torch
from torch import Tensor

from actserve_evaluation.environments.instance import TimeStep
from actserve_evaluation.episodes import stacked
from actserve_policy.errors import ActserveError, InvalidInput
from actserve_policy.inputs import Inputs
from actserve_policy.spaces import Box
from actserve_trainer.deep.observations import Observations, Packer
from actserve_trainer.deep.rollout import Outcomes
from actserve_trainer.deep.snapshots import save
from actserve_trainer.deep.training_envs import TrainingEnvs
from actserve_trainer.envs.task import Task
from actserve_trainer.run.learner import Arrays
from actserve_trainer.settings.networks import DeepSettings

logger = logging.getLogger(__name__)


def _ordinary_torch() -> torch.inference_mode:
    """The learner runs without autograd, but an environment that is built on torch may need it."""
    return torch.inference_mode(False)


class GymnasiumBatch:
    """For Monte Carlo returns there is one environment, and a rollout is `envs` whole episodes, end to end."""

    engine = "gymnasium"

    def __init__(self, task: Task, settings: DeepSettings, pack: Packer, inputs: Inputs, device: torch.device) -> None:
        self.size = 1 if settings.whole_episodes else min(settings.envs, task.env.layout.limit)
        # With fewer instances than `envs`, each plays for longer, so that an update has as many steps.
        length = settings.sequence_length
        self._steps = -(-settings.envs * settings.rollout_steps // (self.size * length)) * length
        self._task, self._settings, self._pack, self._inputs = task, settings, pack, inputs
        self._device = device
        self._box = task.action_space if isinstance(task.action_space, Box) else None
        with _ordinary_torch():
            self._envs = TrainingEnvs(task.pool, self.size, settings.seed)
        self._now = self._marked = self._read(self._envs.now)
        """What the slots show, and what they showed when the last rollout was finished."""
        self.begin()

    def _read(self, steps: list[TimeStep]) -> Observations:
        """Copies of the observations, checked as a served policy would check them."""
        try:
            parts = self._inputs.observations(stacked(self._task.env, [step.observation for step in steps]))
        except InvalidInput as error:
            raise ActserveError(f"{self._task.spec.id} gave a wrong observation: {error}") from error
        return self._pack([torch.from_numpy(part).to(self._device) for part in parts])

    def resume(self) -> bool:
        envs = self._envs
        if not envs.disturbed:
            return True
        with _ordinary_torch():
            same = self._task.env.seeded and envs.replay() and all(map(torch.equal, self._read(envs.now), self._marked))
            if not same:
                if self._task.env.seeded:
                    logger.warning(
                        "%s does not repeat an episode from its seed and actions, so the run goes on with new episodes",
                        self._task.spec.id,
                    )
                envs.restart(range(self.size))
        self._now = self._marked = self._read(envs.now)
        envs.mark()
        return same

    def begin(self) -> None:
        self._outcomes: list[tuple[float, bool, bool]] = []
        self._cut_steps: list[int] = []
        self._cut_observations = [[part[:0] for part in self._now]]
        self._first_episode = self._envs.episodes

    def is_full(self) -> bool:
        if self._settings.whole_episodes:
            return self._envs.episodes - self._first_episode == self._settings.envs
        return len(self._outcomes) == self._steps * self.size

    def observations(self) -> Observations:
        return self._now

    def masks(self) -> Tensor | None:
        if not self._task.masked:
            return None
        return torch.from_numpy(np.array([step.mask for step in self._envs.now])).to(self._device)

    def step(self, actions: Tensor) -> None:
        envs, given = self._envs, actions.cpu().numpy()
        with _ordinary_torch():
            steps = envs.step((self._box.fitted(given) if self._box else given).tolist())
            if ended := [slot for slot, step in enumerate(steps) if step.ended]:
                if cut := [slot for slot in ended if not steps[slot].terminated]:
                    self._cut_steps += [len(self._outcomes) + slot for slot in cut]
                    self._cut_observations.append(self._read([steps[slot] for slot in cut]))
                envs.restart(ended)
        self._outcomes += [step[2:5] for step in steps]
        self._now = self._read(envs.now)

    def ended(self) -> Tensor:
        return torch.tensor([ended for _, _, ended in self._outcomes[-self.size :]], device=self._device)

    def finish(self) -> Outcomes:
        self._marked = self._now
        self._envs.mark()
        table = torch.from_numpy(np.array(self._outcomes)).to(self._device, torch.float32).view(-1, self.size, 3)
        return Outcomes(
            table[..., 0],
            table[..., 1].bool(),
            table[..., 2].bool(),
            torch.tensor(self._cut_steps, dtype=torch.int64, device=self._device),
            [torch.cat(parts) for parts in zip(*self._cut_observations, strict=True)],
        )

    def _names(self) -> list[str]:
        return ["envs.observations", *(f"envs.image{i}" for i in range(len(self._now) - 1))]

    def state(self) -> Arrays:
        return self._envs.state() | save(dict(zip(self._names(), self._marked, strict=True)))

    def restore(self, state: Arrays) -> None:
        if (saved := len(state["envs.seeds"])) != self.size:
            raise InvalidInput(
                f"the run trained in {saved} instances, but would go on in {self.size}: give it the same `concurrency=`"
            )
        self._envs.restore(state)
        self._marked = [torch.tensor(state[name], device=self._device) for name in self._names()]

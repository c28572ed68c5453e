"""Steps a batch a few times, to see that it keeps its own conventions, and whether it repeats from a seed."""

import hashlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from actserve_evaluation.environments.batched import arrays
from actserve_evaluation.environments.batched.simulator import Shown, Simulator, Transition
from actserve_evaluation.environments.instance import EnvFacts, TimeStep
from actserve_evaluation.environments.normalizers import Normalizers
from actserve_evaluation.environments.recordings import FIRST_SEED, Speed
from actserve_evaluation.environments.user_code import file_of_class
from actserve_policy.description import Description, output_for
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.inputs import Inputs
from actserve_policy.spaces import Array, unflatten

# Limits in steps, not seconds: a simulator that ignores seeds continues from where the check leaves it, and runs must
# be repeatable.
_FEWEST_STEPS = 3
_MOST_STEPS = 24
_SLOT_STEPS = 1024


@dataclass(frozen=True)
class BatchFacts:
    kind: str
    slots: int
    device: str
    """Where its arrays are, as torch names it."""
    repeats: bool
    """Whether a seed and the same actions give the whole batch's episodes again."""
    steps_chosen_slots: bool
    """If not, every slot steps while any is played."""
    loses_last_observations: bool | None
    """None if the check saw no truncated episode, and its kind does not tell."""

    def notes(self, asked_slots: int | None) -> list[str]:
        """What is done differently for it, and why."""
        notes = []
        if asked_slots not in (None, self.slots):
            notes.append(
                f"has {self.slots:,} slots, not {asked_slots:,}: `envs=` goes to a factory's num_envs parameter"
            )
        if self.loses_last_observations:
            notes.append("loses an episode's last observation, so the one before stands for it at a time limit")
        return notes


class BatchExamination:
    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._name = simulator.name
        self._steps = min(_MOST_STEPS, max(_FEWEST_STEPS, _SLOT_STEPS // simulator.size))
        self._loses = None if simulator.may_lose_observations else False
        description = Description.model_construct(
            observation_space=simulator.observation_space,
            action_space=simulator.action_space,
            output=output_for(simulator.action_space),
        )
        self._inputs = Inputs("its space", description)
        played = self._play()
        self.batch = BatchFacts(
            kind=simulator.kind,
            slots=simulator.size,
            device=simulator.device,
            repeats=not simulator.ignores_seeds and self._play() == played,
            steps_chosen_slots=simulator.steps_chosen_slots,
            loses_last_observations=self._loses,
        )

    @property
    def facts(self) -> EnvFacts:
        simulator = self._simulator
        metadata = getattr(simulator.env, "metadata", None) or {}
        file: Path | None = file_of_class(getattr(simulator.env, "unwrapped", simulator.env))
        return EnvFacts(
            observation_space=simulator.observation_space,
            action_space=simulator.action_space,
            step_limit=simulator.step_limit,
            masked=bool(simulator.masked),
            builtin=None,
            class_file=file,
            normalizers=Normalizers(),
            action_names=tuple(map(str, metadata.get("action_names", ()))),
            observation_names=tuple(map(str, metadata.get("observation_names", ()))),
            grid=(),
            frames_per_second=None,
            step_timeout=None,
            declared_actions=simulator.declared_actions,
        )

    def _play(self) -> bytes:
        """Gives a digest of what it saw, and sets `example` and `speed`."""
        simulator = self._simulator
        waiting = np.zeros(simulator.size, bool)
        first = self._checked(simulator.reset(FIRST_SEED), ~waiting)
        observation = unflatten(simulator.observation_space, (leaf[0] for leaf in first.observations))
        self.example = TimeStep.first(observation, None if first.masks is None else first.masks[0])
        digest = hashlib.md5(usedforsecurity=False)
        seconds = 0.0
        cpu_began = time.process_time()
        for leaf in first.observations:
            digest.update(leaf.tobytes())
        for _ in range(self._steps):
            actions = simulator.idle_actions()
            began = time.perf_counter()
            step = simulator.step(actions)
            rewards = self._column(step.rewards, "rewards")
            seconds += time.perf_counter() - began
            ended = self._ended(step, rewards, waiting)
            waiting = ended & (not step.restarted)
            for part in rewards, ended, *self._checked(step.shown, ~waiting).observations:
                digest.update(part.tobytes())
        steps = self._steps * simulator.size
        self.speed = Speed(seconds / steps, (time.process_time() - cpu_began) / steps)
        return digest.digest()

    def _ended(self, step: Transition, rewards: Array, waiting: Array) -> Array:
        terminated = self._column(step.terminated, "terminated").astype(bool)
        truncated = self._column(step.truncated, "truncated").astype(bool)
        ended: Array = terminated | truncated
        if rewards[waiting].any() or ended[waiting].any():
            raise InvalidInput(
                f"{self._name} is taken to reset a slot in the step after its episode ends, but that step gave a reward"
                ' or ended an episode. If it resets in the same step, set its metadata["autoreset_mode"] to'
                " gymnasium.vector.AutoresetMode.SAME_STEP"
            )
        if step.restarted and (truncated & ~terminated).any():
            self._loses = step.reached is None
        return ended

    def _column(self, values: Any, what: str) -> Array:
        size = self._simulator.size
        if tuple(getattr(values, "shape", ())) not in [(size,), (size, 1)]:
            raise InvalidInput(
                f"the step of {self._name} gave {brief(values)} as {what}, but an array of {size:,} values is needed"
            )
        return arrays.to_numpy(values).ravel()

    def _checked(self, shown: Shown, playing: Array) -> Shown:
        """The rows that a policy would act on. Refuses what a server would refuse."""
        simulator = self._simulator
        for leaf in shown.observations:
            if tuple(getattr(leaf, "shape", ()))[:1] != (simulator.size,):
                raise InvalidInput(
                    f"{self._name} gave {brief(leaf)} as observations, but an array with {simulator.size:,} rows, one"
                    " for each slot, is needed"
                )
        rows = shown.rows(np.flatnonzero(playing))
        if playing.any():
            try:
                parts = self._inputs.observations(unflatten(simulator.observation_space, iter(rows.observations)))
                self._inputs.masks(rows.masks, parts)
            except InvalidInput as error:
                raise InvalidInput(f"{self._name} gave a wrong observation or mask: {error}") from None
        return rows

"""Decides how an environment must be played for its scores to be right, or refuses it."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actserve_evaluation.environments.batched import kept
from actserve_evaluation.environments.batched.batch_pool import BatchPool
from actserve_evaluation.environments.batched.examination import BatchExamination, BatchFacts
from actserve_evaluation.environments.examination import Examination, Repeatability
from actserve_evaluation.environments.instance import EnvFacts, EnvRecipe, TimeStep
from actserve_evaluation.environments.making import EnvMaker, MadeBatch, MadeGame
from actserve_evaluation.environments.pool import MAX_INSTANCES, Pool, PoolLayout
from actserve_evaluation.environments.recordings import Speed
from actserve_evaluation.environments.user_code import forget_edited_files, running_user_code
from actserve_evaluation.games.pool import GamePool
from actserve_policy.cores import usable_cores
from actserve_policy.description import EnvSpec, Seating
from actserve_policy.errors import InvalidInput, listed
from actserve_policy.spaces import byte_count

if TYPE_CHECKING:
    from actserve_evaluation.games.examination import GameFacts

MAX_CONCURRENCY = 4096

# episodes side by side: in this process, and with a process for each
_WIDTH = 256
_ISOLATED_WIDTH = 16
_WORKERS = 32
_INSTANCES_PER_CORE = 8
_OPENING_SECONDS = 2.0  # an environment that is slow to make gets only as many instances as open in this time
_BATCH_BYTES = 2**21  # large observations get fewer slots, so that a batch fits in one message

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckedEnv:
    """An environment that is fit to train and score on, and the way to do it."""

    recipe: EnvRecipe
    facts: EnvFacts
    layout: PoolLayout
    in_process: Repeatability
    in_workers: Repeatability | None
    """With a process for each instance. Only tried if there was a problem in this process."""
    speed: Speed
    opening_seconds: float
    example: TimeStep
    batch: BatchFacts | None = None
    """If it is a batched simulator. Then no episode has a seed of its own."""
    game: "GameFacts | None" = None
    """If it has several agents. Then `facts` are those of the ones that the policy plays."""

    @property
    def maker(self) -> EnvMaker:
        return self.recipe.maker

    @property
    def spec(self) -> EnvSpec:
        spec = self.maker.spec(self.facts.step_limit)
        return spec.model_copy(update={"seating": self.game.roster.seating}) if self.game else spec

    @property
    def seeded(self) -> bool:
        """Whether an episode depends on its seed alone. If not, one instance plays all that are scored, in sequence."""
        return (self.in_workers or self.in_process).seeded

    @property
    def ageing(self) -> tuple[str, ...]:
        """The variables by which the task changes as an instance is used. One can train on it, but not score."""
        return self.in_process.ageing or (self.in_workers or self.in_process).ageing

    @property
    def only_one(self) -> bool:
        """Whether a second instance fails or interferes, even in another process."""
        return (self.in_workers or self.in_process).beside is False

    @property
    def widest(self) -> int:
        """A bound on the episodes played side by side that, unlike the layout's width, depends on no timing."""
        row = byte_count(self.facts.observation_space)
        if self.batch:
            return min(max(1, _BATCH_BYTES // row), self.batch.slots, MAX_CONCURRENCY)
        if not (self.seeded or self.game):
            return 1
        isolated = self.in_workers is not None and self.layout.limit == MAX_INSTANCES
        return min(max(1, _BATCH_BYTES // row), _ISOLATED_WIDTH if isolated else self.layout.limit)

    def pool(self, **kwargs: Any) -> Pool:
        """`kwargs` adds arguments that do not change the task, such as `render_mode`."""
        if self.batch and kwargs:
            raise InvalidInput(f"{self.maker.id} is a batch, which is not rendered: let its factory open a viewer")
        if self.batch:
            return BatchPool(self.recipe, self.layout)
        maker = replace(self.maker, kwargs={**self.maker.kwargs, **kwargs})
        return (GamePool if self.game else Pool)(replace(self.recipe, maker=maker), self.layout)

    def notes(self) -> list[str]:
        """What is done differently for this environment, and why."""
        if self.batch:
            return self.batch.notes(self.maker.envs)
        if self.game:
            return self.game.notes(self.in_process, self.layout.limit)
        notes = []
        in_process = self.in_process
        in_workers = self.in_workers
        if names := self.facts.normalizers.names:
            notes.append(
                f"is played without {listed(names)}: scores are in the task's own rewards, and a network takes raw"
                " observations and normalises them itself"
            )
        if self.ageing:
            notes.append(
                f"changes as an instance is used, by {listed(self.ageing)}, so a score says only how a policy does"
                " on a new instance, as at a curriculum's first level"
            )
        if not self.seeded:
            generators = (in_workers or in_process).unseeded_generators
            why = f" (the seed does not set {listed(generators)})" if generators else ""
            notes.append(
                f"does not repeat an episode from its seed{why}, so a score's episodes are played in sequence, and"
                " comparisons are unpaired. Both are quicker if all randomness comes from self.np_random, and reset"
                " keeps nothing"
            )
        elif self.only_one:
            why = (in_workers or in_process).refusal or "two of them interfere"
            notes.append(f"is played with one instance at a time: {why}")
        elif in_workers:
            why = "its instances share state"
            if in_process.changes_folder:
                why = "it changes the working directory"
            elif in_process.unseeded_generators:
                why = f"it draws from {listed(in_process.unseeded_generators)}, which is then seeded for each episode"
            elif in_process.refusal:
                why = "one process cannot hold two"
            notes.append(f"gets a process for each instance, as {why}")
        return notes


def check_concurrency(concurrency: int | None) -> None:
    if concurrency is not None and not 1 <= concurrency <= MAX_CONCURRENCY:
        raise InvalidInput(f"concurrency is {concurrency}, but 1 to {MAX_CONCURRENCY} fit")


def check(recipe: EnvRecipe | EnvMaker, concurrency: int | None = None, *, quiet: bool = False) -> CheckedEnv:
    """Plays a few short episodes several times, with at most `concurrency` instances open.

    Raises `InvalidInput`, with the cause and the fix, if no way of playing would give a right score.
    """
    check_concurrency(concurrency)
    forget_edited_files()
    recipe = recipe if isinstance(recipe, EnvRecipe) else EnvRecipe(recipe)
    recipe = replace(recipe, maker=replace(recipe.maker, folder=recipe.maker.folder or Path.cwd()))
    with running_user_code(recipe.maker.id):
        checked = _checked_as_made(recipe, concurrency)
    if not checked.game and recipe.maker.seating != Seating():
        raise InvalidInput(f"{recipe.maker.id} has one agent, so `agents=`, `others=` and `self_play=` have no use")
    for note in () if quiet else checked.notes():
        logger.info("%s %s", recipe.maker.id, note)
    return checked


def _checked_as_made(recipe: EnvRecipe, concurrency: int | None) -> CheckedEnv:
    """A batch is one instance, so `concurrency` does not bear on it."""
    maker = recipe.maker
    began = time.perf_counter()
    made = kept.find(maker)
    if made is None or not made.can_start_afresh:
        kept.make_room_for(maker)
        try:
            return _checked(recipe, concurrency)
        except MadeGame:
            from actserve_evaluation.games.examination import examine

            return examine(recipe, concurrency)
        except MadeBatch as batch:
            kept.keep(kept.Made(batch.env, maker))
    opening_seconds = time.perf_counter() - began
    with BatchPool(recipe, PoolLayout()) as pool:
        exam = BatchExamination(pool.simulator)
    checked = CheckedEnv(
        recipe=recipe,
        facts=exam.facts,
        layout=PoolLayout(limit=exam.batch.slots),
        in_process=Repeatability(used=False),
        in_workers=None,
        speed=exam.speed,
        opening_seconds=opening_seconds,
        example=exam.example,
        batch=exam.batch,
    )
    return replace(checked, layout=replace(checked.layout, width=checked.widest))


def _checked(recipe: EnvRecipe, concurrency: int | None) -> CheckedEnv:
    exam = Examination(recipe, concurrency)
    in_process, in_workers = exam.run()
    found = in_workers or in_process
    if found.stateful_wrapper and found.fresh:
        raise InvalidInput(
            f"the wrapper {found.stateful_wrapper} of {recipe.maker.id} keeps state from one episode to the next,"
            " such as running statistics, so a score would depend on what was played before: take it off. Networks"
            " normalise observations and rewards themselves"
        )
    if found.seeded and found.fresh is False:
        raise instances_differ(recipe.maker.id)
    layout = _layout(exam, in_process, in_workers, concurrency)
    spaces = exam.facts.observation_space, exam.facts.action_space
    recipe = replace(recipe, spaces=spaces, idle_generators=exam.idle_generators if found.seeded else ())
    checked = CheckedEnv(
        recipe=recipe,
        facts=exam.facts,
        layout=layout,
        in_process=in_process,
        in_workers=in_workers,
        speed=exam.speed,
        opening_seconds=exam.opening_seconds,
        example=exam.example,
    )
    return replace(checked, layout=replace(layout, width=min(layout.width, checked.widest)))


def _layout(
    exam: Examination, in_process: Repeatability, in_workers: Repeatability | None, concurrency: int | None
) -> PoolLayout:
    found = in_workers or in_process
    limit = concurrency or MAX_INSTANCES
    speed = exam.speed
    timeout = exam.timeout
    if found.fresh is None or found.beside is False or not (found.seeded or in_process.beside):  # one instance only
        works_here = (
            in_process.fresh is not None and not in_process.changes_folder and (in_process.seeded or not found.seeded)
        )
        needs_worker = in_workers is not None and (speed.slow or not works_here)
        return PoolLayout(workers=int(needs_worker), limit=1, width=1, timeout=timeout)
    if in_workers and in_workers.seeded:  # a process for each instance
        return PoolLayout(workers=limit, limit=limit, width=concurrency or _ISOLATED_WIDTH, timeout=timeout)
    if speed.slow and exam.repeats_in_a_worker():
        cores = math.ceil(usable_cores())
        # While one instance waits, another can use its core.
        per_core = max(1, int(speed.seconds / max(speed.cpu_seconds, 1e-6) + 0.25))
        workers = min(cores * per_core, concurrency or max(cores, _WORKERS))
        width = max(workers, _INSTANCES_PER_CORE * cores) if per_core == 1 else workers
        return PoolLayout(workers=workers, limit=limit, width=width, timeout=timeout)
    affordable = max(4, int(_OPENING_SECONDS / max(exam.opening_seconds, 1e-6)))
    return PoolLayout(workers=0, limit=limit, width=concurrency or min(_WIDTH, affordable), timeout=timeout)


def refuse_ageing(name: str, variables: Sequence[str]) -> None:
    if variables:
        raise InvalidInput(
            f"{name} changes as an instance is used, as a curriculum does: reset does not clear {listed(variables)},"
            " and in the end the same seed and actions give another episode. A score would be of the first level"
            " alone. Give the environment an argument that fixes the level, and pass it in `env_kwargs=`"
        )


def instances_differ(name: str) -> InvalidInput:
    return InvalidInput(
        f"two instances of {name} differ for one seed, as when a map is drawn as the environment is made, so a policy"
        " would be trained on one task and scored on others: draw it with a fixed seed, or in reset from self.np_random"
    )

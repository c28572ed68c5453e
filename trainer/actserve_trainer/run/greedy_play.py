"""The episodes that a run plays beside training: evaluations, choosing a policy, its score, and the untrained one's.

Unless the user sets numbers of episodes, these take no more simulator steps than training does.
"""

import math
from collections.abc import Callable, Collection

import numpy as np

from actserve_evaluation.environments.batched.batch_pool import BatchPool
from actserve_evaluation.environments.instance import EnvFailed
from actserve_evaluation.environments.pool import Stopped
from actserve_evaluation.episodes import Actor, Player
from actserve_policy.bundle.manifest import History
from actserve_policy.description import Description, Score
from actserve_policy.spaces import Array
from actserve_trainer.envs.seeds import scoring_seeds, selection_seeds
from actserve_trainer.run.judge import UNKNOWN, Judged
from actserve_trainer.run.learner import Arrays, EnvLearner
from actserve_trainer.run.scoring import SamplingActor, greedy_actor, probes_of
from actserve_trainer.settings.run import RunSettings

_FEWEST_EPISODES = 3
_EVALUATIONS_SHARE = 0.4
"""Of the training steps. The next two are shares of what then remains."""
_FINALIST_SHARE = 0.3
_SCORE_SHARE = 0.8
_EVALUATION_SETTINGS = {"evaluations", "eval_episodes", "target_return"}
_CLOSING_WAVES = 5
"""The last evaluation, two finalists, the score and the untrained policy's."""
_FIRST_LOOK = 10
"""This many episodes of the untrained policy usually show that the trained one is better."""


class GreedyPlay:
    """The `Judge` of a run in a simulator."""

    def __init__(
        self,
        player: Player,
        description: Description,
        learner: EnvLearner,
        settings: RunSettings,
        asked: Collection[str],
    ) -> None:
        """`asked` names the settings that the user gave."""
        self.steps = 0
        """The simulator's steps so far."""
        self._player = player
        self._description = description
        self._learner = learner
        self._settings = settings
        self._asked = asked
        self._batch = player.env.batch
        self._together = player.width if player.slots_stepped else 1
        """How many episodes cost no more steps than one, as all slots of a batch step together."""

    def can_evaluate(self, trained: int) -> bool:
        """False while earlier evaluations have used up their share."""
        if "evaluations" in self._asked:
            return True
        learner = self._learner
        if trained < learner.steps_between_evaluations:
            return False
        if self._batch:
            # Evaluating resets every training episode. Leave time between evaluations for those to run long.
            if _EVALUATIONS_SHARE * trained < self._batch.slots * self._longest:
                return False
            if self.steps + (1 + _CLOSING_WAVES) * self._wave_steps > learner.steps / learner.progress:
                return False
        return self.steps <= _EVALUATIONS_SHARE * learner.steps

    @property
    def _longest(self) -> int:
        """The longest episode in a batch so far."""
        pool = self._player.pool
        return pool.longest_episode if isinstance(pool, BatchPool) else 0

    @property
    def _wave_steps(self) -> int:
        """What even one episode costs, where all slots of a batch step along with it. Otherwise 0."""
        return (self._player.slots_stepped or 0) * self._longest

    def evaluation(self) -> Callable[[Arrays], float]:
        """Returns a function from parameters to their mean return."""
        settings = self._settings
        learner = self._learner
        is_only_one = not self.steps and learner.progress >= 1 and not _EVALUATION_SETTINGS & set(self._asked)
        if is_only_one and _CLOSING_WAVES * self._wave_steps > learner.steps:
            return lambda _: UNKNOWN  # there is nothing to choose from, and the score follows
        # A starting version is evaluated before any training, so it borrows from the first stretch.
        first_stretch = learner.steps / (learner.progress * settings.evaluations) if learner.progress else math.inf
        allowance = _EVALUATIONS_SHARE * max(learner.steps, first_stretch) - self.steps
        # With few episodes, a policy could reach the target by luck.
        if "eval_episodes" in self._asked or settings.target_return is not None:
            allowance = math.inf
        return self._scorer(selection_seeds(settings.eval_episodes), allowance)

    def final(self) -> Callable[[Arrays], float]:
        """The same, on seeds that no evaluation has seen."""
        settings = self._settings
        seeds = selection_seeds(settings.eval_episodes + settings.score_episodes)[settings.eval_episodes :]
        return self._scorer(seeds, self._allowance_to_score(_FINALIST_SHARE))

    def scored(self, parameters: Arrays, history: History, in_a_hurry: Callable[[], bool]) -> Judged:
        actor = SamplingActor(self._description, self._learner.outputs(parameters))
        self._player.cut_off = 0
        seeds = scoring_seeds(self._settings.score_episodes)
        returns = self._returns(actor, seeds, self._allowance_to_score(_SCORE_SHARE))
        self._player.warn_of_default_limit(len(returns))
        score = Score(mean_return=float(returns.mean()), episodes=len(returns))
        warning = None
        try:
            if not in_a_hurry() and self._wave_steps <= max(0, self._steps_left()):
                warning = lack_of_progress(returns, self._untrained_returns(returns), history.training.returns)
        except (Stopped, EnvFailed):
            if not in_a_hurry():
                raise
        return Judged(self._description.model_copy(update={"score": score}), actor.probes(), warning)

    def unscored(self, parameters: Arrays) -> Judged:
        example = self._player.env.example
        outputs = self._learner.outputs(parameters)
        return Judged(self._description, probes_of(self._description, outputs, [(example.observation, example.mask)]))

    def _untrained_returns(self, trained_returns: Array) -> Array:
        """The untrained policy's returns on the score's first seeds, and on more if those do not show it to
        be worse."""
        actor = self._actor(self._learner.untrained())
        seeds = scoring_seeds(len(trained_returns))
        returns = self._returns(actor, seeds[: max(_FIRST_LOOK, self._together)], self._steps_left())
        if is_better(trained_returns, returns) or self._steps_left() <= self._wave_steps:
            return returns
        return np.append(returns, self._returns(actor, seeds[len(returns) :], self._steps_left()))

    def _steps_left(self) -> int:
        return self._learner.steps - self.steps

    def _allowance_to_score(self, share: float) -> float:
        return math.inf if "score_episodes" in self._asked else share * self._steps_left()

    def _actor(self, parameters: Arrays) -> Actor:
        return greedy_actor(self._description, self._learner.outputs(parameters))

    def _scorer(self, seeds: range, allowance: float) -> Callable[[Arrays], float]:
        """A function that scores parameters. Its first call plays the seeds that fit, and later calls play the same."""

        def play(parameters: Arrays) -> float:
            nonlocal seeds, allowance
            returns = self._returns(self._actor(parameters), seeds, allowance)
            seeds = seeds[: len(returns)]
            allowance = math.inf
            return float(returns.mean())

        return play

    def _returns(self, actor: Actor, seeds: range, allowance: float) -> Array:
        """The returns of as many of the first seeds as fit into `allowance` steps.

        Episodes may be far shorter than their limit, so they are played in growing waves, each to its end.
        """
        returns: dict[int, float] = {}
        player = self._player
        longest = 1
        sure_to_fit = self._episodes_within(allowance, player.env.facts.step_limit, len(seeds))
        wave = max(_FEWEST_EPISODES, self._together, sure_to_fit)
        while wave > 0 and len(returns) < len(seeds):
            before = player.steps
            for outcome in player.play(actor, seeds[len(returns) :][:wave]):
                returns[outcome.seed] = outcome.total
                longest = max(longest, outcome.length)
            allowance -= player.steps - before
            self.steps += player.steps - before
            wave = self._episodes_within(allowance, longest, 3 * len(returns))
        return np.array([returns[seed] for seed in seeds[: len(returns)]])

    def _episodes_within(self, allowance: float, length: int, most: int) -> int:
        """How many episodes of this length fit."""
        groups = min(math.ceil(most / self._together), allowance / (length * (self._player.slots_stepped or 1)))
        return int(groups) * self._together


def is_better(returns: Array, other_returns: Array) -> bool:
    """Whether `returns` lead by over two standard errors, on the seeds that both have played."""
    gains = returns[: len(other_returns)] - other_returns
    error = gains.std(ddof=1) / math.sqrt(len(gains)) if len(gains) > 1 else 0
    return bool(gains.mean() > 2 * error)


def lack_of_progress(returns: Array, untrained_returns: Array, training_returns: list[float]) -> str | None:
    """What to tell a user whose policy plays no better than it did before training."""
    if is_better(returns, untrained_returns):
        return None
    paired = returns[: len(untrained_returns)]
    if not np.any(training_returns) and not returns.any():
        cause = "Every return was 0: check that the environment gives rewards, and that random play can reach one"
    elif np.array_equal(paired, untrained_returns):
        cause = "Each episode earned the same for both: train for longer, or check that actions affect the rewards"
    else:
        cause = "It may need more training, or an observation that shows more of what matters"
    return (
        f"it plays no clearly better than before any training: {paired.mean():.5g} against"
        f" {untrained_returns.mean():.5g}, over {len(paired):,} episodes. {cause}"
    )

"""What a learner is asked to learn."""

from dataclasses import dataclass
from typing import Protocol

from actserve_evaluation.environments.checking import CheckedEnv, check
from actserve_evaluation.environments.instance import EnvRecipe
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.environments.pool import Pool
from actserve_evaluation.episodes import Player
from actserve_evaluation.games.player import player_for
from actserve_policy.description import Description, EnvSpec, Output, Score
from actserve_policy.spaces import Discrete, Space

SCORING_WIDTH = 32
"""Enough episodes at once to spread the cost of a forward pass, and few enough instances to be quick to make.

It is fixed, not timed: batch size changes the rounding, and the same seed must give the same policy.
"""
_STATES_AT_ONCE = 2**14


class Spaces(Protocol):
    """All that the shape of a model depends on, besides the settings."""

    @property
    def observation_space(self) -> Space: ...

    @property
    def action_space(self) -> Space: ...

    @property
    def needs_normalizing(self) -> bool:
        """Whether the model must normalise observations, whatever the settings say."""


@dataclass(frozen=True)
class Task:
    env: CheckedEnv
    pool: Pool
    """For training and scoring alike, so that one limit holds for both. Whoever uses it last closes it."""
    spec: EnvSpec
    observation_space: Space
    action_space: Space
    masked: bool
    """Whether learning uses masks. If not, ignore any that the environment gives."""
    builtin: str | None
    """The class's name, such as "CartPoleEnv", if this is gymnasium's own with no subclass or wrapper around it.

    A fast path may replace only these, and must still mind the arguments that the environment was made with.
    """

    @classmethod
    def inspect(cls, make_env: EnvMaker, use_masks: bool = True, concurrency: int | None = None) -> "Task":
        env = check(EnvRecipe(make_env, use_masks, final_info=True), concurrency)
        facts = env.facts
        return cls(
            env=env,
            pool=env.pool(),
            spec=env.spec,
            observation_space=facts.observation_space,
            action_space=facts.action_space,
            masked=facts.masked,
            builtin=facts.builtin,
        )

    @property
    def make_env(self) -> EnvMaker:
        """Makes an instance to inspect. Use it only while the pool has none open."""
        return self.env.maker

    @property
    def needs_normalizing(self) -> bool:
        """The environment's own normalising wrapper has been taken off, so the model does its work."""
        return self.env.facts.normalizers.space is not None

    @property
    def needs_sampling(self) -> bool:
        game = self.env.game
        return game is not None and game.roster.opposed and game.needs_sampling

    def player(self, width: int = SCORING_WIDTH) -> Player:
        if self.builtin and isinstance(self.observation_space, Discrete):  # each instance builds a table of all states
            width = min(width, max(2, _STATES_AT_ONCE // self.observation_space.n))
        return player_for(self.env, self.pool, None if self.env.batch else width)

    def describe(
        self, algorithm: str, output: Output, epsilon: float | None, score: Score | None = None
    ) -> Description:
        return Description.checked(
            algorithm=algorithm,
            env=self.spec,
            observation_space=self.observation_space,
            action_space=self.action_space,
            needs_mask=self.masked,
            action_names=self.env.facts.action_names,
            observation_names=self.env.facts.observation_names,
            output=output,
            epsilon=epsilon,
            sample=self.needs_sampling,
            score=score,
        )

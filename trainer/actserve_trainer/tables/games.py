"""The same rules in an environment with several agents. Those that the policy plays learn into one table."""

import contextlib
from collections.abc import Callable

import numpy as np

from actserve_evaluation.environments.instance import TimeStep
from actserve_evaluation.episodes import Batch, row_of
from actserve_evaluation.games.player import GamePlayer
from actserve_policy.spaces import Array
from actserve_trainer.envs.seeds import training_seed
from actserve_trainer.envs.task import Task
from actserve_trainer.tables.population import Population
from actserve_trainer.tables.rules import LoopSettings
from actserve_trainer.tables.stepped import Episode, EpisodeMaker, SteppedEngine


class GameEngine(SteppedEngine):
    """For one learner. A game counts as one episode of the run."""

    def __init__(self, loop: LoopSettings, task: Task, population: Population, seed: int, envs: int) -> None:
        super().__init__(loop, task, population, seed, envs)
        self._player = GamePlayer(task.env, task.pool, envs)
        self._space = task.observation_space

    def _play(self, numbers: range, episode: EpisodeMaker, finish: Callable[[int, float, int], None]) -> None:
        by_seed: dict[int, Episode] = {}

        def act(batch: Batch) -> Array:
            assert batch.rewards is not None
            actions = []
            for row, seed in enumerate(batch.seeds.tolist()):
                mask = None if batch.masks is None else batch.masks[row]
                now = TimeStep(row_of(self._space, batch.observations, row), mask, batch.rewards[row], False, False)
                if seed in by_seed:
                    _, _, action = by_seed[seed].send(now)
                else:
                    by_seed[seed] = episode(0, 0, seed, now)
                    _, _, action = next(by_seed[seed])
                actions.append(action)
            return np.array(actions)

        player = self._player
        role = player.own_role(act)
        number_of = {training_seed(self._seed, number): number for number in numbers}
        for game in player.play_lineups(player.lineup(seed, role) for seed in number_of):
            side = player.side_in(game.lineup.seed)
            own = [agent for agent in game.episodes if agent.seat in side and agent.length]
            for agent in own:
                last = TimeStep(agent.last_observation, None, agent.rewards[-1], not agent.truncated, True)
                with contextlib.suppress(StopIteration):
                    by_seed.pop(agent.seed).send(last)
            finish(number_of[game.lineup.seed], game.total(side), sum(agent.length for agent in own))

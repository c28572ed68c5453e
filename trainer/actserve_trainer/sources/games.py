"""Plays whole games, and lays the episodes of the policy's agents end to end, as a log's are.

So no step is spent on an agent that waits for its turn or has left, and nothing stays open between two updates.
"""

import copy
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from actserve_evaluation.episodes import Batch
from actserve_evaluation.games.loop import AgentOutcome, GameOutcome, Lineup, Role
from actserve_evaluation.games.player import GamePlayer
from actserve_policy.actions import packed
from actserve_policy.inputs import Inputs
from actserve_policy.spaces import Array, Box, Space, flatten, leaves
from actserve_trainer.data.trajectory import Trajectory, as_tensor, restarted
from actserve_trainer.envs.seeds import training_seed
from actserve_trainer.envs.task import Task
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.run.learner import Arrays
from actserve_trainer.settings.networks import NetworkSettings
from actserve_trainer.sources.logged_steps import trajectory_of
from actserve_trainer.sources.logs import batch_steps
from actserve_trainer.sources.source import Rollouts
from actserve_trainer.traffic.steps import Steps


class GameCollector(Rollouts):
    """Its draws follow from the games' seeds. If a game stops or fails, its state stays as it was."""

    engine = "PettingZoo"

    def __init__(self, task: Task, settings: NetworkSettings, inputs: Inputs) -> None:
        assert task.env.game
        self.steps = batch_steps(settings)
        self._task = task
        self._settings = settings
        self._inputs = inputs
        self._player = GamePlayer(task.env, task.pool, settings.envs)
        self._games = 0
        self._steps_per_game = task.env.game.steps_per_game
        self._latest: list[GameOutcome] = []

    def next(self, policy: PolicyNetwork) -> Trajectory:
        """As many games as give about `envs` × `rollout_steps` steps."""
        device = policy.value_unit.device
        policy = on_cpu(policy)
        count = math.ceil(batch_steps(self._settings) / self._steps_per_game)
        generator = torch.Generator().manual_seed(training_seed(self._settings.seed, self._games))
        recorder = _Recorder(policy, self._inputs, self._task.observation_space, generator)
        own = self._player.own_role(recorder)
        games: list[GameOutcome] = []
        with torch.inference_mode():
            while not recorder.batches:  # its agents need not act in every game
                first = self._games + len(games)
                seeds = [training_seed(self._settings.seed, first + number) for number in range(count)]
                games += self._player.play_lineups(self._lineups(seeds, own, generator))
        played = [(game.lineup.roles[episode.seat], episode) for game in games for episode in game.episodes]
        steps = recorder.steps([episode for role, episode in played if role is own and episode.length])
        self.steps = len(steps)
        self._games += len(games)
        self._steps_per_game = len(steps) / len(games)
        self._latest = games
        data = trajectory_of(steps, self._settings.rollout_steps, policy)._replace(log_probs=None)
        moved: Trajectory = tree_map_only(Tensor, lambda tensor: tensor.to(device), data)
        return moved

    def totals(self, data: Trajectory) -> dict[str, Tensor]:
        """Of the games, where a return is that of the policy's side."""
        games = self._latest
        returns = sum(game.total(self._player.side_in(game.lineup.seed)) for game in games)
        totals = data.rewards.new_tensor([len(games), returns, sum(game.length for game in games)])
        return dict(zip(("episodes", "returns", "lengths"), totals.unbind(), strict=True))

    def state(self) -> Arrays:
        return {"games.counts": np.array([self._games, self.steps]), "games.size": np.array(self._steps_per_game)}

    def restore(self, state: Arrays) -> None:
        self._games, self.steps = state["games.counts"].tolist()
        self._steps_per_game = float(state["games.size"])

    def _lineups(self, seeds: Sequence[int], own: Role, generator: torch.Generator) -> Iterator[Lineup]:
        return (self._player.lineup(seed, own) for seed in seeds)


def on_cpu(policy: PolicyNetwork) -> PolicyNetwork:
    return policy if policy.value_unit.is_cpu else copy.deepcopy(policy).cpu()


class NetworkActor:
    """Draws a network's actions, and keeps the memory of each agent."""

    def __init__(self, policy: PolicyNetwork, inputs: Inputs, generator: torch.Generator) -> None:
        self._policy = policy
        self._inputs = inputs
        self._generator = generator
        self._action_leaves = [leaf for _, leaf in leaves(policy.heads.space)]
        self._state = policy.initial_state(0)
        """By slot."""

    def __call__(self, batch: Batch) -> Array:
        drawn = self._draw(self._inputs.observations(batch.observations), batch)
        pairs = zip(self._action_leaves, drawn, strict=True)
        return packed([leaf.fitted(actions) if isinstance(leaf, Box) else actions for leaf, actions in pairs])

    def _draw(self, observations: list[Array], batch: Batch) -> list[Array]:
        policy = self._policy
        slots = torch.from_numpy(batch.slots)
        for name, held in self._state.items():
            if (missing := batch.slots.max() + 1 - len(held)) > 0:
                self._state[name] = torch.cat([held, policy.initial_state(missing)[name]])
        state = restarted({name: held[slots] for name, held in self._state.items()}, as_tensor(batch.steps == 0))
        masks = None if batch.masks is None else as_tensor(batch.masks)
        noise = policy.heads.noise(policy.value_unit, 1, len(slots), self._generator)[0]
        actions, state = policy.act(list(map(as_tensor, observations)), masks, state, noise)
        for name, held in self._state.items():
            held[slots] = state[name]
        return [leaf.numpy() for leaf in actions]


class _Recorder(NetworkActor):
    """Keeps whole batches, which is quicker than a record of each step, and the actions before any clipping."""

    def __init__(self, policy: PolicyNetwork, inputs: Inputs, space: Space, generator: torch.Generator) -> None:
        super().__init__(policy, inputs, generator)
        self._space = space
        self.batches: list[Batch] = []
        self._observations: list[list[Array]] = []
        self._actions: list[Array] = []

    def _draw(self, observations: list[Array], batch: Batch) -> list[Array]:
        actions = super()._draw(observations, batch)
        self.batches.append(batch)
        self._observations.append(observations)
        self._actions.append(packed(actions))
        return actions

    def steps(self, episodes: list[AgentOutcome]) -> Steps:
        """Of all the episodes that it has played."""
        episodes = sorted(episodes, key=lambda episode: episode.seed)
        rows = np.concatenate([batch.seeds for batch in self.batches]).argsort(kind="stable")
        masks = [batch.masks for batch in self.batches if batch.masks is not None]
        observations = [np.concatenate(parts)[rows] for parts in zip(*self._observations, strict=True)]
        ends = np.cumsum([episode.length for episode in episodes]) - 1
        ended = np.zeros(len(rows), bool)
        ended[ends] = True
        terminated = ended.copy()
        terminated[ends] = [not episode.truncated for episode in episodes]
        last_observations = [leaf[ends] for leaf in observations]
        for number, episode in enumerate(episodes):
            if episode.last_observation is not None:
                for leaf, value in zip(last_observations, flatten(self._space, episode.last_observation), strict=True):
                    leaf[number] = value
        return Steps(
            observations=observations,
            last_observations=last_observations,
            masks=np.concatenate(masks)[rows] if masks else None,
            actions=np.concatenate(self._actions)[rows],
            log_probs=np.full(len(rows), np.nan),
            versions=np.zeros(len(rows), np.int64),
            rewards=np.array([reward for episode in episodes for reward in episode.rewards]),
            terminated=terminated,
            ended=ended,
        )

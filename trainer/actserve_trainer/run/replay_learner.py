"""A network that learns from a replay buffer, in a thread of its own, while the simulator plays the next rollout."""

import copy
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from actserve_policy.errors import InvalidInput
from actserve_trainer.algorithms.off_policy import OffPolicy
from actserve_trainer.data.snapshots import load, save
from actserve_trainer.envs.task import Task
from actserve_trainer.run.cuda_graph import capture_and_restore
from actserve_trainer.run.learner import Arrays
from actserve_trainer.run.network_learner import AlgorithmClass
from actserve_trainer.run.simulator_learner import SimulatorLearner
from actserve_trainer.settings.networks import NetworkSettings

if TYPE_CHECKING:  # a run without a log need not wait for pyarrow's import
    from actserve_trainer.traffic.steps import Steps


class ReplayLearner(SimulatorLearner):
    """The actor and the learner share no weights and no generator, and wait for each other after each rollout.

    So their relative speed does not change what is learnt.
    """

    algorithm: OffPolicy

    def __init__(self, make: AlgorithmClass, task: Task, settings: NetworkSettings) -> None:
        super().__init__(make, task, settings)
        self._rollout_size = self.collector.steps
        """Of the rollout before the one that is being played."""
        self._player = copy.deepcopy(self.policy)
        """The actor's copy of the policy, from before the current round of learning."""
        self._copies = list(zip(self._player.state_dict().values(), self.policy.state_dict().values(), strict=True))
        self._is_ahead = False
        """Whether the learning for the next rollout is already done, because the simulator failed during that rollout.
        """
        self._graph_of_replay: Callable[[], dict[str, Tensor]] | None = None
        self._thread = ThreadPoolExecutor(1, "learner")

    def take_log(self, steps: "Steps") -> int:
        """Before any training. The newest episodes stay in the buffer, up to half of it. Gives how many steps do."""
        from actserve_trainer.sources.logs import in_order

        is_kept = steps.starts >= len(steps) - self.algorithm.buffer.capacity // 2
        if not is_kept.any():
            raise InvalidInput("no logged episode fits into half of the replay buffer: raise `buffer_megabytes=`")
        with self._torch():
            self.algorithm.keep(in_order(steps.episodes(is_kept), self._settings, self.policy))
        return len(self.algorithm.buffer)

    def state(self) -> Arrays:
        return super().state() | save(self._draws()) | {"is_ahead": np.array(self._is_ahead)}

    def restore(self, state: Arrays) -> None:
        self.algorithm.buffer.expect(state, "buffer.")
        super().restore(state)
        draws = self._draws()
        load(draws, state)
        self.algorithm.generator.set_state(draws["replay_generator"])
        self._is_ahead = bool(state["is_ahead"])

    def close(self) -> None:
        self._thread.shutdown()
        super().close()

    def _speed_up(self) -> None:
        """Its graph is captured once there is something to replay."""

    def _play_and_learn(self) -> Tensor:
        scalars: dict[str, Tensor] = {}
        if self._is_ahead:
            data = self.collector.next(self._player)
        else:
            self._rollout_size = self.collector.steps
            for copied, weights in self._copies:
                copied.copy_(weights)
            if self._graphed and self._graph_of_replay is None and self.algorithm.is_warm:
                self._graph_of_replay = self._captured_replay()
            learning = self._thread.submit(self._graph_of_replay or self._learn_eagerly)
            try:
                data = self.collector.next(self._player)
            finally:
                scalars |= learning.result()
                self._is_ahead = True
        self._is_ahead = False
        self.algorithm.remember(data)
        scalars |= self.collector.totals(data)
        self._scalar_names = list(scalars)
        return torch.stack(list(scalars.values()))

    def _learn_eagerly(self) -> dict[str, Tensor]:
        torch.set_num_threads(self._settings.threads)  # each thread has its own number
        return self.algorithm.learn(self._rollout_size, self._progress)

    def _captured_replay(self) -> Callable[[], dict[str, Tensor]]:
        names: list[str] = []

        def replay() -> Tensor:
            scalars = self.algorithm.replay(self._rollout_size, self._progress)
            names[:] = scalars
            return torch.stack(list(scalars.values()))

        changed = {name: held for name, held in self.algorithm.state_dict().items() if not name.startswith("buffer.")}
        graph = capture_and_restore(replay, self.algorithm.generator, changed)
        return lambda: dict(zip(names, graph().unbind(), strict=True))

    def _draws(self) -> dict[str, Tensor]:
        return {"replay_generator": self.algorithm.generator.get_state()}

    def _tensors(self) -> dict[str, Tensor]:
        return super()._tensors() | self._player.state_dict(prefix="player.")

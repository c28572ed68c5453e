"""Games of the policy against itself, and against a pool of its earlier selves, so that it forgets no old strategy."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from actserve_evaluation.games.loop import Lineup, Role
from actserve_policy.inputs import Inputs
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.envs.task import Task
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.settings.networks import PPOSettings
from actserve_trainer.sources.games import GameCollector, NetworkActor, on_cpu

_POOL_SIZE = 10


class OpponentPool(nn.Module):
    """The policy as it was at the start of each tenth of the run."""

    def __init__(self, policy: PolicyNetwork) -> None:
        super().__init__()
        self.members = nn.ModuleList(copy.deepcopy(on_cpu(policy)) for _ in range(_POOL_SIZE))
        self.size = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def offer(self, policy: PolicyNetwork, progress: float) -> None:
        size = int(self.size)
        if size <= progress * _POOL_SIZE < _POOL_SIZE:
            self.members[size].load_state_dict(policy.state_dict())
            self.size.add_(1)

    def draw(self, generator: torch.Generator) -> PolicyNetwork:
        member = self.members[int(torch.randint(int(self.size), (), generator=generator))]
        assert isinstance(member, PolicyNetwork)
        return member


class SelfPlayCollector(GameCollector):
    def __init__(
        self, task: Task, settings: PPOSettings, inputs: Inputs, policy: PolicyNetwork, progress: Tensor
    ) -> None:
        """The learner keeps `progress` up to date."""
        super().__init__(task, settings, inputs)
        self._pool = OpponentPool(policy)
        self._pool_share = settings.pool_share
        self._progress = progress

    def next(self, policy: PolicyNetwork) -> Trajectory:
        self._pool.offer(policy, float(self._progress))
        return super().next(policy)

    def totals(self, data: Trajectory) -> dict[str, Tensor]:
        """No episodes, since a return against oneself says nothing."""
        return dict.fromkeys(("episodes", "returns", "lengths"), data.rewards.new_zeros(()))

    def tensors(self) -> dict[str, Tensor]:
        return self._pool.state_dict(prefix="opponents.")

    def _lineups(self, seeds: Sequence[int], own: Role, generator: torch.Generator) -> Iterator[Lineup]:
        """One member of the pool plays in each update, so that one batch decides for it."""
        earlier = self._player.own_role(NetworkActor(self._pool.draw(generator), self._inputs, generator))
        meets_earlier = (torch.rand(len(seeds), generator=generator) < self._pool_share).tolist()
        for seed, is_earlier in zip(seeds, meets_earlier, strict=True):
            yield self._player.lineup(seed, own, earlier if is_earlier else own)

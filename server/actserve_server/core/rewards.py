"""Takes rewards from any protocol to the decision log, and counts them by version."""

import asyncio
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import compress, repeat
from time import perf_counter
from typing import TYPE_CHECKING

from actserve_policy.errors import NoDecisionLog
from actserve_policy.rewards import RewardColumns
from actserve_server.core.dispatch import Dispatcher
from actserve_server.core.limits import seconds_to_wait
from actserve_server.core.memory import CALL_BYTES, Hold
from actserve_server.core.recent import Recent
from actserve_server.core.routing import Target
from actserve_server.core.served import Served
from actserve_server.core.statuses import Refusal, Status
from actserve_server.metrics.counters import Counters, Series

if TYPE_CHECKING:
    from actserve_server.recording.recorders import Recorders

DURABLE_SECONDS = 20
_RECENT_REWARDS = 20_000


class Rewards:
    """Use it only on the event loop. Durable rewards do not count as in flight, so a slow log blocks no decision."""

    def __init__(self, dispatcher: Dispatcher, counters: Counters, log: "Recorders | None") -> None:
        self._dispatcher = dispatcher
        self._counters = counters
        self._log = log
        self._counted = Recent(_RECENT_REWARDS)

    async def report(
        self,
        method: str,
        name: str,
        decode: Callable[[Served], RewardColumns],
        durable: bool,
        hold: Hold,
        deadline: float,
    ) -> None:
        """`decode` checks the request's rewards against a version of the policy."""
        if self._log is None:
            raise NoDecisionLog("this server keeps no decision log, and so takes no rewards: start it with --decisions")
        served = await self._any_version(name, deadline)
        if durable:
            hold.check(CALL_BYTES)  # those that wait for a slow log must leave room for small calls
        rewards = decode(served)
        stored = self._log.rewards.record(served.policy.info, rewards, durable)
        self._count(name, rewards, self._log.decisions.versions_of(name, rewards.episode_ids))
        if stored:
            seconds = seconds_to_wait(min(deadline, perf_counter() + DURABLE_SECONDS))
            try:
                await asyncio.wait_for(asyncio.wrap_future(stored), seconds)
            except TimeoutError:
                message = "the decision log is slow, full or unreachable, so the rewards are queued but not stored"
                raise Refusal(Status.UNAVAILABLE, message) from None
        self._dispatcher.count(method, Status.OK)

    async def _any_version(self, name: str, deadline: float) -> Served:
        """Any one will do, as all have the same spaces. With nothing live, callers may still pin a version."""
        registry = self._dispatcher.registry
        version = 0 if name in registry.released else max(registry.stored_versions(name), default=0)
        route = await self._dispatcher.router.route(Target(name, version), deadline)
        return route.served

    def _count(self, name: str, rewards: RewardColumns, remembered_versions: Sequence[int]) -> None:
        """Equal rewards of one step count once, unless their ids differ. So does the end of an episode.

        Only hashes are kept, as ids can be long.
        """
        versions = remembered_versions
        if any(rewards.versions):
            versions = [given or known for given, known in zip(rewards.versions, versions, strict=True)]
        as_text = [(value + 0.0).hex() for value in rewards.values]  # as floats, -1.0 and -2.0 have the same hash
        identities = zip(repeat(name), rewards.episode_ids, rewards.steps, as_text, rewards.reward_ids)
        values: defaultdict[int, list[float]] = defaultdict(list)
        new = self._counted.note(map(hash, identities))
        for version, value in compress(zip(versions, rewards.values, strict=True), new):
            values[version].append(value)
        for version, counted in values.items():
            label = self._label(name, version)
            self._counters.add(Series("rewards", name, label), len(counted))
            if gains := sum([value for value in counted if value > 0]):
                self._counters.add(Series("reward_gains", name, label), gains)
            if losses := sum([value for value in counted if value < 0]):
                self._counters.add(Series("reward_losses", name, label), -losses)
        if any(rewards.terminated) or any(rewards.truncated):
            self._count_episodes(name, rewards, versions)

    def _count_episodes(self, name: str, rewards: RewardColumns, versions: Sequence[int]) -> None:
        ends = list(map(operator.or_, rewards.terminated, rewards.truncated))
        new = self._counted.note(map(hash, compress(zip(repeat(name), rewards.episode_ids, rewards.steps), ends)))
        ended = compress(compress(zip(versions, rewards.terminated, strict=True), ends), new)
        for (version, terminated), count in Counter(ended).items():
            end = "terminated" if terminated else "truncated"
            self._counters.add(Series("episodes", name, self._label(name, version), (end,)), count)

    def _label(self, name: str, version: int) -> str:
        """Only stored versions become labels, or callers could create any number of series."""
        return str(version) if version in self._dispatcher.registry.stored_versions(name) else ""

"""Finds the version that answers a call, and waits for one that has to be loaded."""

import asyncio
import math
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol, TypeAlias

from actserve_policy.decisions.chosen_by import ChosenBy
from actserve_policy.errors import NotFound
from actserve_policy.states import version_of
from actserve_server.core.limits import Limits, seconds_to_wait, too_late
from actserve_server.core.registry import InForce, Registry
from actserve_server.core.served import Served

Routed: TypeAlias = tuple[Served, ChosenBy, InForce]
_NO_RELEASE = InForce()
_LIVE, _DRAW, _STREAM = ChosenBy.LIVE, ChosenBy.DRAW, ChosenBy.STREAM  # an enum is slow to look in


class StreamVersions(dict[str, Served]):
    """The version that a stream keeps, for each policy that it has called."""

    def __init__(self) -> None:
        self.key = secrets.token_hex(8)
        """For a canary's draw, if the request has no key."""


class Addressed(Protocol):
    @property
    def policy(self) -> str: ...
    @property
    def version(self) -> int: ...
    @property
    def episode_key(self) -> str: ...


class Asking(Addressed, Protocol):
    """A request for actions."""

    @property
    def evaluation(self) -> bool: ...


class Choice(NamedTuple):
    """`Asking`, for the protocols whose requests spell it otherwise."""

    policy: str
    version: int
    episode_key: str
    evaluation: bool = False


class _ByState(Choice):
    """A version that the call's state pins."""


def pinned_by(state: bytes, choice: Addressed) -> Addressed:
    """A state that is damaged, or at odds with the call's own version, is left for the policy to refuse."""
    version = None if choice.version else version_of(state)
    return _ByState(choice.policy, version, choice.episode_key) if version else choice


class Router:
    def __init__(self, registry: Registry, limits: Limits) -> None:
        self._registry = registry
        self._limits = limits
        self._loading = ThreadPoolExecutor(1, "load")  # one, so that many calls for a version load it once

    def find(self, choice: Addressed, held: StreamVersions | None) -> Routed | None:
        """The version, if it is in memory."""
        name, version = choice.policy, choice.version
        route = self._registry.routes.get(name)
        in_force = route.in_force if route else _NO_RELEASE
        if held and (served := held.get(name)) and version in (0, served.version):
            return served, _STREAM, in_force
        if version:
            served, chosen_by = self._registry.resolve(name, version, ""), _pin(choice)
        elif route and route.share and (key := choice.episode_key or ("" if held is None else held.key)):
            served, chosen_by = route.side_of(name, key), _DRAW
        else:
            served, chosen_by = route.live if route else None, _LIVE
        if served is None:
            return None
        if held is not None:
            held.setdefault(name, served)
        return served, chosen_by, in_force

    async def fetch(self, choice: Addressed, held: StreamVersions | None, deadline: float) -> Routed:
        name = choice.policy
        with self._limits.taken():
            try:
                async with asyncio.timeout(None if deadline == math.inf else seconds_to_wait(deadline)):
                    loading = self._loading.submit(self._registry.fetch, name, choice.version, choice.episode_key)
                    served = await asyncio.wrap_future(loading)
            except TimeoutError:
                raise too_late() from None
            except NotFound as error:
                if type(choice) is _ByState:
                    raise NotFound(f"the model that gave this state is gone, so start a new episode: {error}") from None
                raise
        if routed := self.find(choice, held):
            return routed
        if held is not None:  # the cache has dropped it already
            held.setdefault(name, served)
        route = self._registry.routes.get(name)
        return served, _pin(choice), route.in_force if route else _NO_RELEASE


def _pin(choice: Addressed) -> ChosenBy:
    return ChosenBy.STATE if type(choice) is _ByState else ChosenBy.VERSION

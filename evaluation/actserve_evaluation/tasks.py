"""Which environment a policy is played on, and whether it fits there."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from actserve_evaluation.environments.instance import EnvFacts
from actserve_evaluation.environments.making import EnvMaker, EnvSource, PolicyFinder, source_id
from actserve_policy.description import PolicyInfo
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Space, choices, leaves


@dataclass(frozen=True)
class Variant:
    """What the user says about the environment. What they leave out comes from the policy."""

    env: EnvSource | None = None
    kwargs: Mapping[str, Any] | None = None
    agents: Sequence[str] = ()
    others: Sequence[str] = ()
    """As in a `Seating`."""
    find_policy: PolicyFinder | None = None

    def is_recorded_by(self, info: PolicyInfo) -> bool:
        """Whether the policy was trained on `env`. Code may have moved to another folder since."""
        return bool(self.env and info.env and _key(source_id(self.env)) == _key(info.env.id))

    def maker(self, *infos: PolicyInfo) -> EnvMaker:
        """One environment for all these policies, with the arguments and step limit of the first that records it."""
        maker = self._as_recorded(infos)
        given: dict[str, Any] = {"agents": tuple(self.agents), "self_play": False} if self.agents else {}
        given |= {"others": tuple(self.others)} if self.others else {}
        return replace(maker, seating=maker.seating.model_copy(update=given), find_policy=self.find_policy)

    def _as_recorded(self, infos: Sequence[PolicyInfo]) -> EnvMaker:
        for info in infos:
            if info.env and not self.env:
                return EnvMaker.from_spec(info.env, None, self.kwargs)
            if info.env and self.env and self.is_recorded_by(info):
                spec = info.env.model_copy(update={"id": source_id(self.env)})
                return EnvMaker.from_spec(spec, self.env, self.kwargs)
        if not self.env:
            raise InvalidInput("no environment is recorded: name one with `env=`")
        return EnvMaker(self.env, self.kwargs or {})

    def among(self, infos: Sequence[PolicyInfo]) -> list["Variant"]:
        """For each policy of a whole store. If some were trained on `env`, the others keep their own environments."""
        claimed = any(map(self.is_recorded_by, infos))
        return [
            self if not claimed or self.is_recorded_by(info) else Variant(find_policy=self.find_policy)
            for info in infos
        ]


def default_name(algorithm: str, env: EnvSource) -> str:
    """`cartpole-a2c` for CartPole-v1, and `my_env-a2c` for my_env.py:make."""
    where, _, what = source_id(env).rpartition(":")
    stem = Path(where).stem if where.endswith(".py") else re.sub(r"-v\d+$", "", what.rpartition(".<locals>.")[2])
    stem = re.sub(r"[^a-z0-9_-]+", "-", stem.lower()).strip("-_") or "env"
    return f"{stem[: 62 - len(algorithm)]}-{algorithm}"


def _key(env_id: str) -> tuple[str, str]:
    """The same for `a/shop.py:make`, `b\\shop.py:make` and `shop:make`."""
    place, _, name = env_id.rpartition(":")
    return PureWindowsPath(place).stem if place.endswith(".py") else place, name


def check_fit(info: PolicyInfo, env: EnvFacts) -> None:
    """Refuses an environment whose spaces differ from the policy's in more than the bounds of a Box."""
    if info.observation_space == env.normalizers.space != env.observation_space:
        raise InvalidInput(
            "the policy takes what NormalizeObservation gives, but does not hold that wrapper's statistics, so no score"
            " would be the one that its callers get: train it again, or import it with the statistics"
        )
    for kind, own, theirs in (
        ("observation", info.observation_space, env.observation_space),
        ("action", info.action_space, env.action_space),
    ):
        reordered = kind == "action" and list(_layout(own)) != list(_layout(theirs))  # masks follow that order
        if reordered or _layout(own) != _layout(theirs):
            raise InvalidInput(f"the policy has the {kind} space ({own}), but the environment has ({theirs})")


def _layout(space: Space) -> dict[str, object]:
    return {path: (leaf.shape, choices(leaf)) for path, leaf in leaves(space)}

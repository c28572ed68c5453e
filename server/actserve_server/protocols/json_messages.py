"""The JSON API's bodies as queries and rewards, and decisions as its replies."""

import base64
import codecs
from typing import Annotated, Any, Self

import numpy as np
import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from actserve_policy.episode_ids import identified
from actserve_policy.errors import InvalidInput, first_problem
from actserve_policy.query import Decisions, Query
from actserve_policy.rewards import Reward, RewardColumns
from actserve_policy.store import parse_reference
from actserve_server.core.codecs import ONE_ROW, Codec, Extent
from actserve_server.core.memory import Hold
from actserve_server.core.routing import Target
from actserve_server.core.served import Served

_UNCOUNTED_BYTES = 2**7
# The memory that parsed JSON takes: in the parser, as Python objects, and as the final array.
_WORST_GROWTH = 112
_ITEM_BYTES = 96
_CONTAINER_BYTES = 224


def to_json(value: Any) -> bytes:
    return pydantic_core.to_json(value, inf_nan_mode="strings") + b"\n"


def _parsed_size(data: bytes) -> int:
    if len(data) <= _UNCOUNTED_BYTES:
        return _WORST_GROWTH * len(data)
    containers = data.count(b"[") + data.count(b"{") + data.count(b":")
    return 4 * len(data) + _ITEM_BYTES * data.count(b",") + _CONTAINER_BYTES * containers


def _whole(value: Any) -> Any:
    """Some engines write 1 as 1.0. Past 2^53 such a number may have been rounded, and stays refused."""
    return int(value) if type(value) is float and value.is_integer() and abs(value) <= 2**53 else value


_Integer = Annotated[int, BeforeValidator(_whole)]


class _JsonBody(BaseModel):
    """A misspelt field is refused, as an ignored mask would give a wrong action. A field that is null is not set."""

    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True, val_json_bytes="base64")

    observation: Any = None
    version: Annotated[_Integer, Field(ge=0, lt=2**32)] | None = None
    episode_id: str | None = None
    step: _Integer | None = None

    @classmethod
    def parse(cls, data: bytes, hold: Hold) -> Self:
        hold.add(_parsed_size(data))
        try:
            return cls.model_validate_json(data.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            raise InvalidInput(f"the body does not fit: {first_problem(error)}") from None


class PredictBody(_JsonBody):
    mask: Any = None
    episode_key: str | None = None
    details: bool | None = None
    state: bytes | None = None
    evaluation: bool | None = None
    seed: None = None
    epsilon: None = None


class SampleBody(PredictBody):
    seed: _Integer | None = None  # type: ignore[assignment]
    epsilon: float | None = None  # type: ignore[assignment]


class RewardBody(_JsonBody):
    reward: float | None = None
    terminated: bool | None = None
    truncated: bool | None = None
    durable: bool | None = None
    reward_id: str | None = None

    def rewards(self, version: int, served: Served) -> RewardColumns:
        reward = Reward.checked(
            served.inputs,
            episode_id=self.episode_id,
            step=self.step,
            value=self.reward,
            terminated=bool(self.terminated),
            truncated=bool(self.truncated),
            observation=self.observation,
            reward_id=self.reward_id,
            version=version,
        )
        return RewardColumns.of([reward])


def target_of(name: str, version: int | None, key: str | None = None, evaluation: bool | None = None) -> Target:
    """`name` is from the path, where it may have a version."""
    if "@" in name:
        name, pinned = parse_reference(name)
        if version and version != pinned:
            raise InvalidInput(f"the path asks for version {pinned}, but the body for version {version}")
        version = pinned
    return Target(name, version or 0, key or "", bool(evaluation))


def _single(served: Served, body: PredictBody) -> Query:
    return served.inputs.single(body.observation, body.mask, bool(body.details), body.state)


def _predict(served: Served, body: PredictBody) -> Query:
    return identified(_single(served, body), body.episode_id, body.step)


def _sample(served: Served, body: SampleBody) -> Query:
    return served.inputs.draw(_single(served, body), body.seed, body.step, body.epsilon, body.episode_id)


def _state(body: PredictBody) -> bytes | None:
    return body.state


def _extent(_: Served, body: PredictBody) -> Extent:
    return ONE_ROW[type(body) is PredictBody and not body.details]


def _plain(action: Any) -> Any:
    """As `spaces.plain`, but quick for a lone leaf."""
    if type(action) is int:
        return action
    if type(action) is dict:
        return {name: _plain(part) for name, part in action.items()}
    return list(map(_plain, action)) if type(action) is tuple else action.tolist()


def _replies(served: Served, _: list[Any], decisions: Decisions) -> list[bytes]:
    """What does not apply is left out."""
    decision = decisions.row(0, served.action_space)
    fields: dict[str, Any] = {"action": _plain(decision.action)}
    if decision.action_name is not None:
        fields["action_name"] = decision.action_name
    fields["version"] = decision.version
    if decision.log_prob is not None:
        fields["log_prob"] = decision.log_prob
    if decision.unclipped_action is not None:
        fields["unclipped_action"] = _plain(decision.unclipped_action)
    if decision.state is not None:
        fields["state"] = base64.b64encode(decision.state).decode()
    if details := decision.details:
        asked = {"q_values": details.q_values, "probabilities": details.probabilities, "value": details.value}
        fields |= {name: np.asarray(value).tolist() for name, value in asked.items() if value is not None}
    return [to_json(fields)]


VERBS: dict[str, tuple[type[PredictBody], Codec[Any]]] = {
    "predict": (PredictBody, Codec(state=_state, extent=_extent, decode=_predict, encode=_replies)),
    "sample": (SampleBody, Codec(state=_state, extent=_extent, decode=_sample, encode=_replies)),
}

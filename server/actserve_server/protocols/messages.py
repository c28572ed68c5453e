"""PolicyService's requests as queries, and decisions as its replies."""

import functools
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from actserve.v1 import policy_pb2 as pb
from actserve_policy.episode_ids import identified
from actserve_policy.query import Decisions, Details, Query
from actserve_policy.spaces import BRANCHES, Array, Discrete, Space, flatten
from actserve_policy.wire import count_rows, read_column, read_tensor, read_value, write_tensor, write_value
from actserve_server.core.codecs import ONE_ROW, Codec, Extent, same
from actserve_server.core.served import Served


def _single(served: Served, request: Any) -> Query:
    observation = read_value(request.observation, served.space, "observation")
    mask = request.mask
    state = request.state if request.HasField("state") else None
    return served.inputs.single(observation, np.array(mask[:]) if mask else None, request.details, state)


def _predict(served: Served, request: pb.PredictActionRequest) -> Query:
    query = _single(served, request)
    step = request.step if request.HasField("step") else None
    return query if step is None and not request.episode_id else identified(query, request.episode_id or None, step)


def _sample(served: Served, request: pb.SampleActionRequest) -> Query:
    seed = request.seed or (0 if request.HasField("seed") else None)
    step = request.step or (0 if request.HasField("step") else None)
    epsilon = request.epsilon if request.HasField("epsilon") else None
    return served.inputs.draw(_single(served, request), seed, step, epsilon, request.episode_id or None)


def _singles(served: Served, requests: list[Any]) -> Query:
    """Single requests as the batch that they make."""
    observations = read_column([request.observation for request in requests], served.space)
    has_masks = any(map(attrgetter("mask"), requests))
    masks = [request.mask[:] for request in requests] if has_masks else None
    details = same([request.details for request in requests])
    return served.batch(observations, masks, details, _column(requests, "state"))


def _column(requests: list[Any], field: str) -> list[Any] | None:
    """An optional field of each request, or None if none has it."""
    if same([request.HasField(field) for request in requests]):
        return [getattr(request, field) for request in requests]
    return None


def _counters(requests: list[Any], field: str) -> Array | None:
    column = _column(requests, field)
    return None if column is None else np.array(column, np.uint64)


def _episode_ids(requests: list[Any]) -> list[str] | None:
    ids = [request.episode_id for request in requests]
    return ids if any(ids) else None


def _predict_columns(served: Served, requests: list[pb.PredictActionRequest]) -> Query:
    return identified(_singles(served, requests), _episode_ids(requests), _counters(requests, "step")).as_singles()


def _sample_columns(served: Served, requests: list[pb.SampleActionRequest]) -> Query:
    seeds = _counters(requests, "seed")
    steps = _counters(requests, "step")
    epsilon = same(_column(requests, "epsilon") or [None])
    return served.inputs.draw(_singles(served, requests), seeds, steps, epsilon, _episode_ids(requests)).as_singles()


def _batch(served: Served, request: Any) -> Query:
    observations = read_value(request.observations, served.space, "observations")
    return served.batch(observations, _tensor(request, "masks"), request.details, request.states[:] or None)


def _predict_batch(served: Served, request: pb.PredictActionBatchRequest) -> Query:
    return identified(_batch(served, request), request.episode_ids[:] or None, _tensor(request, "steps"))


def _sample_batch(served: Served, request: pb.SampleActionBatchRequest) -> Query:
    seeds = _tensor(request, "seeds")
    steps = _tensor(request, "steps")
    epsilon = request.epsilon if request.HasField("epsilon") else None
    return served.inputs.draw(_batch(served, request), seeds, steps, epsilon, request.episode_ids[:] or None)


def _first_state(request: Any) -> bytes | None:
    return next(filter(None, request.states), None)


def _one_row(_: Served, request: pb.PredictActionRequest) -> Extent:
    return ONE_ROW[not request.details]


def _rows(greedy: bool, served: Served, request: Any) -> Extent:
    return Extent(rows=count_rows(request.observations, served.space), greedy=greedy and not request.details)


def _tensor(request: Any, field: str) -> Any:
    return read_tensor(getattr(request, field), field) if request.HasField(field) else None


def _decisions(served: Served, requests: list[Any], decisions: Decisions) -> list[bytes]:
    """For each row a SampleActionResponse, which for a greedy action is also a PredictActionResponse.

    All rows set the same fields, so one message is filled again for each. A new one would take twice as long.
    """
    space = served.action_space
    reply = pb.SampleActionResponse(version=decisions.version)
    action = reply.action
    discrete_actions = decisions.actions.tolist() if type(space) is Discrete else None
    replies = []
    for row in range(len(requests)):
        if discrete_actions:
            action.discrete = discrete_actions[row]
            if decisions.names:
                reply.action_name = decisions.names[discrete_actions[row]]
        else:
            _write_row(action, space, decisions.actions, row)
        if decisions.details:
            reply.details.CopyFrom(_details(decisions.details.rows(row)))
        if decisions.log_probs is not None:
            reply.log_prob = decisions.log_probs.item(row)
        if decisions.unclipped_actions is not None:
            _write_row(reply.unclipped_action, space, decisions.unclipped_actions, row)
        if decisions.states:
            reply.state = decisions.states[row]
        replies.append(reply.SerializeToString())
    return replies


def _details(details: Details) -> pb.Details:
    return pb.Details(
        q_values=None if details.q_values is None else details.q_values.tolist(),
        probabilities=None if details.probabilities is None else details.probabilities.tolist(),
        value=details.value,
    )


def _write_row(message: pb.Value, space: Space, batch: Any, row: int) -> None:
    message.Clear()
    write_value(message, space, map(itemgetter((row, ...)), flatten(space, batch)))


def _batch_decisions(served: Served, _: list[Any], decisions: Decisions) -> list[bytes]:
    """A SampleActionBatchResponse, which for greedy actions is also a PredictActionBatchResponse."""
    reply = pb.SampleActionBatchResponse(version=decisions.version, states=decisions.states)
    space = served.action_space
    if isinstance(space, BRANCHES):
        write_value(reply.nested_actions, space, iter(flatten(space, decisions.actions)), batch=True)
        if decisions.unclipped_actions is not None:
            unclipped = flatten(space, decisions.unclipped_actions)
            write_value(reply.nested_unclipped_actions, space, iter(unclipped), batch=True)
    else:
        _write_present(reply, actions=decisions.actions, unclipped_actions=decisions.unclipped_actions)
    if decisions.log_probs is not None:
        write_tensor(reply.log_probs, decisions.log_probs)
    if details := decisions.details:
        reply.details.SetInParent()
        _write_present(
            reply.details, q_values=details.q_values, probabilities=details.probabilities, values=details.value
        )
    return [reply.SerializeToString()]


def _write_present(message: Any, **arrays: Any) -> None:
    for field, array in arrays.items():
        if array is not None:
            write_tensor(getattr(message, field), array)


CODECS: dict[str, Codec[Any]] = {
    "PredictAction": Codec(
        state=attrgetter("state"),
        extent=_one_row,
        decode=_predict,
        decode_columns=_predict_columns,
        encode=_decisions,
    ),
    "SampleAction": Codec(
        state=attrgetter("state"),
        extent=lambda *_: ONE_ROW[False],
        decode=_sample,
        decode_columns=_sample_columns,
        encode=_decisions,
    ),
    "PredictActionBatch": Codec(
        state=_first_state, extent=functools.partial(_rows, True), decode=_predict_batch, encode=_batch_decisions
    ),
    "SampleActionBatch": Codec(
        state=_first_state, extent=functools.partial(_rows, False), decode=_sample_batch, encode=_batch_decisions
    ),
}

"""`estimate`: from a version and a log to its expected return."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypeAlias

import numpy as np
from threadpoolctl import threadpool_limits

from actserve_evaluation.estimates.features import feature_blocks
from actserve_evaluation.estimates.intervals import means_of
from actserve_evaluation.estimates.reading import Unused, usable_steps
from actserve_evaluation.estimates.steps import JudgedSteps, judged_steps
from actserve_evaluation.estimates.support import CannotTell, unseen_share
from actserve_evaluation.estimates.value_model import Predictions, cross_fitted
from actserve_evaluation.estimates.weighting import Weighted
from actserve_evaluation.segments import Field, Segment
from actserve_policy.actions import action_parts, boxes
from actserve_policy.decisions.columns import from_column
from actserve_policy.decisions.imports import names_of
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.description import Description
from actserve_policy.errors import InvalidInput
from actserve_policy.local import LocalPolicy
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Discrete, choices

Verdict: TypeAlias = Literal["better", "worse", "unclear"]
_TAIL = 0.025


@dataclass(frozen=True, kw_only=True)
class GroupEstimate:
    """The estimate for the episodes with one value of a field. The 95% intervals hold jointly over all groups."""

    value: str
    episodes: int
    effective_episodes: float
    logged_return: float
    refused: str | None = None
    """Why this group has none of the figures below."""
    mean_return: float | None = None
    mean_low: float | None = None
    mean_high: float | None = None
    difference: float | None = None
    difference_low: float | None = None
    difference_high: float | None = None
    verdict: Verdict | None = None


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """Returns are sums of rewards, with no discount. Each `low` and `high` is an end of a 95% interval."""

    policy: str
    sampled: bool
    episodes: int
    effective_episodes: float
    mean_return: float
    mean_low: float
    mean_high: float
    logged_return: float
    logged_low: float
    logged_high: float
    difference: float
    difference_low: float
    difference_high: float
    verdict: Verdict
    """Compared with the logged policy."""
    unused: Unused
    by: str | None
    groups: list[GroupEstimate]


def estimate(
    policy: LocalPolicy,
    log: DecisionLog,
    rules: RewardRules,
    *,
    sample: bool = False,
    by: str | None = None,
    since: datetime | None = None,
    returns: Mapping[str, float] | None = None,
    models: str = "models",
) -> Estimate:
    """Off-policy evaluation: the policy's mean return in the log's episodes, greedy or, with `sample`, drawing its
    actions.

    Episodes that it was trained on are skipped. Raises `CannotTell` if the rest are not enough. `by` is a field of the
    observation. `returns` replaces the log's rewards, and `models` is only quoted in messages.
    """
    info = policy.info
    if (info.observation_space, info.action_space) != log.spaces:
        raise InvalidInput(f"{info.name}@{info.version} has other spaces than the decisions of {log.name} in the log")
    names = {field: getattr(info, field) or value for field, value in names_of(log).items()}
    described = info.model_copy(update=names)
    field = None if by is None else Field(by, info.observation_space, described.observation_names, described.categories)
    _check_can_be_weighed(info, sample)

    table, unused = usable_steps(policy.manifest, log, rules, since, returns, models)
    observations = from_column(info.observation_space, table["observation"])
    try:
        steps = judged_steps(policy, table, observations, sample)
    except InvalidInput as error:
        raise CannotTell(f"it cannot answer the logged calls: {error}") from None
    del table
    estimator = _Estimator(described)
    weighted = Weighted(steps)
    estimator.check(weighted)
    # On such narrow matrices, BLAS's threads mostly wait for each other: ten times as long if a core is busy.
    with threadpool_limits(1, "blas"):
        predictions = cross_fitted(steps, feature_blocks(info.observation_space, observations))
    segments = field.segments(field.values(observations)[weighted.starts]) if field else []
    return Estimate(
        policy=f"{info.name}@{info.version}",
        sampled=sample,
        **_sizes(weighted),
        **estimator.figures(weighted, predictions, _TAIL),
        unused=unused,
        by=by,
        groups=[estimator.group(segment, steps, predictions, _TAIL / len(segments)) for segment in segments],
    )


def _check_can_be_weighed(description: Description, sample: bool) -> None:
    if not boxes(description.action_space):
        return
    if description.output.endswith("action"):
        raise CannotTell("it gives one exact continuous action and cannot draw, and no log has tried just that one")
    if not sample:
        raise CannotTell(
            "its greedy action is one exact continuous value, which no log has tried. `sample=True` estimates its draws"
        )


class _Estimator:
    def __init__(self, description: Description) -> None:
        self._continuous = bool(boxes(description.action_space))
        self._choice_names = _choice_names(description)

    def check(self, weighted: Weighted) -> None:
        """Raises `CannotTell` early, before the value model is fitted."""
        unseen_share(weighted, self._choice_names, self._continuous)

    def figures(self, weighted: Weighted, predictions: Predictions, tail: float) -> dict[str, Any]:
        unseen = unseen_share(weighted, self._choice_names, self._continuous)
        target, logged, difference = means_of(weighted, predictions, unseen, tail)
        if not all(map(math.isfinite, (*target, *logged, *difference))):
            raise CannotTell("its rewards are too large to compute with")
        return {
            "mean_return": target.value,
            "mean_low": target.low,
            "mean_high": target.high,
            "logged_low": logged.low,
            "logged_high": logged.high,
            "difference": difference.value,
            "difference_low": difference.low,
            "difference_high": difference.high,
            "verdict": "better" if difference.low > 0 else "worse" if difference.high < 0 else "unclear",
        }

    def group(self, segment: Segment, steps: JudgedSteps, predictions: Predictions, tail: float) -> GroupEstimate:
        rows = segment.episodes[np.cumsum(steps.numbers == 0) - 1]
        weighted = Weighted(JudgedSteps(*(column[rows] for column in steps)))
        try:
            figures = self.figures(weighted, Predictions(*(column[rows] for column in predictions)), tail)
        except CannotTell as refusal:
            return GroupEstimate(value=segment.name, **_sizes(weighted), refused=str(refusal))
        del figures["logged_low"], figures["logged_high"]
        return GroupEstimate(value=segment.name, **_sizes(weighted), **figures)


def _sizes(weighted: Weighted) -> dict[str, Any]:
    return {
        "episodes": weighted.episodes,
        "effective_episodes": weighted.effective_samples,
        "logged_return": float(weighted.returns.mean()),
    }


def _choice_names(description: Description) -> list[str]:
    """A name for each column of the action mask."""
    if isinstance(description.action_space, Discrete) and description.action_names:
        return list(description.action_names)
    names = []
    for path, leaf, _ in action_parts(description.action_space):
        texts = description.categories.get(path.removeprefix("action."), ())
        for element, (count, start) in enumerate(zip(*choices(leaf), strict=True)):
            place = f"{path}[{element}]" if leaf.shape else path
            names += [f"{place} {texts[n] if 0 <= n < len(texts) else n}" for n in range(start, start + count)]
    return names

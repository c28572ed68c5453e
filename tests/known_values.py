"""Logs of made-up tasks, in which the true value of the policy that is judged is known exactly.

Each log has a task, a logged policy and a target of its own.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, softmax

from actserve_evaluation.estimates import CannotTell
from actserve_evaluation.estimates.features import feature_blocks
from actserve_evaluation.estimates.intervals import means_of
from actserve_evaluation.estimates.steps import JudgedSteps
from actserve_evaluation.estimates.support import unseen_share
from actserve_evaluation.estimates.value_model import cross_fitted
from actserve_evaluation.estimates.weighting import Weighted
from actserve_policy.spaces import Box, Discrete

CONTEXTS = 4000
WIDTH = 5
STATES = 8
LONGEST = 10


class KnownLog(NamedTuple):
    steps: JudgedSteps
    space: object
    observations: np.ndarray
    truth: float
    logged_truth: float


def drawn(rng, probabilities):
    return (probabilities.cumsum(axis=1)[:, :-1] < rng.random((len(probabilities), 1))).sum(axis=1)


def policy(scores, sharpness):
    """Even at 0, and greedy at infinity."""
    return (
        np.eye(scores.shape[1])[scores.argmax(axis=1)] if sharpness == np.inf else softmax(sharpness * scores, axis=1)
    )


def judged(numbers, units, rewards, actions, logged, target):
    rows = np.arange(len(actions))
    with np.errstate(divide="ignore"):
        log_probs = np.log(logged[rows, actions]), np.log(target[rows, actions])
    return JudgedSteps(numbers, units.astype(np.uint64), rewards, *log_probs, actions[:, None], np.float32(target))


def one_step(rng, *, rows, actions=5, logged=0, epsilon=0, target=np.inf, rewards="normal", rate=0.1, keys=None):
    """Visitors come from a fixed population. Both policies go by noisy guesses at what each action earns."""
    contexts = rng.normal(size=(CONTEXTS, WIDTH))

    def effect(columns=actions):
        hidden = np.tanh(contexts @ rng.normal(size=(WIDTH, 8)) + rng.normal(size=8))
        return hidden @ rng.normal(size=(8, columns)) / np.sqrt(8) + 0.3 * rng.normal(size=columns)

    scores = effect()
    means = scores + effect(1)
    if rewards != "normal":
        means = expit(means + np.log(rate) - 0.6)
    logging = (1 - epsilon) * policy(scores + effect(), logged) + epsilon / actions
    judging = policy(scores + effect(), target)
    units = rng.integers(keys, size=rows) if keys else np.arange(rows)
    visitors = rng.integers(CONTEXTS, size=keys or rows)[units]
    taken = drawn(rng, logging[visitors])
    expected = means[visitors, taken]
    if rewards == "normal":
        earned = expected + rng.normal(size=rows) + (rng.normal(size=keys)[units] if keys else 0)
    else:
        earned = 1.0 * (rng.random(rows) < expected)
        earned *= rng.lognormal(-0.5, 1, rows) if rewards == "sales" else 1
    steps = judged(np.zeros(rows, int), units, earned, taken, logging[visitors], judging[visitors])
    truths = ((chances * means).sum(axis=1).mean() for chances in (judging, logging))
    return KnownLog(steps, Box.of(-np.inf, np.inf, (WIDTH,)), np.float32(contexts[visitors]), *truths)


def episodes(rng, *, count, actions=2, logged=0, target=np.inf, ending=0.0):
    """Up to ten steps in a random Markov decision process. Each step ends the episode with probability `ending`."""
    moves = rng.dirichlet(np.full(STATES, 0.3), (STATES, actions))
    means = rng.normal(size=(STATES, actions))
    logging = policy(means + rng.normal(size=means.shape), logged)
    judging = policy(means + rng.normal(size=means.shape), target)

    def value(chances):
        values = np.zeros(STATES)
        for _ in range(LONGEST):
            values = (chances * (means + (1 - ending) * moves @ values)).sum(axis=1)
        return values.mean()

    states = np.empty((count, LONGEST), int)
    taken = np.empty((count, LONGEST), int)
    state = rng.integers(STATES, size=count)
    for step in range(LONGEST):
        states[:, step] = state
        taken[:, step] = drawn(rng, logging[state])
        state = drawn(rng, moves[state, taken[:, step]])
    lengths = rng.geometric(ending, count) if ending else np.full(count, LONGEST)
    units, numbers = np.nonzero(np.arange(LONGEST) < lengths[:, None])
    states = states[units, numbers]
    taken = taken[units, numbers]
    earned = means[states, taken] + rng.normal(size=len(states))
    steps = judged(numbers, units, earned, taken, logging[states], judging[states])
    return KnownLog(steps, Discrete(STATES), states, value(judging), value(logging))


KINDS = {
    "even": partial(one_step, rows=2000),
    "even, clicks at 10%": partial(one_step, rows=4000, rewards="clicks"),
    "even, clicks at 0.5%, 20 actions": partial(one_step, rows=4000, actions=20, rewards="clicks", rate=0.005),
    "even, sales of very different sizes": partial(one_step, rows=4000, rewards="sales"),
    "even, 200 keys": partial(one_step, rows=2000, keys=200),
    "skewed, 95% greedy": partial(one_step, rows=10_000, logged=np.inf, epsilon=0.05),
    "very skewed softmax": partial(one_step, rows=8000, logged=2.5),
    "very skewed softmax, clicks, a target that draws": partial(
        one_step, rows=8000, logged=3, target=2, rewards="clicks"
    ),
    "ten steps, even, a target that draws": partial(episodes, count=1500, target=0.7),
    "up to ten steps, even, a greedy target": partial(episodes, count=8000, ending=0.35),
    "up to ten steps, skewed, a target that draws": partial(episodes, count=3000, logged=1.5, target=1, ending=0.2),
}


class Study(NamedTuple):
    refused: float
    covered: float
    """This and the rest are of the logs that were not refused."""
    difference_covered: float
    half_width: float
    errors: dict
    """Root mean squares: of the estimate, and of plain and self-normalised importance weighting."""


def study(kind, logs, seed=0):
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(logs):
        log = KINDS[kind](rng)
        weighted = Weighted(log.steps)
        try:
            unseen = unseen_share(weighted, [""] * log.steps.probabilities.shape[1], continuous=False)
            predictions = cross_fitted(log.steps, feature_blocks(log.space, [log.observations]))
            target, _, difference = means_of(weighted, predictions, unseen)
        except CannotTell:
            continue
        total = weighted.weights @ weighted.returns
        estimates = np.array([target.value, total / weighted.episodes, total / weighted.weights.sum()])
        covered = target.low <= log.truth <= target.high
        difference_covered = difference.low <= log.truth - log.logged_truth <= difference.high
        rows.append([covered, difference_covered, (target.high - target.low) / 2, *(estimates - log.truth) ** 2])
    covered, difference_covered, half_width, *squares = np.mean(rows, axis=0)
    errors = dict(zip(("estimate", "plain", "self-normalised"), np.sqrt(squares), strict=True))
    return Study(1 - len(rows) / logs, covered, difference_covered, half_width, errors)

"""The episodes of a log on which a version can be judged."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

import numpy as np
import pyarrow as pa

from actserve_evaluation.estimates.features import MOST_FEATURES
from actserve_evaluation.estimates.steps import COLUMNS
from actserve_evaluation.estimates.support import CannotTell
from actserve_policy.bundle.manifest import Manifest, TrainedRows
from actserve_policy.decisions.fit import MOST_LEFT_OUT, misfit
from actserve_policy.decisions.held_back import was_trained_on
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Array, byte_count, element_count, mask_size

_MOST_STEPS = 1_000_000
_MOST_BYTES = 2**29
_BYTES_PER_STEP = 300


@dataclass(frozen=True)
class Unused:
    """Counts of what an estimate leaves out."""

    trained_on: int
    """Decisions that the version has learnt from."""
    no_probability: int
    """Decisions that were greedy, or were imported without one."""
    no_reward: int
    """Decisions that were imported without one."""
    not_whole: int
    """Episodes that are unfinished, lack a step, or whose window is open."""
    older: int
    """Episodes older than the newest that fit in memory."""


def usable_steps(
    manifest: Manifest,
    log: DecisionLog,
    rules: RewardRules,
    since: datetime | None,
    returns: Mapping[str, float] | None,
    models: str,
) -> tuple[pa.Table, Unused]:
    trained_on = _trained_on(manifest, log.name)
    counts: Counter[str] = Counter()

    def leave_out(table: pa.Table) -> Array:
        seen = was_trained_on(trained_on, log.name, table)
        greedy = ~seen & ~table["sampled"].to_numpy()
        served = ~table["evaluation"].to_numpy()
        counts.update(seen=int(np.count_nonzero(seen & served)), greedy=int(np.count_nonzero(greedy & served)))
        left_out: Array = seen | greedy
        return left_out

    most = min(_MOST_STEPS, _MOST_BYTES // _step_bytes(manifest) + 1)
    table, tally, pending = newest_episodes(
        log, COLUMNS, most, rules=rules, since=since, returns=returns, leave_out=leave_out
    )
    if problem := misfit(log.name, tally, rules, models, listed=returns is not None):
        raise CannotTell(problem)
    if not len(table):
        raise CannotTell(_why_none(counts, pending))

    starts = np.flatnonzero(table["step"].to_numpy() == 0)
    lengths = np.diff(starts, append=len(table))
    rewarded = np.logical_and.reduceat(np.isfinite(table["reward"].to_numpy()), starts)
    drawn = np.logical_and.reduceat(np.isfinite(table["log_prob"].to_numpy()), starts)
    if not rewarded.any():
        raise CannotTell("the log has no rewards. Import it with `reward=`")
    # Whether an episode has a greedy step may depend on how it went, so dropping many would bias the rest.
    if np.count_nonzero(rewarded & ~drawn) > MOST_LEFT_OUT * np.count_nonzero(rewarded):
        raise CannotTell(
            f"{np.count_nonzero(rewarded & ~drawn):,} of {np.count_nonzero(rewarded):,} episodes have a step with no"
            " probability. Callers must use SampleAction for every step of an episode, on a policy that can draw"
        )
    unused = Unused(
        trained_on=counts["seen"],
        no_probability=counts["greedy"],
        no_reward=int(lengths[~rewarded].sum()),
        not_whole=tally.left_out + pending,
        older=max(tally.settled - tally.left_out - tally.passed_over - len(starts), 0),
    )
    usable = rewarded & drawn
    return table if usable.all() else table.filter(usable.repeat(lengths)), unused


def _trained_on(manifest: Manifest, name: str) -> tuple[TrainedRows, ...]:
    """Early versions did not record their training rows, so any row from before they were made may be one."""
    if not manifest.trained_on and "follow" in manifest.settings:
        return (TrainedRows(log=name, until=manifest.created),)
    return manifest.trained_on


def _step_bytes(manifest: Manifest) -> int:
    space = manifest.observation_space
    features = min(element_count(space) + mask_size(space) + 32, MOST_FEATURES)
    numbers = element_count(space) + 2 * features + 3 * mask_size(manifest.action_space)
    return _BYTES_PER_STEP + 3 * byte_count(space) + 4 * numbers


def _why_none(counts: Counter[str], pending: int) -> str:
    if counts["seen"]:
        others = f", and the {counts['greedy']:,} others have no probability" if counts["greedy"] else ""
        return (
            f"it was trained on these {counts['seen']:,} decisions{others}. An estimate on them would be too good, so"
            " log or import later ones"
        )
    if counts["greedy"]:
        return (
            "the log has no probabilities. Have callers use SampleAction, or import with `probability=`: the"
            " probability that each action had when it was chosen"
        )
    waiting = f", but {pending:,} may yet finish or have a window that is open" if pending else ""
    return f"the log has no whole episode{waiting}"

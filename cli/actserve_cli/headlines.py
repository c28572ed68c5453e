"""A canary's verdict in one sentence, for somebody who must decide and will read no further."""

from actserve_cli.tables import number
from actserve_cli.terminal import with_flags
from actserve_evaluation.traffic.verdict import TrafficComparison
from actserve_policy.decisions.fit import MOST_LEFT_OUT


def headline(c: TrafficComparison) -> str:
    """A log that blocks the verdict adds a second sentence, which says how to fix it."""
    if c.blocked:
        left_out = _left_out(c)
        cause = f"{left_out:.0%} of the episodes had to be left out" if left_out > MOST_LEFT_OUT else "the log is amiss"
        return f"Do not promote {c.candidate}: it cannot be judged, as {cause}. {_sentence(c.doubt or '')}"
    if c.interval is None:
        return f"Keep waiting: too few episodes have finished to compare {c.candidate} with {c.baseline}."
    advice = {
        "better": f"Promote {c.candidate}",
        "within margin": f"{c.candidate} is safe to promote, but not shown to be better",
        "worse": f"Withdraw {c.candidate}",
        "inconclusive": f"Do not promote {c.candidate} yet",
    }[c.verdict]
    so_far = "so far " if c.verdict == "inconclusive" else ""
    caveat = f", but {with_flags(c.doubt)}" if c.doubt else ""
    return f"{advice}: {so_far}its mean return is {_change(c)}{caveat}."


def _change(c: TrafficComparison) -> str:
    assert c.interval
    assert c.difference is not None
    assert c.baseline_mean is not None
    size = abs(c.baseline_mean)

    def amount(difference: float, sign: str = "") -> str:
        """As a percentage of the baseline's mean, unless that is too near 0 for a percentage to mean anything."""
        if abs(c.difference or 0) >= 10 * size:
            return number(difference, sign)
        percent = 100 * difference / size
        return f"{percent:{sign},.0f}%" if abs(percent) >= 10 else f"{percent:{sign}.2g}%"

    direction = "higher" if c.difference > 0 else "lower"
    change = f"{amount(abs(c.difference))} {direction} than" if c.difference else "the same as"
    low, high = (amount(end, "+") for end in c.interval)
    return f"{change} that of {c.baseline} (likely between {low} and {high})"


def _left_out(c: TrafficComparison) -> float:
    lost = sum(side.unfinished + side.gaps for side in (c.candidate_episodes, c.baseline_episodes))
    waiting = c.candidate_episodes.waiting + c.baseline_episodes.waiting
    return lost / max(lost + waiting + c.episodes, 1)


def _sentence(clause: str) -> str:
    return f"{with_flags(clause[:1].upper() + clause[1:])}."

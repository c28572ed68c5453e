"""Estimates as a person reads them."""

import dataclasses

from actserve_cli.tables import counted, interval, number, print_fields, print_table
from actserve_cli.terminal import one_line, out
from actserve_evaluation.estimates import Estimate, GroupEstimate

_SENTENCES = {
    "better": "{} is better than the logged policy",
    "worse": "{} is worse than the logged policy",
    "unclear": "the log does not show whether {} or the logged policy is better",
}
_UNUSED = {
    "trained_on": ("decision", "that it was trained on"),
    "no_probability": ("decision", "with no probability"),
    "no_reward": ("decision", "with no reward"),
    "not_whole": ("episode", "not yet whole"),
    "older": ("older episode", "beyond the limit"),
}


def print_estimate(e: Estimate) -> None:
    play = "drawing its actions" if e.sampled else "acting greedily"
    fields = {
        "policy": f"{e.policy}, {play}",
        "episodes": f"{e.episodes:,}, with an effective sample size of {e.effective_episodes:,.0f}",
        "mean return": f"{number(e.mean_return)}, 95% interval {interval(e.mean_low, e.mean_high)}",
        "logged": f"{number(e.logged_return)}, 95% interval {interval(e.logged_low, e.logged_high)}",
        "difference": f"{number(e.difference, '+')}, 95% interval {interval(e.difference_low, e.difference_high, '+')}",
        "verdict": f"{e.verdict}: {_SENTENCES[e.verdict].format(e.policy)}",
    }
    counts = dataclasses.asdict(e.unused)
    unused = [f"{counted(counts[reason], noun)} {why}" for reason, (noun, why) in _UNUSED.items() if counts[reason]]
    if unused:
        fields["not used"] = ", ".join(unused)
    print_fields(fields)
    if e.by:
        out.print()
        print_table([{"group": f"{e.by} {group.value}"} | _figures(group) for group in e.groups])
        for group in e.groups:
            if group.refused:
                out.print(one_line(f"no estimate for {e.by} {group.value}: {group.refused}"))


def _figures(g: GroupEstimate) -> dict[str, str]:
    return {
        "episodes": f"{g.episodes:,}",
        "effective": f"{g.effective_episodes:,.0f}",
        "mean return": number(g.mean_return),
        "logged": number(g.logged_return),
        "difference": number(g.difference, "+"),
        "interval": "-" if g.refused else interval(g.difference_low, g.difference_high, "+"),
        "verdict": g.verdict or "-",
    }

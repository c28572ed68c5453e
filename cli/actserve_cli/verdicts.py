"""Comparisons as a person reads them."""

from typing import TYPE_CHECKING

from actserve_cli.tables import interval, number, print_fields, print_table
from actserve_cli.terminal import out, with_flags
from actserve_evaluation.comparison import Comparison
from actserve_evaluation.games.matches import Tally
from actserve_policy.reward_rules import RewardRules

if TYPE_CHECKING:
    from actserve_evaluation.gate import Evidence
    from actserve_evaluation.traffic.verdict import TrafficComparison

_SENTENCES = {
    "better": "{} is better than {}",
    "within margin": "{} is no more than the margin below {}",
    "worse": "{} is worse than {}",
    "inconclusive": "{} may be worse than {} by more than the margin; more episodes may tell",
}


def print_comparison(comparison: "Evidence") -> None:
    if isinstance(comparison, Comparison):
        print_fields(_paired_fields(comparison))
        return
    print_fields(traffic_fields(comparison))
    out.print()
    print_table(side_rows(comparison))
    if len(comparison.periods) > 1 and not comparison.blocked:
        out.print()
        print_table(period_rows(comparison))
    if comparison.groups:
        out.print()
        print_table(_group_rows(comparison))


def _paired_fields(c: Comparison) -> dict[str, str]:
    source = f"on {c.conditions['env']}" if "env" in c.conditions else f"in {c.conditions['returns_file']}"
    kwargs = c.conditions.get("env_kwargs")
    source += f" with {kwargs}" if kwargs else ""
    if c.games:
        return _match_fields(c, c.games, source)
    pairing = "on the same seeds" if c.paired else "unpaired"
    episodes = f"{c.episodes:,} each, {pairing}, {source}"
    return {"episodes": episodes} | _result(c, "episode", "; a larger --episodes finds rarer ones")


def _match_fields(c: Comparison, games: Tally, source: str) -> dict[str, str]:
    actions = "drawn" if c.conditions["sample"] else "greedy"
    fields = {
        "episodes": f"{c.episodes:,} from each side, with {actions} actions, {source}",
        "games": f"{c.candidate} won {games.wins:,}, drew {games.draws:,} and lost {games.losses:,}",
    }
    fields |= _result(c, "episode", "")
    for other in c.predecessors:
        against = f"against {other.conditions['against']}"
        fields[against] = (
            f"{number(other.candidate_mean)} for {c.candidate}, {number(other.baseline_mean)} for {c.baseline},"
            f" 95% interval of the difference {interval(*other.interval, '+')}"
        )
        if other.verdict == "worse":
            fields["verdict"] = f"worse: {c.candidate} does worse than {c.baseline} {against}"
    fields["verdict"] = fields.pop("verdict")
    return fields


def traffic_fields(c: "TrafficComparison") -> dict[str, str]:
    episodes = f"{c.episodes:,} scored"
    if c.periods:
        episodes += (
            f", of those begun from {_time(c.periods[0].first_episode)} to {_time(c.periods[-1].last_episode)} UTC"
        )
    fields = {"episodes": episodes} | _result(c, "key", "")
    if c.blocked:
        fields = {"episodes": episodes}  # the means of the episodes that happen to fit would mislead
    if c.doubt:
        fields["verdict"] = f"{c.verdict}: {with_flags(c.doubt)}"
    rules = RewardRules.model_validate(c.conditions["reward_rules"])
    if str(rules):
        fields["rules"] = str(rules)
    if not c.passed and not c.blocked and (waiting := c.candidate_episodes.waiting + c.baseline_episodes.waiting):
        cause = "their window is open, or " if rules.window else ""
        fields["waiting"] = (
            f"{waiting:,} episodes do not count yet, as {cause}earlier ones are running or changed version"
        )
    return fields


def _result(c: "Evidence", sample: str, advice: str) -> dict[str, str]:
    fields = {}
    if c.interval:
        fields = {
            "mean return": f"{number(c.candidate_mean)} for {c.candidate}, {number(c.baseline_mean)} for {c.baseline}",
            "difference": f"{number(c.difference, '+')}, 95% interval {interval(*c.interval, '+')}",
            "margin": number(c.margin),
        }
    fields["verdict"] = f"{c.verdict}: {_SENTENCES[c.verdict].format(c.candidate, c.baseline)}"
    if c.passed and c.unseen_failure_rate:
        rarest = f"1 {sample} in {1 / c.unseen_failure_rate:,.0f}"
        fields["unseen"] = f"a failure rarer than {rarest} may not have shown{advice}"
    return fields


def side_rows(c: "TrafficComparison") -> list[dict[str, str]]:
    columns = ["scored", "keys", "unfinished", "gaps", "mixed", "waiting"]
    if c.conditions["reward_rules"]["window"]:
        columns += ["silent", "late"]
    return [
        {"version": label} | {name: f"{getattr(counts, name):,}" for name in columns}
        for label, counts in ((c.candidate, c.candidate_episodes), (c.baseline, c.baseline_episodes))
    ]


def period_rows(c: "TrafficComparison") -> list[dict[str, str]]:
    return [
        {
            "from": _time(period.first_episode),
            "canary": f"{period.percent:g}%",
            c.candidate: f"{number(period.candidate_mean)} over {period.candidate_episodes:,}",
            c.baseline: f"{number(period.baseline_mean)} over {period.baseline_episodes:,}",
        }
        for period in c.periods
    ]


def _group_rows(c: "TrafficComparison") -> list[dict[str, str]]:
    return [
        {
            "group": f"{c.by} {group.value}",
            c.candidate: f"{number(group.candidate_mean)} over {group.candidate_episodes:,}",
            c.baseline: f"{number(group.baseline_mean)} over {group.baseline_episodes:,}",
            "difference": number(group.difference, "+"),
            "interval": interval(*group.interval, "+") if group.interval else "-",
            "verdict": group.verdict,
        }
        for group in c.groups
    ]


def _time(iso: str) -> str:
    return iso[:19].replace("T", " ")

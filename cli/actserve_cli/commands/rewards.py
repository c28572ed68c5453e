"""`actserve rewards`: what a policy's logged rewards mean."""

from typing import Annotated

from cyclopts import Parameter

from actserve_cli.log_options import DURATION
from actserve_cli.options import DEFAULT_MODELS, FLAG_ONLY, Json, Models
from actserve_cli.results import result
from actserve_cli.tables import print_fields
from actserve_cli.terminal import err, one_line, show_logs
from actserve_policy.durations import duration_text
from actserve_policy.errors import InvalidInput
from actserve_policy.reward_rules import LONGEST_WINDOW, Combine, RewardRules
from actserve_policy.store import Store

_COMBINED = {
    None: "not set: a step's first reward counts, and others must be rare",
    "first": "first: a step's first reward counts",
    "last": "last: a step's last reward counts",
    "sum": "sum: a step's rewards are added up",
}


def rewards(
    name: Annotated[str, FLAG_ONLY, Parameter(help="The policy's name. It need not exist yet.")],
    /,
    *,
    window: Annotated[
        float | None,
        DURATION,
        Parameter(help="A reward counts if it comes this soon after its decision, and no episode counts before then."),
    ] = None,
    missing: Annotated[float | None, FLAG_ONLY, Parameter(help="What a step with no reward earned, such as 0.")] = None,
    combine: Annotated[Combine | None, FLAG_ONLY, Parameter(help="What a step with several rewards earned.")] = None,
    one_step: Annotated[
        bool | None, FLAG_ONLY, Parameter(negative="--no-one-step", help="Each decision is a whole episode.")
    ] = None,
    clear: Annotated[bool, FLAG_ONLY, Parameter(help="Remove every rule that is not given with it.")] = False,
    models: Models = DEFAULT_MODELS,
    json: Json = False,
) -> int:
    """Show or set the rules by which verdicts and learning read a policy's rewards. Other rules stay as they are."""
    show_logs()
    if window is not None and not 0 < window <= LONGEST_WINDOW:
        raise InvalidInput(f"--window must be above 0, and at most {duration_text(LONGEST_WINDOW)}")
    options = {"window": window, "missing": missing, "combine": combine, "one_step": one_step}
    given = {rule: value for rule, value in options.items() if value is not None}
    store = Store(models)
    with result(json) as fields:
        rules = store.rules_log(name).change(lambda old: RewardRules.checked(**({} if clear else dict(old)) | given))
        fields |= {"policy": name} | rules.model_dump()
        print_fields(_explained(rules))
    if not store.versions(name):
        err.print(one_line(f"{store.root} has no policy {name} yet; the rules apply once it does"))
    if not rules.window and (rules.combine in ("sum", "last") or (rules.one_step and rules.missing is not None)):
        err.print("set a --window too: without one, nothing says how long a decision's rewards may take")
    return 0


def _explained(rules: RewardRules) -> dict[str, str]:
    window = "not set: a reward counts whenever it comes"
    if rules.window:
        window = f"{duration_text(rules.window)}: a later reward does not count, and no episode counts sooner"
    missing = "not set: a step with no reward has lost it, unless callers reward only an episode's last step"
    if rules.missing is not None:
        missing = f"{rules.missing:.15g}: what a step with no reward earned"
    episodes = "no: an episode ends with a reward that says terminated or truncated"
    if rules.one_step:
        episodes = "yes: each decision is a whole episode"
    elif rules.window:
        episodes += ", or when it is silent for the window"
    return {"window": window, "missing": missing, "combine": _COMBINED[rules.combine], "one step": episodes}

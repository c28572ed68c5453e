"""`actserve check ENV`: whether an environment is fit to train and score on, and how it will be played."""

import dataclasses
from typing import Annotated, Any

from cyclopts import Parameter

from actserve_cli.extras import needs
from actserve_cli.options import DEFAULT_MODELS, Agents, Concurrency, EnvKwargs, Json, LeaveOut, Others
from actserve_cli.playing import playing
from actserve_cli.results import result
from actserve_cli.tables import number, print_fields
from actserve_cli.terminal import show_logs
from actserve_policy.description import Seating
from actserve_policy.errors import listed
from actserve_policy.store import Store
from actserve_policy.wire_spaces import space_to_json

with needs("client"):
    from actserve_evaluation.environments import checking
    from actserve_evaluation.environments.checking import CheckedEnv
    from actserve_evaluation.environments.examination import Repeatability
    from actserve_evaluation.environments.instance import EnvRecipe
    from actserve_evaluation.environments.making import DEFAULT_STEP_LIMIT, EnvMaker
    from actserve_evaluation.games.examination import GameFacts


def check(
    env: Annotated[str, Parameter(help="A gymnasium id, module:Id-v0, envpool:Id-v0, or file.py:factory.")],
    /,
    *,
    env_kwargs: EnvKwargs = None,
    max_episode_steps: Annotated[int | None, Parameter(help="Cut episodes off after this many steps.")] = None,
    leave_out: LeaveOut = None,
    envs: Annotated[int | None, Parameter(help="The slots of a batch, for a factory that takes num_envs.")] = None,
    agents: Agents = None,
    others: Others = None,
    self_play: Annotated[bool, Parameter(help="Take the agents to be opposed, even if not zero-sum.")] = False,
    models: Annotated[str, Parameter(help="The store, for the versions in --others.")] = DEFAULT_MODELS,
    masks: Annotated[bool, Parameter(negative="--no-masks", help="Read action masks, if there are any.")] = True,
    concurrency: Concurrency = None,
    json: Json = False,
) -> int:
    """Say whether an environment is fit to train and score on. Exits with 2, the cause and the fix if it is not."""
    show_logs()
    maker = EnvMaker(
        source=env,
        kwargs=env_kwargs or {},
        max_episode_steps=max_episode_steps,
        leave_out=leave_out or (),
        envs=envs,
        seating=Seating(agents=tuple(agents or ()), others=tuple(others or ()), self_play=self_play),
        find_policy=lambda name, version: Store(models).load(name, version),
    )
    with result(json) as fields:
        with playing("checking"):
            checked = checking.check(EnvRecipe(maker, masks), concurrency, quiet=True)
        checking.refuse_ageing(env, checked.ageing)
        fields |= _record(checked)
        if not json:
            print_fields(_in_words(checked))
    return 0


def _record(checked: CheckedEnv) -> dict[str, Any]:
    facts = checked.facts
    layout = checked.layout
    return {
        "env": checked.maker.id,
        "observation_space": space_to_json(facts.observation_space),
        "action_space": space_to_json(facts.action_space),
        "masks": facts.masked,
        "max_episode_steps": facts.step_limit,
        "wrappers_taken_off": facts.normalizers.names,
        "seeded": checked.seeded,
        "in_process": dataclasses.asdict(checked.in_process),
        "in_workers": checked.in_workers and dataclasses.asdict(checked.in_workers),
        "batch": checked.batch and dataclasses.asdict(checked.batch),
        "game": checked.game and _game_record(checked.game),
        "step_seconds": checked.speed.seconds,
        "opening_seconds": checked.opening_seconds,
        "workers": min(layout.workers, layout.width),
        "episodes_at_once": layout.width,
        "notes": checked.notes(),
    }


def _game_record(game: GameFacts) -> dict[str, Any]:
    agents = [seat.agent for seat in game.roster.seats]
    return {
        "kind": game.kind,
        "agents": agents,
        "sides": [[agents[seat] for seat in side] for side in game.roster.sides],
        "zero_sum": game.zero_sum,
        "opposed": game.roster.opposed,
    }


def _in_words(checked: CheckedEnv) -> dict[str, str]:
    facts = checked.facts
    layout = checked.layout
    speed = checked.speed
    own_limit = "" if facts.step_limit != DEFAULT_STEP_LIMIT else ", the default: a longer episode is cut off"
    masks = "in every state" if facts.masked else "none" if checked.recipe.masks else "ignored"
    waiting = ", mostly waiting" if speed.cpu_seconds < speed.seconds / 2 and layout.workers else ""
    workers = min(layout.workers, layout.width)
    place = f"{workers} worker process{'es' * (workers > 1)}" if workers else "this process"
    fields = {
        "environment": checked.maker.id,
        "API": "reset and step follow gymnasium's",
        "observations": str(facts.observation_space),
        "actions": str(facts.action_space),
        "masks": masks,
        "step limit": f"{facts.step_limit:,}{own_limit}",
        "a seed repeats": _repeats(checked.in_process),
    }
    if batch := checked.batch:
        fields["API"] = batch.kind
        fields["a seed repeats"] = "the whole batch, but no single episode" if batch.repeats else "no"
        fields["slots"] = f"{batch.slots:,}, on {batch.device}"
    if game := checked.game:
        fields["API"] = game.kind
        fields["agents"] = listed([seat.agent for seat in game.roster.seats]) + ", zero-sum" * game.zero_sum
        fields["scoring"] = game.roster.describe()
    if checked.in_workers:
        fields["  in workers"] = _repeats(checked.in_workers)
    fields["speed"] = (
        f"{number(1 / speed.seconds)} steps/s{waiting}; {number(round(1000 * checked.opening_seconds, 2))} ms to open"
    )
    fields["scored with"] = f"up to {layout.width} episode{'s' * (layout.width > 1)} at once, in {place}"
    fields |= {f"note {i}": f"it {note}" for i, note in enumerate(checked.notes(), 1)}
    return fields | {"verdict": "fit to train and score on"}


def _repeats(found: Repeatability) -> str:
    answers = {
        "on a fresh instance": found.fresh,
        "on a used one": found.seeded,
        "beside another": found.beside,
    }
    words = {True: "yes", False: "no", None: "not tried"}
    return "; ".join(f"{where}: {words[answer]}" for where, answer in answers.items())

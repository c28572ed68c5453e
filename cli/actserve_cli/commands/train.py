"""`actserve train ALGORITHM`. Each algorithm's flags are the fields of its settings."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import cyclopts
from cyclopts import Parameter

from actserve_cli.env_training import train
from actserve_cli.extras import needs
from actserve_cli.log_options import Since
from actserve_cli.options import DEFAULT_MODELS, FLAG_ONLY, EnvKwargs, Json, Models, WorkDir
from actserve_policy.errors import InvalidInput

with needs("trainer"):
    from actserve_trainer.catalogue import ALGORITHMS, Entry
    from actserve_trainer.settings.sac import OffPolicySettings
    from actserve_trainer.traffic.settings import with_log_settings

_SETTINGS = cyclopts.Group("Settings (an environment's preset replaces these defaults)")
_TRAFFIC = cyclopts.Group("Learning from served traffic")


def _command(algorithm: str) -> Callable[..., int]:
    on_traffic = Parameter(group=_TRAFFIC, show=ALGORITHMS[algorithm].log_learner is not None)

    def command(
        env: str | None = None,
        /,
        *,
        name: str | None = None,
        models: Models = DEFAULT_MODELS,
        config: Path | None = None,
        promote: bool = False,
        if_missing: bool = False,
        resume: bool = False,
        work_dir: WorkDir = None,
        json: Json = False,
        decisions: Annotated[str | None, FLAG_ONLY, on_traffic] = None,
        follow: Annotated[bool, FLAG_ONLY, on_traffic] = False,
        canary: Annotated[float | None, FLAG_ONLY, on_traffic] = None,
        metrics_address: Annotated[str | None, FLAG_ONLY, on_traffic] = None,
        observation_space: Annotated[str | None, FLAG_ONLY, on_traffic] = None,
        action_space: Annotated[str | None, FLAG_ONLY, on_traffic] = None,
        since: Annotated[Since, on_traffic] = None,
        returns: Annotated[Path | None, FLAG_ONLY, on_traffic] = None,
        settings: Any = None,
    ) -> int:
        """
        Parameters
        ----------
        env
            A gymnasium id, module:Id-v0, envpool:Id-v0, or file.py:factory.
        name
            The policy's name. Default: from the environment and the algorithm, such as cartpole-a2c, or that of --from.
        config
            A TOML file of settings. Flags win over it, and it wins over the environment's preset.
        promote
            Make the new version live if it is no worse than the live one. With nothing live, it goes live anyway.
        if_missing
            Do not train if the name's newest finished version was trained on this environment, as it is now.
        resume
            Go on from the checkpoint of an unfinished run with the same settings.
        decisions
            Learn from a decision log, a folder or a bucket, in place of ENV, or for sac also beside it. Without ENV,
            the new version does not go live.
        follow
            Create --name, keep learning as episodes arrive, and make each new version live, with no gate.
        canary
            With --follow: put new versions on trial with this percentage of the traffic, for `actserve watch` to judge.
        metrics_address
            With --follow: serve Prometheus metrics at this HOST:PORT.
        observation_space
            With --follow and no --from: as gymnasium spells it, such as "Box(-1, 1, (3,))".
        action_space
            The same for actions, such as "Discrete(4)".
        returns
            Without --follow: a CSV file of episode and return, in place of logged rewards.
        """
        given = {key: value for key, value in vars(settings).items() if value is not None} if settings else {}
        shared: dict[str, Any] = {"name": name, "models": models, "config": config, "work_dir": work_dir, "json": json}
        for_env: dict[str, Any] = {"promote": promote, "if_missing": if_missing, "resume": resume and not follow}
        for_log: dict[str, Any] = {"follow": follow, "observation_space": observation_space}
        for_log |= {"action_space": action_space, "since": since, "returns": returns}
        for_log |= {"canary": canary, "metrics_address": metrics_address}
        if decisions and env is None:
            from actserve_cli.traffic_training import train_on_traffic

            _refuse(for_env, "with --decisions")
            return train_on_traffic(algorithm, decisions, **shared, **for_log, **given)
        beside = issubclass(ALGORITHMS[algorithm].settings, OffPolicySettings)
        if env is None or (decisions and not beside):
            raise InvalidInput("give either an environment, such as CartPole-v1, or a log as --decisions DIR")
        if decisions:
            for_env |= {"decisions": decisions, "since": for_log.pop("since")}
        own = ALGORITHMS[algorithm].settings.model_fields
        _refuse(
            for_log | {key: value is not None for key, value in given.items() if key not in own}, "with an environment"
        )
        return train(algorithm, env, **shared, **for_env, **given)

    flags = Parameter(name="*", negative=None, negative_iterable=())
    command.__annotations__["settings"] = Annotated[_flags(ALGORITHMS[algorithm]) | None, flags]
    return command


def _refuse(options: dict[str, Any], where: str) -> None:
    for option, value in options.items():
        if value:
            raise InvalidInput(f"`{option}=` has no use {where}")


def _flags(algorithm: Entry) -> type:
    """The settings' fields with None for "not given". They are checked together with the preset and the file."""
    own = algorithm.settings.model_fields
    fields = list[Any]()
    on_traffic = with_log_settings(algorithm.settings).model_fields if algorithm.log_learner else {}
    for name, field in (own | on_traffic | own).items():
        default = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
        described = Parameter(
            help=f"{field.description}" + ("" if default in (None, "") else f" [default: {default}]"),
            name="--from" if name == "start_from" else None,
            consume_multiple=isinstance(field.default, tuple),
            group=_SETTINGS if name in own else _TRAFFIC,
            allow_config=name in own,
        )
        kind: Any = field.annotation
        annotation = (
            Annotated[EnvKwargs, Parameter(group=_SETTINGS)]
            if name == "env_kwargs"
            else Annotated[kind | None, described]
        )
        fields.append((name, annotation, None))
    return dataclasses.make_dataclass("Flags", fields, namespace={"__module__": __name__})


app = cyclopts.App(
    name="train", help="Train a policy and publish it to the store.", default_parameter=Parameter(negative=())
)
for _order, (_name, _algorithm) in enumerate(ALGORITHMS.items()):
    app.command(_command(_name), name=_name, help=_algorithm.summary, sort_key=_order)

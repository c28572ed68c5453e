"""The algorithms by name. A learner is imported only when it runs, since torch and numba take seconds."""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from actserve_policy.errors import InvalidInput, brief, listed
from actserve_trainer.envs.task import Spaces, Task
from actserve_trainer.run.learner import EnvLearner, TrafficLearner
from actserve_trainer.settings import networks
from actserve_trainer.settings.bandit import BanditSettings
from actserve_trainer.settings.cloning import CloningSettings
from actserve_trainer.settings.run import RunSettings
from actserve_trainer.settings.sac import OffPolicySettings, SACSettings
from actserve_trainer.tables.settings import TableSettings
from actserve_trainer.traffic.settings import LogSettings, with_log_settings


class Entry(NamedTuple):
    summary: str
    settings: type[RunSettings]
    presets: str | None
    learner: Callable[[Task, Any], EnvLearner]
    log_learner: Callable[[Spaces, Any, bool], TrafficLearner] | None
    """From the spaces, the settings, and whether it follows a growing log."""


def _table(rule: str, task: Task, settings: TableSettings) -> EnvLearner:
    from actserve_trainer.tables.learner import TableLearner

    return TableLearner(rule, task, settings)


def _in_simulator(algorithm: str, task: Task, settings: networks.NetworkSettings) -> EnvLearner:
    from actserve_trainer.run.simulator_learner import SimulatorLearner

    return SimulatorLearner(_algorithm_class(algorithm), task, settings)


def _replaying(algorithm: str, task: Task, settings: networks.NetworkSettings) -> EnvLearner:
    from actserve_trainer.run.replay_learner import ReplayLearner

    return ReplayLearner(_algorithm_class(algorithm), task, settings)


def _replaying_log(algorithm: str, spaces: Spaces, settings: networks.NetworkSettings, follows: bool) -> TrafficLearner:
    from actserve_trainer.run.replay_log_learner import ReplayLogLearner

    return ReplayLogLearner(_algorithm_class(algorithm), spaces, settings, follows)


def _taught(task: Task, settings: CloningSettings) -> EnvLearner:
    from actserve_trainer.run.pupil import Pupil
    from actserve_trainer.run.sizing import device_for

    return Pupil(_algorithm_class("cloning:Cloning"), task, settings, device_for(task, settings, on_tensors=False))


def _taught_by_log(spaces: Spaces, settings: CloningSettings, follows: bool) -> TrafficLearner:
    from actserve_trainer.run.log_pupil import LogPupil

    return LogPupil(_algorithm_class("cloning:Cloning"), spaces, settings, follows)


def _algorithm_class(place: str) -> Any:
    return pkgutil.resolve_name(f"actserve_trainer.algorithms.{place}")


def _table_on_log(rule: str, spaces: Spaces, settings: TableSettings, follows: bool) -> TrafficLearner:
    from actserve_trainer.traffic.tables import TableTrafficLearner

    return TableTrafficLearner(rule, spaces, settings)


def _on_log(algorithm: str, spaces: Spaces, settings: networks.NetworkSettings, follows: bool) -> TrafficLearner:
    from actserve_trainer.run.log_learner import LogLearner

    return LogLearner(_algorithm_class(algorithm), spaces, settings, follows)


def _network(
    place: str, settings: type[networks.NetworkSettings], summary: str, presets: str | None = None, logs: bool = True
) -> Entry:
    """`place` is the class in `algorithms/`, as FILE:NAME. Without `logs`, it learns only from its own play."""
    return Entry(summary, settings, presets, partial(_in_simulator, place), partial(_on_log, place) if logs else None)


def _off_policy(place: str, settings: type[OffPolicySettings], summary: str) -> Entry:
    """The same for an algorithm with a replay buffer."""
    return Entry(summary, settings, None, partial(_replaying, place), partial(_replaying_log, place))


ALGORITHMS = {
    rule: Entry(summary, TableSettings, "tables.toml", partial(_table, rule), partial(_table_on_log, rule))
    for rule, summary in {
        "sarsa": "A Q-table that learns from the action it takes next.",
        "expected-sarsa": "A Q-table that learns from the mean over its next actions.",
        "q-learning": "A Q-table that learns from its best next action.",
    }.items()
} | {
    "a2c": _network(
        "a2c:A2C",
        networks.A2CSettings,
        "An actor-critic network, quickest where steps are cheap.",
        "a2c.toml",
        logs=False,
    ),
    "ppo": _network("ppo:PPO", networks.PPOSettings, "An actor-critic network that learns more from each step."),
    "sac": _off_policy("sac:SAC", SACSettings, "Soft actor-critic, which needs the fewest steps, and can use any log."),
    "bc": Entry(
        "Behaviour cloning: a network that does what a teacher does, or what a log shows.",
        CloningSettings,
        None,
        _taught,
        _taught_by_log,
    ),
    "bandit": _network("bandit:Bandit", BanditSettings, "A contextual bandit, for decisions of one step."),
}


def algorithm_named(name: str) -> Entry:
    if name not in ALGORITHMS:
        raise InvalidInput(f"there is no algorithm {brief(name)}; choose from {listed(list(ALGORITHMS))}")
    return ALGORITHMS[name]


def settings_on_log(name: str) -> type[LogSettings]:
    entry = algorithm_named(name)
    if entry.log_learner is None:
        raise InvalidInput(f"{name} cannot learn from a log: use ppo, which can also go on from a network of {name}")
    return with_log_settings(entry.settings)

"""The algorithms by name. A learner is imported only when it runs, since torch and numba take seconds."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from actserve_policy.errors import InvalidInput, brief, listed
from actserve_trainer.envs.task import Spaces, Task
from actserve_trainer.run.learner import Learner
from actserve_trainer.settings.networks import A2CSettings, PPOSettings
from actserve_trainer.settings.run import RunSettings
from actserve_trainer.tables.settings import TableSettings
from actserve_trainer.traffic.settings import PPOTrafficSettings, TableTrafficSettings, TrafficSettings

if TYPE_CHECKING:
    from actserve_trainer.traffic.learner import TrafficLearner


class OnTraffic(NamedTuple):
    """An algorithm as it learns from a decision log."""

    settings: type[TrafficSettings]
    learner: Callable[[Spaces, Any], "TrafficLearner"]


class Algorithm(NamedTuple):
    summary: str
    settings: type[RunSettings]
    presets: str | None
    learner: Callable[[Task, Any], Learner]
    on_traffic: OnTraffic | None = None


def _table(rule: str, task: Task, settings: TableSettings) -> Learner:
    from actserve_trainer.tables.learner import TableLearner

    return TableLearner(rule, task, settings)


def _deep(task: Task, settings: A2CSettings | PPOSettings) -> Learner:
    from actserve_trainer.deep.learner import DeepLearner

    return DeepLearner(task, settings)


def _table_on_traffic(rule: str, spaces: Spaces, settings: TableTrafficSettings) -> "TrafficLearner":
    from actserve_trainer.traffic.tables import TableTrafficLearner

    return TableTrafficLearner(rule, spaces, settings)


def _ppo_on_traffic(spaces: Spaces, settings: PPOTrafficSettings) -> "TrafficLearner":
    from actserve_trainer.traffic.networks import PPOTrafficLearner

    return PPOTrafficLearner(spaces, settings)


ALGORITHMS = {
    rule: Algorithm(
        summary,
        TableSettings,
        "tables.toml",
        partial(_table, rule),
        OnTraffic(TableTrafficSettings, partial(_table_on_traffic, rule)),
    )
    for rule, summary in {
        "sarsa": "A Q-table that learns from the action it takes next.",
        "expected-sarsa": "A Q-table that learns from the mean over its next actions.",
        "q-learning": "A Q-table that learns from its best next action.",
    }.items()
} | {
    "a2c": Algorithm("An actor-critic network, quickest where steps are cheap.", A2CSettings, "a2c.toml", _deep),
    "ppo": Algorithm(
        "An actor-critic network that learns more from each step.",
        PPOSettings,
        None,
        _deep,
        OnTraffic(PPOTrafficSettings, _ppo_on_traffic),
    ),
}


def algorithm_named(name: str) -> Algorithm:
    if name not in ALGORITHMS:
        raise InvalidInput(f"there is no algorithm {brief(name)}; choose from {listed(list(ALGORITHMS))}")
    return ALGORITHMS[name]


def on_traffic(name: str) -> OnTraffic:
    if (found := algorithm_named(name).on_traffic) is None:
        raise InvalidInput(f"{name} cannot learn from a log: use ppo, which can also go on from a network of {name}")
    return found

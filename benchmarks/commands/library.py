"""The Python functions, with their libraries already imported. The commands' cases have the start-up."""

from actserve_evaluation import gate
from actserve_evaluation.comparison import Terms, compare
from actserve_evaluation.environments import EnvMaker
from actserve_evaluation.scoring import evaluate
from actserve_evaluation.statistics import mean_interval
from actserve_evaluation.summary import summarise
from actserve_policy import load
from actserve_trainer import train
from actserve_trainer.importing import import_policy
from actserve_trainer.sweeps import sweep
from benchmarks.commands import inputs
from benchmarks.commands.cases import Cases

CASES = Cases()


def quick(name, usual, unit):
    return CASES.add(f"python {name}", usual, unit, repeat=True)


@quick("load, a table", 30_000, "states")
def load_table(size):
    inputs.store(bundle=inputs.table(size))
    yield lambda: load("models/p")


@quick("load, a network", 3000, "numbers in an observation")
def load_network(size):
    inputs.store(bundle=inputs.network(size))
    yield lambda: load("models/p")


@quick("Store.names, current and load", 70, "policies")
def read_store(size):
    store = inputs.store(policies=size)
    yield lambda: (store.names(), store.current("p"), store.load("p"))


@quick("Store.publish", 70, "versions")
def publish(size):
    store = inputs.store(versions=size)
    bundle = store.bundle("p", 1)
    yield lambda: store.publish("p", bundle)


@quick("Store.canary, promote and rollback", 70, "versions")
def release(size):
    store = inputs.candidate(size)
    version = size + 1
    yield lambda: (store.canary("p", version, percent=10), store.promote("p", version), store.rollback(f"p@{version}"))


@quick("evaluate and summarise", 100, "episodes")
def score(size):
    policy = inputs.store().load("p")
    yield lambda: summarise(evaluate(policy, EnvMaker("CartPole-v1"), seeds=range(size)))


@quick("mean_interval", 3000, "returns")
def interval(size):
    returns = inputs.q_values(size)[:, 0]
    yield lambda: mean_interval(returns)


@CASES.add("python compare", 100, "episodes")
def compare_two(size):
    store = inputs.candidate()
    yield lambda: compare(store.load("p", 2), store.load("p", 1), Terms(episodes=size))


@CASES.add("python gate.promote", 70, "versions")
def promote(size):
    store = inputs.candidate(size)
    yield lambda: gate.promote(store, "p", size + 1)


@quick("import_policy, an array", 30_000, "states")
def import_array(size):
    values = inputs.q_values(size)
    yield lambda: import_policy(values, name="p")


@quick("import_policy, a torch module", 700, "hidden units")
def import_module(size):
    from torch import nn

    module = nn.Sequential(nn.Linear(4, size), nn.Tanh(), nn.Linear(size, 2))
    yield lambda: import_policy(module, name="p", env="CartPole-v1", output="logits")


@quick("train, independent learners", 100, "learners")
def train_tables(size):
    yield lambda: train("sarsa", "FrozenLake8x8-v1", episodes=1000, learners=size)


@CASES.add("python sweep", 10, "trials")
def search(size):
    inputs.sweep_file(size)
    yield lambda: sweep("sweep.toml")

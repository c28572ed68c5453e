"""The commands, each from the start of its process to its end."""

from benchmarks.commands import inputs
from benchmarks.commands.cases import Cases, actserve
from tests.servers import Server

CASES = Cases()
command = CASES.command
TIC_TAC_TOE = "pettingzoo:classic/tictactoe-v3"


def policies(count):
    inputs.store(policies=count)


def versions(count):
    inputs.store(versions=count)


def two_versions(_):
    inputs.candidate()


def served(line, usual, unit, given):
    @CASES.add(f"actserve {line} --server".replace("{n}", "N"), usual, unit)
    def prepare(size):
        given(size)
        with Server("models") as server:
            yield lambda: actserve(*line.format(n=size).split(), "--server", server.address)


command("check envs.py:Sensors", 3000, "numbers in an observation", inputs.environments)
command("train expected-sarsa Taxi-v4 --episodes {n}", 300_000, "episodes")
command("train q-learning envs.py:lake --episodes 30000", 3000, "states", inputs.environments)
command("train sarsa Blackjack-v1 --episodes {n}", 10_000, "episodes")
command("train a2c Acrobot-v1 --steps {n}", 30_000, "steps")
command("train ppo Pendulum-v1 --steps {n}", 10_000, "steps")
command("train bandit Blackjack-v1 --steps {n}", 5000, "steps")
command("train ppo envs.py:Sensors --steps 3000", 300, "numbers in an observation", inputs.environments)
command("train sac Pendulum-v1 --steps {n}", 300, "steps")
command(f"train ppo {TIC_TAC_TOE} --self-play --steps {{n}}", 30_000, "steps")
command("sweep sweep.toml", 10, "trials", inputs.sweep_file)

for file in "q.npy", "q.csv", "q.json":
    command(f"import {file} --name p", 30_000, "states", inputs.model_files)
command("import p.onnx --name p --env CartPole-v1 --output logits", 700, "hidden units", inputs.onnx_file)
command("import p.zip --name p --env CartPole-v1 --trust-pickle", 700, "hidden units", inputs.sb3_file)
command("export p --out p.onnx", 700, "hidden units", inputs.stored_network)
command("export p@1 --out q.onnx", 30_000, "states", inputs.stored_table)

command("eval p --models models --episodes {n}", 100, "episodes", two_versions)
command("eval p --models models --episodes {n} --report out", 100, "episodes", two_versions)
command("eval p --models models --episodes {n} --trace out", 100, "episodes", two_versions)
served("eval p --episodes {n}", 100, "episodes", two_versions)
command("compare p@2 p@1 --episodes {n}", 100, "episodes", two_versions)
command(f"compare random random --env {TIC_TAC_TOE} --episodes {{n}}", 1000, "episodes")
command("compare p@2 p@1 --returns returns.csv", 10_000, "rows", inputs.returns_file)
command("promote p@2 --episodes {n}", 100, "episodes", two_versions)

command("canary p@1 --percent 10", 70, "versions", versions)
command("rollback p@{n}", 70, "versions", versions)
command("prune p --keep 2", 70, "versions", lambda count: inputs.store(versions=count, released=False))
command("copy models other", 70, "versions", versions)
command("show p", 70, "versions", versions)
command("list", 70, "policies", policies)
served("show p", 70, "versions", versions)
served("list", 70, "policies", policies)
served("health", 70, "policies", policies)


@CASES.add("actserve serve, until it listens", 70, "policies")
def serve(size):
    policies(size)
    started = []
    try:
        yield lambda: started.append(Server("models"))
    finally:
        for server in started:
            server.stop()

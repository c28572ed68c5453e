"""The commands that import, score, release and serve, each from the start of its process to its end."""

from benchmarks.commands import inputs
from benchmarks.commands.cases import Cases, actserve
from tests.servers import Server

CASES = Cases()
command = CASES.command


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

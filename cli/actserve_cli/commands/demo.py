"""`actserve demo`: the whole way from environment to served action, by the same code as the other commands."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from actserve_cli.connection import Connection
from actserve_cli.extras import needs
from actserve_cli.options import DEFAULT_MODELS, Concurrency, Models
from actserve_cli.terminal import err
from actserve_policy.errors import ActserveError

POLICIES = {
    "cliffwalking-sarsa": ("sarsa", "CliffWalking-v1"),
    "cliffwalking-q-learning": ("q-learning", "CliffWalking-v1"),
    "cartpole-a2c": ("a2c", "CartPole-v1"),
}


def demo(
    *, models: Models = DEFAULT_MODELS, report: Path = Path("reports/demo"), concurrency: Concurrency = None
) -> int:
    """Train Sarsa and Q-learning on CliffWalking and A2C on CartPole, serve them, and evaluate them over gRPC.

    Parameters
    ----------
    report
        The folder for the page of curves, maps and animations.
    """
    with needs("all"):
        import actserve_server.process.serving  # noqa: F401, so that a missing extra is found before the training
        from actserve_cli.commands.evaluate import evaluate
        from actserve_cli.env_training import train

    with _server(models) as address_when_ready:
        for name, (algorithm, env) in POLICIES.items():
            if status := train(
                algorithm, env, name=name, models=models, if_missing=True, promote=True, concurrency=concurrency
            ):
                return status
        address = address_when_ready()
        err.print(f"\nserving on {address}, and playing episodes against it\n")
        return evaluate(
            *POLICIES,
            connection=Connection(server=address),
            wait_for=models,
            report=report,
            concurrency=concurrency,
            curves_from=models,
        )


@contextlib.contextmanager
def _server(models: str) -> Iterator[Callable[[], str]]:
    """Starts `actserve serve` on a free loopback port, and yields a function that waits for its address.

    ACTSERVE_ variables are dropped: they are meant for a real server.
    """
    command = [
        sys.executable,
        "-P",
        "-m",
        "actserve_cli",
        "serve",
        f"--models={models}",
        "--address=127.0.0.1:0",
        "--drain=0",
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith("ACTSERVE_")}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):

        def address_when_ready() -> str:
            if not process.stdout or not (line := process.stdout.readline()):
                log.seek(0)
                raise ActserveError(f"the server did not start: {log.read().strip()}")
            return line.split()[-1]

        try:
            yield address_when_ready
        finally:
            process.terminate()

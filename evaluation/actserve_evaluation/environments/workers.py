"""Instances in worker processes, which all take their calls at once."""

import contextlib
import multiprocessing
import os
import pickle
import secrets
import signal
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import gymnasium

from actserve_evaluation.environments.generators import reseed_global_generators
from actserve_evaluation.environments.hosts import Call, Host
from actserve_evaluation.environments.instance import EnvFailed, EnvRecipe, Instance
from actserve_evaluation.environments.user_code import running_user_code
from actserve_policy.errors import ActserveError

_POLL_SECONDS = 0.1
_CLOSING_SECONDS = 3
_LARGE_LIBRARIES = "torch", "pandas", "scipy.stats", "matplotlib.pyplot"
"""If the environment may need one, it is imported once for all workers. These are safe to fork after an import."""
_OPENING_ALLOWANCE = 10
"""The time-out is multiplied by this while instances open, since many workers start at once."""


class Workers:
    """Slot i lives in worker i modulo `count`. A worker starts with the first call for it."""

    def __init__(
        self, recipe: EnvRecipe, count: int, timeout: float, on_wait: Callable[[], None], here: Host | None = None
    ) -> None:
        """`on_wait` is called ten times a second while a worker has not answered, and may raise to give up.

        `here` takes the place of worker 0, so that this process works while it waits.
        """
        self._here = here
        self._name = recipe.maker.id
        self._count = count
        self._timeout = timeout
        self._on_wait = on_wait
        # The program may have registered the id itself, and a worker does not run the program.
        source = recipe.maker.source
        spec = gymnasium.registry.get(source) if isinstance(source, str) else None
        with running_user_code(f"sending {self._name} to a worker process"):
            self._setup: bytes = cloudpickle.dumps((recipe, spec))
        self._workers: dict[int, _EnvProcess] = {}
        self._open: set[int] = set()

    def run(self, calls: Sequence[Call]) -> list[Any]:
        shares: dict[int, list[Call]] = {}
        for call in calls:
            shares.setdefault(call[0] % self._count, []).append(call)
        own_share = [] if self._here is None else shares.pop(0, [])
        for number, share in shares.items():
            if number not in self._workers:
                self._workers[number] = _EnvProcess(f"worker {number} of {self._name}", self._setup)
            # A worker answers all its calls together, but only one of them is expected to be unusually slow.
            slowest = 1 if self._open.issuperset(call[0] for call in share) else _OPENING_ALLOWANCE
            allowance = slowest + (len(share) - 1) / 20
            self._workers[number].send(share, self._timeout * allowance, self._on_wait)
        results = {} if self._here is None else {0: iter(self._here.run(own_share))}
        results |= {number: iter(self._workers[number].receive(self._on_wait)) for number in shares}
        self._open.update(call[0] for call in calls)
        return [next(results[call[0] % self._count]) for call in calls]

    def close(self) -> None:
        workers = list(self._workers.values())
        self._workers = {}
        self._open = set()
        for worker in workers:
            worker.hang_up()
        began = time.monotonic()
        for worker in workers:  # a simulator may be slow to shut down, but a call that was given up on may never end
            worker.end(began + (_CLOSING_SECONDS if worker.busy else self._timeout))
        if self._here is not None:
            self._here.close()


def prepare() -> Any:
    """Starts the fork server in the background, and gives its `multiprocessing` context.

    A plain fork would inherit gRPC's and numba's threads. A fork server has none, and starts a worker in milliseconds.
    """
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload([__name__, *(name for name in _LARGE_LIBRARIES if name in sys.modules)])
    with _main_hidden(), running_user_code("starting worker processes"):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


class _EnvProcess:
    def __init__(self, name: str, setup: bytes) -> None:
        context = prepare()
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, setup, dict(os.environ)), daemon=True)
        with theirs, _main_hidden(), running_user_code(f"starting {name}"):
            self._process.start()
        self._name = f"{name} (process {self._process.pid})"
        self._calls: Sequence[Call] = ()
        """The calls that it has not answered yet."""

    def send(self, calls: Sequence[Call], timeout: float, on_wait: Callable[[], None]) -> None:
        if self._calls:  # the caller gave up on these
            self.receive(on_wait)
        self._calls = calls
        self._timeout = timeout
        with contextlib.suppress(OSError):  # `receive` reports a death
            self._connection.send(calls)

    def receive(self, on_wait: Callable[[], None]) -> list[Any]:
        polls = 0  # counted, not timed, so that a machine which slept does not look like a hang
        try:
            while not self._connection.poll(_POLL_SECONDS):
                on_wait()
                if not self._process.is_alive():
                    raise EOFError
                if (polls := polls + 1) * _POLL_SECONDS > self._timeout:
                    self.end(0)
                    raise EnvFailed(
                        f"{self._name} gave no answer to {self._pending_names()} for {self._timeout:.3g} s, and was"
                        ' killed. If a call can take that long, give the seconds in its metadata["step_timeout"]'
                    )
            answer: list[Any] | ActserveError = self._connection.recv()
        except (EOFError, OSError):
            self.end(time.monotonic() + 1)
            status = self._process.exitcode
            cause = f"by {signal.Signals(-status).name}" if status and status < 0 else f"with status {status}"
            raise EnvFailed(f"{self._name} died in {self._pending_names()}, {cause}") from None
        self._calls = ()
        if isinstance(answer, ActserveError):
            raise answer
        return answer

    def _pending_names(self) -> str:
        return " or ".join(sorted({function.__name__ for _, function, _ in self._calls}))

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def hang_up(self) -> None:
        self._connection.close()

    def end(self, deadline: float) -> None:
        self._process.join(max(0, deadline - time.monotonic()))
        if self._process.is_alive() or self._process.exitcode:
            _kill_group(self._process.pid)
            self._process.kill()
            self._process.join()


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Otherwise each worker would run the user's script again, which need not have a `__main__` guard."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _kill_group(pid: int) -> None:
    """Ends a worker together with any simulator that it started."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def _serve(connection: Connection, setup: bytes, variables: dict[str, str]) -> None:
    _prepare_process(variables)
    host = None
    with contextlib.suppress(EOFError, OSError):  # the pool has closed
        while True:
            calls = connection.recv()
            try:
                with running_user_code("a worker process"):
                    host = _host(setup) if host is None else host
                    answer = pickle.dumps([_answer(host, *call) for call in calls], 5)
            except ActserveError as error:
                answer = pickle.dumps(error)
            connection.send_bytes(answer)
    if host is not None:
        with contextlib.suppress(ActserveError):
            host.close()


def _prepare_process(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)  # the fork server's date from when it started
    os.dup2(2, 1)  # what an environment prints stays out of a command's results
    multiprocessing.current_process().daemon = False  # an environment may start processes of its own
    reseed_global_generators(secrets.randbits(63))  # every fork has the same states
    # Ctrl-C is for the main process, which then ends its workers in good order.
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    else:
        os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        time.sleep(_CLOSING_SECONDS)  # unless it hangs, the main thread closes the instances meanwhile
        _kill_group(os.getpid())
        os._exit(1)


def _host(setup: bytes) -> Host:
    recipe, spec = cloudpickle.loads(setup)
    if spec is not None:
        gymnasium.registry[spec.id] = spec
    return Host(recipe)


def _answer(host: Host, slot: int, function: Callable[[Instance, Any], Any], argument: Any) -> Any:
    instance = host[slot]
    if function is Instance.reset:  # so an environment that draws from a global generator repeats its episodes too
        reseed_global_generators(argument)
    return function(instance, argument)

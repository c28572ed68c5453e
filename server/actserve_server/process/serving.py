"""Runs a server: one worker in this process, or several supervised ones."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import uvloop

from actserve_policy.errors import InvalidInput
from actserve_policy.store import Store
from actserve_policy.store.poller import Poller
from actserve_server.metrics.totals import Totals
from actserve_server.process.addresses import Address, claimed
from actserve_server.process.ending import vital, watch_threads
from actserve_server.process.metrics_port import exposed
from actserve_server.process.supervisor import Supervisor
from actserve_server.process.worker import Worker, WorkerConfig, polled
from actserve_server.protocols.security import Tokens, check_tls_files
from actserve_server.recording.upkeep import start_upkeep
from actserve_server.settings import Settings

REPORT_SECONDS = 0.5

logger = logging.getLogger(__name__)


def serve(settings: Settings, on_listening: Callable[[Address], None], set_up_logs: Callable[[], None]) -> None:
    """Ends the process after SIGTERM or SIGINT. `set_up_logs` runs in each new one, so it must be picklable."""
    watch_threads()
    Tokens(settings.token_file)  # a bad file is one message from here, rather than one from each worker
    check_tls_files(settings)
    if settings.decisions:
        start_upkeep(settings.decisions, settings)
    with contextlib.ExitStack() as stack:

        def claim(text: str | None, option: str, shared: bool) -> Address | None:
            return None if text is None else stack.enter_context(claimed(text, option, shared=shared))

        shared = settings.workers > 1
        address = stack.enter_context(claimed(settings.address, "--address", shared=shared))
        config = WorkerConfig(settings, address, claim(settings.http_address, "--http-address", shared))
        metrics_address = claim(settings.metrics_address, "--metrics-address", False)
        addresses = {"grpc": address, "http": config.http_address, "metrics": metrics_address}
        listening = {name: str(place) for name, place in addresses.items() if place}
        if len(set(listening.values())) < len(listening):
            raise InvalidInput("--address, --http-address and --metrics-address each need a port of their own")

        def announce() -> None:
            logger.info("listening", extra=listening | {"workers": settings.workers})
            on_listening(address)

        uvloop.run(_serve(config, metrics_address, announce, set_up_logs))


async def _serve(
    config: WorkerConfig, metrics_address: Address | None, announce: Callable[[], None], set_up_logs: Callable[[], None]
) -> None:
    loop = asyncio.get_running_loop()
    snapshots = polled(Poller(Store(config.settings.models)))
    server = Supervisor(config, snapshots, set_up_logs) if config.settings.workers > 1 else Worker(config, snapshots)
    totals = Totals()
    gathering = asyncio.Lock()

    async def gather() -> None:
        async with gathering:
            totals.update(await server.reports())

    async def gather_often() -> None:
        """So that counts do not pile up in a worker, and few are lost if it is killed."""
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            await gather()

    def refresh() -> None:
        asyncio.run_coroutine_threadsafe(gather(), loop).result(timeout=2.5)

    reporting = vital(gather_often())
    with exposed(metrics_address, totals, refresh) if metrics_address else contextlib.nullcontext():
        await server.run(announce)
    reporting.cancel()

"""The application as another ASGI server takes it: made on that server's event loop, at the first request."""

import asyncio
import functools
import os

from actserve_policy import Store
from actserve_policy.store.poller import Poller
from actserve_server.process.worker import Worker, WorkerConfig, polled
from actserve_server.settings import Settings


async def _load():
    settings = Settings(models=os.environ["MODELS"], max_message_mib=1, max_streams=4)
    worker = Worker(WorkerConfig(settings, None, None), polled(Poller(Store(settings.models))))
    await worker.load()
    return worker.app


@functools.cache
def _loading():
    return asyncio.ensure_future(_load())


async def app(scope, receive, send):
    await (await _loading())(scope, receive, send)

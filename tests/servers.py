"""Starts `actserve serve` as a process of its own, on free ports of the loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.commands import ACTSERVE, environment

ANY_PORT = "127.0.0.1:0"
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    """`with Server(models) as server:` gives `server.address`, and stops the process afterwards."""

    def __init__(self, models, *options, address=ANY_PORT, drain=0, env=None, prefix=()):
        self._arguments = ["serve", "--models", models, "--drain", drain, *options]
        self._prefix = prefix
        self._env = environment(**(env or {}))
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        self.address = address
        self.start()

    def start(self):
        """Returns once the server listens. After a stop, it listens on the same port again."""
        command = [*self._prefix, *ACTSERVE, *map(str, self._arguments), "--address", self.address]
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(command, env=self._env, stdout=subprocess.PIPE, stderr=log, text=True)
        with self.process.stdout as stdout:
            line = stdout.readline()
        assert line.startswith("serving on "), line + self.log()
        self.address = line.split()[-1]
        listening = self.events("listening")[-1]
        self.http_address = listening.get("http")
        self.metrics_address = listening.get("metrics")

    def stop(self, number=signal.SIGTERM):
        """The exit status."""
        self.process.send_signal(number)
        return self.process.wait(60)

    def kill(self):
        self.stop(signal.SIGKILL)

    def log(self):
        return self._log.read_text()

    def events(self, event):
        records = (json.loads(line) for line in self.log().splitlines() if line.startswith("{") and line.endswith("}"))
        return [record for record in records if record["event"] == event]

    def samples(self):
        """Needs the option --metrics-address."""
        with HTTP.open(f"http://{self.metrics_address}/metrics", timeout=30) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        """The sum over the series that have these labels."""
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return sum(s.value for s in self.samples() if s.name == f"actserve_{name}" and wanted <= s.labels.items())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self._folder:
            try:
                self.stop()
            finally:
                self.process.kill()


def wait_until(condition, seconds=30):
    """The condition's first true value. The limit only ends a hang: it is no measure of speed."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def http(server, path, body=None, headers=None, tls=None):
    """The status and the JSON of a GET or, with a body, a POST. Needs the option --http-address."""
    address = server.http_address
    with contextlib.closing(HTTPSConnection(address, context=tls) if tls else HTTPConnection(address)) as connection:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        reply = connection.getresponse()
        return reply.status, json.load(reply) if reply.headers.get_content_subtype() == "json" else None


def free_address():
    """For a program that cannot pick a port itself."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def running(command, **options):
    process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def resident_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def peak_mib(pid):
    """The most that a process has had resident."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

"""`docker compose up` without an engine: the file's own commands, in its order, each under a container's limits."""

import collections
import contextlib
import functools
import graphlib
import json
import os
import subprocess

from actserve_client import Client
from tests.commands import ROOT, environment
from tests.deploy.container import contained, require_root, this_machine
from tests.programs import program
from tests.servers import free_address, wait_until


def config(*files, profiles=(), **variables):
    """The services, as Compose itself reads them."""
    options = [f"--file={file}" for file in ("docker-compose.yml", *files)] + [f"--profile={p}" for p in profiles]
    command = [program("docker-compose"), *options, "config", "--format=json"]
    text = subprocess.check_output(command, cwd=ROOT, env=environment(**variables), text=True)
    return json.loads(text.replace("$$", "$"))["services"]


def start_order(services, *names):
    """These services, or all, after whatever they depend on, however indirectly."""
    needs = {}
    waiting = list(names or services)
    while waiting:
        name = waiting.pop()
        needs[name] = services[name].get("depends_on", {})  # Compose adds those that links and the like imply
        waiting += needs[name]
    return list(graphlib.TopologicalSorter(needs).static_order())


def tls_variables(folder):
    """What makes a server demand mutual TLS, with a new certificate in this folder."""
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=server -keyout .key -out .crt"
    subprocess.run([program("openssl"), *request.split()], cwd=folder, check=True, capture_output=True)
    (folder / ".key").chmod(0o644)
    files = {"CERT": ".crt", "KEY": ".key", "CLIENT_CA": ".crt"}
    return {f"ACTSERVE_TLS_{option}": str(folder / file) for option, file in files.items()}


def check_the_log(project):
    """The server logs a call to the store's policy "walker", and the two other images read it."""
    with project.up(only=["log-owner", "server"]), Client(project.address) as client:
        client.policy("walker").predict(36)
    for name in ("trainer", "eval"):
        done = project.run(name, ["decisions", "walker", "--decisions", "/decisions", "--json"])
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)["observation"] == 36


class Project:
    """There is one network here, so each port of a service becomes a free one on the loopback."""

    def __init__(self, services, volumes, images=None):
        require_root()
        self.services = services
        self._volumes = volumes
        self._images = images or {target: this_machine(target) for target in ("trainer", "server", "client")}
        self.address = free_address()
        self.metrics_addresses = collections.defaultdict(free_address)
        """By service."""
        self._addresses = {"0.0.0.0:50051": self.address, "server:50051": self.address, "0.0.0.0:50080": "127.0.0.1:0"}
        self._addresses["127.0.0.1/50051"] = self.address.replace(":", "/")

    def run(self, name, arguments=None):
        return subprocess.run(self._command(name, arguments), capture_output=True, text=True)

    def is_healthy(self, name):
        form, *check = self.services[name]["healthcheck"]["test"]
        assert form == "CMD"
        return subprocess.run(self._command(name, check, entrypoint=[]), capture_output=True).returncode == 0

    def start(self, name, **options):
        return subprocess.Popen(self._command(name), stdout=subprocess.PIPE, text=True, **options)

    @contextlib.contextmanager
    def running(self, name, **options):
        with self.start(name, **options) as process:
            try:
                yield process
            finally:
                process.terminate()
                process.communicate()

    @contextlib.contextmanager
    def serving(self, name, **options):
        with self.running(name, **options) as process:
            assert process.stdout.readline().startswith("serving on")
            yield process

    @contextlib.contextmanager
    def up(self, *names, only=None):
        """Starts these services, or all, with what they depend on. `only` names some to start as they are.

        Gives what each one-off service printed, while the server is still up.
        """
        printed = {}
        with contextlib.ExitStack() as stack:
            for name in only or start_order(self.services, *names):
                if not only:
                    self._wait_for_dependencies(name, printed)
                if "healthcheck" in self.services[name]:
                    stack.enter_context(self.serving(name))
                elif self.services[name].get("deploy", {}).get("replicas") != 0:
                    done = self.run(name)
                    assert done.returncode == 0, done.stdout + done.stderr
                    printed[name] = done.stdout
            yield printed

    def run_with_dependencies(self, name, arguments=None):
        """`docker compose run`."""
        with self.up(*self.services[name]["depends_on"]) as printed:
            self._wait_for_dependencies(name, printed)
            return self.run(name, arguments)

    def _wait_for_dependencies(self, name, finished):
        for needed, how in self.services[name].get("depends_on", {}).items():
            assert (needed in finished) == (how["condition"] == "service_completed_successfully")
            if how["condition"] == "service_healthy":
                wait_until(functools.partial(self.is_healthy, needed))

    def _command(self, name, arguments=None, entrypoint=None):
        service = self.services[name]
        assert (service["read_only"], service["tmpfs"][0], service["cap_drop"]) == (True, "/tmp", ["ALL"])
        image = self._images[service["build"]["target"]]
        start = (service.get("entrypoint") or image.entrypoint) if entrypoint is None else entrypoint
        given = service.get("environment", {})
        return contained(
            [*start, *(self._local(name, text) for text in arguments or service["command"])],
            image,
            self._volumes / "root",
            user=service["user"],
            mounts={m["target"]: (self._source(m), "ro" if m.get("read_only") else "rw") for m in service["volumes"]},
            variables={key: self._local(name, value) for key, value in given.items() if value is not None},
            tmpfs=service["tmpfs"],
            capabilities=service.get("cap_add", ()),
        )

    def _source(self, mount):
        """Docker creates what is missing: a folder of the host for root, and a volume for the image's user."""
        path = self._volumes / mount["source"]  # a bind mount's source is absolute
        if not path.exists():
            path.mkdir()
            if mount["type"] == "volume":
                os.chown(path, 10001, 10001)
        return path

    def _local(self, name, text):
        metrics = self.metrics_addresses[name]
        own = {"0.0.0.0:9090": metrics, "127.0.0.1/9090": metrics.replace(":", "/")}
        for inside, here in (self._addresses | own).items():
            text = text.replace(inside, here)
        return text

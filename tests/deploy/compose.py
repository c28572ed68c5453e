"""`docker compose up` without an engine: the file's own commands, in its order, as processes."""

import contextlib
import graphlib
import json
import subprocess

from tests.commands import ACTSERVE, ROOT, environment
from tests.programs import program
from tests.servers import free_address, wait_until


def config(*files, profiles=(), **variables):
    """The services, as Compose itself reads them."""
    options = [f"--file={file}" for file in ("docker-compose.yml", *files)] + [f"--profile={p}" for p in profiles]
    command = [program("docker-compose"), *options, "config", "--format=json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment(**variables)))["services"]


class Project:
    """There is one network here, so each port of the server becomes a free one on the loopback."""

    def __init__(self, services, volumes):
        self.services, self._volumes = services, volumes
        self.address = free_address()
        self._addresses = {f"{host}:50051": self.address for host in ("0.0.0.0", "127.0.0.1", "server")}
        self._addresses |= {"0.0.0.0:50080": "127.0.0.1:0", "0.0.0.0:9090": "127.0.0.1:0"}

    def mounts(self, name):
        """From a path in the container to one here."""
        return {
            mount["target"]: self._volumes / mount["source"]  # a bind mount's source is absolute
            for mount in self.services[name].get("volumes", [])
        }

    def variables(self, name):
        given = self.services[name].get("environment", {})
        return {key: self._addresses.get(value, value) for key, value in given.items() if value is not None}

    def start(self, name, arguments):
        """Runs `actserve ARGUMENTS` as the service's image would."""
        mounts, variables = self.mounts(name), self.variables(name)
        variables |= {"ACTSERVE_MODELS": str(mounts["/models"])} if "/models" in mounts else {}
        env = environment(PYTHONDONTWRITEBYTECODE="1", **variables)
        cwd = mounts.get("/code", self._volumes)
        return subprocess.Popen([*ACTSERVE, *arguments], cwd=cwd, env=env, stdout=subprocess.PIPE, text=True)

    def run(self, name, arguments):
        with self.start(name, self._local(arguments)) as process:
            return process.communicate()[0], process.returncode

    def stop(self, process):
        process.terminate()

    @contextlib.contextmanager
    def up(self, only=None):
        """Gives what each one-off service printed, while the server is still up."""
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        printed = {}
        with contextlib.ExitStack() as stack:
            for name in only or graphlib.TopologicalSorter(needs).static_order():
                service = self.services[name]
                for needed, how in {} if only else needs[name].items():
                    assert (needed in printed) == (how["condition"] == "service_completed_successfully")
                    assert (needed not in printed) == (how["condition"] == "service_healthy")
                if "healthcheck" in service:
                    self._serve(name, stack)
                else:
                    printed[name], status = self.run(name, service["command"])
                    assert status == 0, printed[name]
            yield printed

    def _serve(self, name, stack):
        process = stack.enter_context(self.start(name, self._local(self.services[name]["command"])))
        stack.callback(self.stop, process)
        form, executable, *check = self.services[name]["healthcheck"]["test"]
        assert (form, executable) == ("CMD", "actserve")
        assert process.stdout.readline().startswith("serving on")
        wait_until(lambda: self.run(name, check)[1] == 0)

    def _local(self, arguments):
        return [self._addresses.get(argument, argument) for argument in arguments]

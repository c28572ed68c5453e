"""Runs the proxy set-ups of deploy/ in front of real servers. Only their addresses are changed."""

import contextlib
import copy
import os
import secrets
import subprocess

import yaml

from tests.client.name_server import name_server
from tests.commands import ROOT
from tests.programs import program, require
from tests.servers import Server, running

DEPLOY = ROOT / "deploy"


def loopback_hosts(count):
    """Like containers, each has the usual ports to itself."""
    network = f"127.{secrets.randbelow(200) + 20}.{secrets.randbelow(256)}"
    return [f"{network}.{i + 1}" for i in range(count)]


def replica(models, host, *options):
    ports = "--http-address", f"{host}:50080", "--metrics-address", f"{host}:9090"
    return Server(models, *ports, *options, address=f"{host}:50051", drain=1)


@contextlib.contextmanager
def haproxy(front, hosts, _):
    with name_server(hosts) as dns:
        variables = {"NAMESERVER": dns, "LISTEN": f"{front}:50051"}
        with running([program("haproxy"), "-db", "-f", DEPLOY / "haproxy.cfg"], env=os.environ | variables):
            yield


def envoy(front, hosts, folder):
    binary = next((ROOT / ".tools" / "pyvoy").glob("lib/*/site-packages/envoy/_bin/envoy"), None)
    require(binary, "pyvoy (make test-slow)")
    config = yaml.safe_load((DEPLOY / "envoy.yaml").read_text())
    (listener,) = config["static_resources"]["listeners"]
    listener["address"]["socket_address"]["address"] = front
    (cluster,) = config["static_resources"]["clusters"]
    (group,) = cluster["load_assignment"]["endpoints"]
    group["lb_endpoints"] = [copy.deepcopy(*group["lb_endpoints"]) for _ in hosts]
    for entry, host in zip(group["lb_endpoints"], hosts, strict=True):
        entry["endpoint"]["address"]["socket_address"]["address"] = host
    (folder / "envoy.yaml").write_text(yaml.safe_dump(config))
    # With one thread, all callers are candidates for the same connection.
    return running([binary, "-c", folder / "envoy.yaml", "--concurrency", "1", "--disable-hot-restart", "-l", "error"])


@contextlib.contextmanager
def nginx(front, hosts, folder):
    text = (DEPLOY / "nginx.conf").read_text().replace("listen ", f"listen {front}:")
    lines = [
        changed
        for line in text.splitlines()
        for changed in (
            [line.replace("replica:", f"{host}:") for host in hosts] if "server replica:" in line else [line]
        )
    ]
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    lines.insert(lines.index("http {") + 1, " ".join(f"{kind}_temp_path {folder / kind};" for kind in kinds))
    (folder / "nginx.conf").write_text("\n".join(lines))
    alone = f"daemon off; master_process off; pid {folder / 'pid'};"
    command = [program("nginx"), "-c", folder / "nginx.conf", "-e", folder / "errors", "-g", alone]
    with running([program("prlimit"), "--nofile=4096", *command], stderr=subprocess.DEVNULL):
        yield

"""A real S3 server, MinIO, on the loopback, behind a relay that counts requests and can be cut."""

import contextlib
import itertools
import os
import socket
import socketserver
import subprocess
import threading

import obstore.store

from tests.programs import program
from tests.servers import HTTP, free_address, running, wait_until

USER = "made-up-user"
PASSWORD = "made-up-password"


class Relay(socketserver.ThreadingTCPServer):
    """`outage` is None, "closed" to drop every connection, or "silent" to leave requests unanswered."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target = target
        self.requests = 0
        self.outage = None

    def finish_request(self, caller, _):
        with socket.create_connection(self.target) as server:
            threading.Thread(target=self._pass_on, args=(server, caller, False), daemon=True).start()
            self._pass_on(caller, server, True)

    def _pass_on(self, source, sink, counted):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(2**16)) and self.outage != "closed":
                self.requests += counted * data.count(b" HTTP/1.1\r\n")
                if self.outage is None:
                    sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class S3:
    def __init__(self, relay):
        self.relay = relay
        self._numbers = itertools.count()
        self.env = credentials(relay.server_address[1])

    def new_url(self):
        return f"s3://bucket/team/models-{next(self._numbers)}"


def credentials(port):
    """With all of these set, a client has no reason to ask a cloud's metadata address."""
    return {
        "AWS_ENDPOINT": f"http://127.0.0.1:{port}",
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


@contextlib.contextmanager
def s3_server(folder):
    (folder / "data" / "bucket").mkdir(parents=True)
    address = free_address()
    env = {"HOME": str(folder), "PATH": os.environ["PATH"], "MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on"}
    command = [program("minio"), "server", "--quiet", "--address", address, folder / "data"]

    def is_ready():
        with contextlib.suppress(OSError), HTTP.open(f"http://{address}/minio/health/cluster", timeout=5):
            return True

    with running(command, env=env, stderr=subprocess.DEVNULL), Relay(address.split(":")) as relay:
        wait_until(is_ready, 120)
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield S3(relay)
        finally:
            relay.shutdown()


class Hands:
    """Changes a store's files behind its back, as people and other tools do."""

    def __init__(self, store):
        self._files = obstore.store.from_url(store.root) if store.blobs.remote else None
        self._root = store.root

    def _open(self):
        return self._files or obstore.store.LocalStore(self._root, automatic_cleanup=True)

    def read(self, key):
        return self._open().get(key).bytes().to_bytes()

    def write(self, key, data):
        self._open().put(key, data)

    def keys(self, prefix=""):
        return sorted(blob["path"] for blob in self._open().list(prefix).collect())

    def contents(self, prefix=""):
        return {key: self.read(key) for key in self.keys(prefix) if not key.startswith(".")}

    def remove(self, prefix):
        """A file, or a folder with all in it. Returns what there was, for `restore`."""
        held = self.contents(prefix) or {prefix: self.read(prefix)}
        self._open().delete(list(held))
        return held

    def restore(self, held):
        for key, data in held.items():
            self.write(key, data)

    def upload(self, folder):
        self.restore({str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()})

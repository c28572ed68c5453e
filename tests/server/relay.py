"""A loopback relay that makes a server seem far away."""

import contextlib
import queue
import socket
import threading
import time


@contextlib.contextmanager
def relay(address, round_trip):
    """Gives its own address. Each piece of data takes half of `round_trip` seconds, at any bandwidth."""
    host, port = address.split(":")

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near, _ = listener.accept()
                far = socket.create_connection((host, int(port)))
                for source, sink in ((near, far), (far, near)):
                    sockets.enter_context(source).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    underway = queue.SimpleQueue()
                    threading.Thread(target=_take, args=(source, underway, round_trip / 2), daemon=True).start()
                    threading.Thread(target=_give, args=(sink, underway), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as sockets:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def _take(source, underway, delay):
    with contextlib.suppress(OSError):
        while data := source.recv(2**20):
            underway.put((time.monotonic() + delay, data))
    underway.put(None)


def _give(sink, underway):
    with contextlib.suppress(OSError):
        for due, data in iter(underway.get, None):
            time.sleep(max(0, due - time.monotonic()))
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)

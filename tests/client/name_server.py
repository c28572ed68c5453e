"""A DNS server on the loopback that gives every name the same addresses, as Docker's does for a service."""

import contextlib
import socket
import socketserver
import struct
import threading

TYPE_A = b"\0\1"


@contextlib.contextmanager
def name_server(hosts):
    """Gives its own address. `hosts` may change while it runs."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            query, connection = self.request
            question = query[12 : query.index(b"\0", 12) + 5]
            found = list(hosts) if question[-4:-2] == TYPE_A else []
            header = query[:2] + struct.pack("!5H", 0x8180, 1, len(found), 0, 0)
            answers = (struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(host) for host in found)
            connection.sendto(header + question + b"".join(answers), self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()

"""An HTTP proxy to the tests' MinIO, which fails as S3 may, and adds up what S3 would charge."""

import contextlib
import http.client
import http.server
import threading
from collections import Counter

from tests.buckets import credentials

DOLLARS_PER_REQUEST = {"LIST": 5e-6, "PUT": 5e-6, "POST": 5e-6, "GET": 4e-7, "HEAD": 4e-7, "DELETE": 0}
"""S3 Standard's list prices in us-east-1."""
_ERRORS = {
    "throttle": (503, "SlowDown"),
    "conflict": (409, "ConditionalRequestConflict"),
    "error": (500, "InternalError"),
    "error after": (500, "InternalError"),
}
FAULTS = *_ERRORS, "lose request", "lose reply"


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        method = "LIST" if "list-type=2" in self.path else self.command
        proxy.requests[method] += 1
        fault = proxy.fault(method, self.path)
        if fault in (None, "lose reply", "error after"):
            with contextlib.closing(http.client.HTTPConnection(*proxy.target)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                reply = server.getresponse()
                status = reply.status
                headers = dict(reply.getheaders())
                body = reply.read()
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            headers = {}
            body = f"<Error><Code>{code}</Code></Error>".encode()
        elif fault:
            self.close_connection = True
            return
        elif method == "LIST":
            body = proxy.listing(self.path, body)
        if self.command == "HEAD" and not fault:
            body = b""
        else:
            headers["Content-Length"] = len(body)
        headers.pop("Transfer-Encoding", None)
        proxy.bytes += len(body)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command != "HEAD" else b"")

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


class BucketProxy(http.server.ThreadingHTTPServer):
    """`fault(method, path)` gives None or one of `FAULTS`. `listing(path, xml)` may change a listing."""

    request_queue_size = 128

    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = s3.relay.target[0], int(s3.relay.target[1])
        self.env = credentials(self.server_port)
        self.fault = lambda method, path: None
        self.listing = lambda path, xml: xml
        self.requests = Counter()
        self.bytes = 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A caller has gone."""

    def dollars(self):
        return sum(DOLLARS_PER_REQUEST[method] * count for method, count in self.requests.items())

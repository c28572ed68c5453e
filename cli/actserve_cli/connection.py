"""The options of every command that calls a server."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from cyclopts import Parameter

from actserve_cli.options import DEFAULT_ADDRESS

if TYPE_CHECKING:
    from actserve_client import Client

HOW_TO_TRAIN = "`actserve train` makes a policy, and so does `docker compose up`"


@Parameter(name="*", group="Server")
@dataclass(frozen=True, kw_only=True)
class Connection:
    server: str | None = None
    """HOST:PORT, several with commas between, or any gRPC target. Default for eval and health: 127.0.0.1:50051."""
    timeout: float = 10
    """Seconds that one call may take, with its retries."""
    tls: bool = False
    """Use TLS, trusting the usual public authorities. The next four options imply it."""
    tls_ca: Path | None = None
    """The authority that signed the server's certificate, in PEM."""
    tls_server_name: str | None = None
    """The name in the server's certificate, if that is not the one in --server."""
    client_cert: Path | None = None
    """This client's certificate, for mutual TLS."""
    client_key: Path | None = None
    """The private key of --client-cert."""
    token_file: Path | None = None
    """A file of bearer tokens, of which the first is used. ACTSERVE_TOKEN can hold one instead."""
    plaintext: bool = False
    """Send the token to another machine even without TLS."""

    @property
    def target(self) -> str:
        return self.server or DEFAULT_ADDRESS

    def _client(self, with_token: bool) -> "Client":
        from actserve_client import Client, Tls
        from actserve_policy.tokens import read_tokens

        options = Tls(self.tls_ca, self.client_cert, self.client_key, self.tls_server_name)
        tls: Tls | bool | None = None
        if self.tls or options != Tls():
            tls = options
        elif self.plaintext:
            tls = False
        return Client(
            self.target,
            timeout=self.timeout,
            tls=tls,
            token=next(iter(read_tokens(self.token_file)), None) if with_token else None,
            evaluation=True,  # so that the decision log never counts a command's calls as real traffic
        )

    def connect(self, *, with_token: bool = True) -> "Client":
        """Raises at once if the server is not ready, where a call would retry until its deadline."""
        from actserve_client.errors import NOT_READY, Unavailable

        client = self._client(with_token)
        if not client.is_ready():
            raise Unavailable(f"the server at {self.target} {NOT_READY}. {HOW_TO_TRAIN}")
        return client


NO_CONNECTION = Connection()
"""The default of a command's `connection` parameter: no option was given."""

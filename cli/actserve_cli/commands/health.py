"""`actserve health`."""

from actserve_cli.connection import NO_CONNECTION, Connection


def health(*, connection: Connection = NO_CONNECTION) -> None:
    """Ask whether a server is ready: exit status 0 if it is, and 1 if it is not or cannot be reached."""
    from actserve_client.errors import NOT_READY, Unavailable

    with connection.client(with_token=False) as client:
        if not client.is_ready():
            raise Unavailable(f"the server at {connection.target} {NOT_READY}")
    print("SERVING")

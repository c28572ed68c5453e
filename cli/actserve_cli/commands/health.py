"""`actserve health`."""

from actserve_cli.connection import NO_CONNECTION, Connection


def health(*, connection: Connection = NO_CONNECTION) -> None:
    """Ask whether a server is ready: exit status 0 if it is, and 1 if it is not or cannot be reached."""
    connection.connect(with_token=False).close()
    print("SERVING")

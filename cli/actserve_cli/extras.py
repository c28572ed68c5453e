"""A command whose extra is not installed names the line that installs it."""

import contextlib
from collections.abc import Iterator

from actserve_policy.errors import ActserveError


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wraps the imports, or the work, that only an extra makes possible."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ActserveError(
            f"{error.name} is not installed. This command needs the {extra} extra:"
            f' in a clone of actserve, run pip install ".[{extra}]"'
        ) from None

from tests.server.conftest import (
    catalogue_client,
    catalogue_server,
    catalogue_store,
    logging_client,
    logging_server,
    store,
)

__all__ = ["catalogue_client", "catalogue_server", "catalogue_store", "logging_client", "logging_server", "store"]

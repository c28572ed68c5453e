import grpc
import pytest

from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client import Client
from actserve_policy import Store
from tests.server import catalogue
from tests.server.load import telltale_bundle
from tests.servers import ANY_PORT, Server


@pytest.fixture(scope="session")
def catalogue_store(tmp_path_factory):
    return catalogue.publish(tmp_path_factory.mktemp("catalogue"))


@pytest.fixture(scope="session")
def catalogue_server(catalogue_store):
    with Server(catalogue_store.root, "--http-address", ANY_PORT) as server:
        yield server
        assert '"level": "error"' not in server.log()


@pytest.fixture(scope="session")
def catalogue_client(catalogue_server):
    with Client(catalogue_server.address, timeout=60) as client:
        yield client


@pytest.fixture(scope="session")
def logging_server(tmp_path_factory):
    """Serves the catalogue from a `store` that tests may add names to, and keeps its decisions in `folder`."""
    root = tmp_path_factory.mktemp("logging")
    store = catalogue.publish(root / "models")
    ports = ("--http-address", ANY_PORT, "--metrics-address", ANY_PORT)
    with Server(store.root, "--decisions", root / "log", "--decisions-flush", 0.05, *ports) as server:
        server.store = store
        server.folder = root / "log"
        yield server
        assert '"level": "error"' not in server.log()


@pytest.fixture(scope="session")
def logging_client(logging_server):
    with Client(logging_server.address, timeout=60) as client:
        yield client


@pytest.fixture(scope="session")
def channel(catalogue_server):
    with grpc.insecure_channel(catalogue_server.address) as channel:
        yield channel


@pytest.fixture(scope="session")
def stub(channel):
    return PolicyServiceStub(channel)


@pytest.fixture
def store(tmp_path):
    """Has version 1 of the policy "p"."""
    store = Store(tmp_path / "models")
    store.publish("p", telltale_bundle(1))
    return store

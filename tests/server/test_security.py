"""TLS, mutual TLS and tokens, on every protocol."""

import contextlib
import shutil
import ssl
import subprocess

import grpc
import pytest

from actserve_client import Client, Tls, Unauthenticated, Unavailable
from tests.commands import actserve, actserve_process
from tests.programs import program
from tests.servers import ANY_PORT, Server, http, wait_until


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Self-signed certificates, each its own authority."""
    folder = tmp_path_factory.mktemp("pem")
    for name in ("server", "client", "stranger", "authority"):
        request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN={name}"
        files = f"-keyout {name}.key -out {name}.crt -addext subjectAltName=IP:127.0.0.1,DNS:{name}.test"
        if name in ("client", "stranger"):
            files += " -addext basicConstraints=critical,CA:FALSE"
        subprocess.run(
            [program("openssl"), *request.split(), *files.split()], cwd=folder, check=True, capture_output=True
        )
    return folder


def answers(address, **options):
    with Client(address, **options) as client:
        return client.is_ready() and client.policy("p").predict(0).action == 1


def test_tls(store, pem):
    with Server(store.root, "--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key") as server:
        assert answers(server.address, tls=Tls(pem / "server.crt"))
        assert answers(server.address, tls=Tls(pem / "server.crt", server_name="server.test"))
        for tls in (None, True, Tls(pem / "stranger.crt"), Tls(pem / "server.crt", server_name="other.test")):
            with pytest.raises(Unavailable, match="TLS"):
                answers(server.address, tls=tls)


def test_changed_files_are_read_again_on_both_ports_and_a_half_changed_pair_is_not(store, pem, tmp_path):
    def install(name, *suffixes):
        for suffix in suffixes:
            shutil.copy(pem / f"{name}.{suffix}", tmp_path / suffix)

    def shows(name):
        shown = ssl.get_server_certificate(tuple(server.http_address.split(":")))
        with contextlib.suppress(Unavailable):
            trusted = answers(server.address, tls=Tls(pem / f"{name}.crt"))
            return trusted and shown == (pem / f"{name}.crt").read_text()

    install("server", "crt", "key")
    files = "--tls-cert", tmp_path / "crt", "--tls-key", tmp_path / "key"
    with Server(store.root, *files, "--http-address", ANY_PORT) as server:
        install("authority", "crt")
        wait_until(lambda: server.events("connections cannot be renewed"))
        assert shows("server")
        install("authority", "key")
        wait_until(lambda: shows("authority"))


def test_mutual_tls_covers_http_too(store, pem):
    files = "--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key", "--tls-client-ca", pem / "client.crt"
    with Server(store.root, *files, "--http-address", ANY_PORT) as server:
        identity = "--client-cert", pem / "client.crt", "--client-key", pem / "client.key"
        actserve("health", "--server", server.address, "--tls-ca", pem / "server.crt", *identity)
        for identity in ((), (pem / "stranger.crt", pem / "stranger.key")):
            with pytest.raises(Unavailable):
                answers(server.address, tls=Tls(pem / "server.crt", *identity))
        context = ssl.create_default_context(cafile=pem / "server.crt")
        with pytest.raises((ssl.SSLError, ConnectionError)):
            http(server, "/v1/health", tls=context)
        context.load_cert_chain(pem / "client.crt", pem / "client.key")
        assert http(server, "/v1/health", tls=context) == (200, {"ready": True})


def test_an_authoritys_own_certificate_is_no_client_certificate(store, pem):
    files = "--tls-cert", pem / "server.crt", "--tls-key", pem / "server.key", "--tls-client-ca", pem / "authority.crt"
    with Server(store.root, *files) as server, pytest.raises(Unavailable):
        answers(server.address, tls=Tls(pem / "server.crt", pem / "authority.crt", pem / "authority.key"))


def test_a_key_that_does_not_fit_is_named(store, pem):
    files = "--tls-cert", pem / "server.crt", "--tls-key", pem / "client.key"
    done = actserve_process("serve", "--models", store.root, "--address", ANY_PORT, *files, status=2)
    assert "must be a PEM certificate and its unencrypted key" in done.stderr


def test_every_call_but_a_health_check_needs_a_token_and_none_is_logged(store, tmp_path):
    (tmp_path / "tokens").write_text("old-secret\nnew-secret\n")
    options = "--token-file", tmp_path / "tokens", "--http-address", ANY_PORT, "--metrics-address", ANY_PORT
    with Server(store.root, *options) as server, grpc.insecure_channel(server.address) as channel:
        assert answers(server.address, token="old-secret")
        with Client(server.address, token="new-secret") as client, client.policy("p").episode() as episode:
            assert episode.predict(0).action == 1
        for token in (None, "wrong-secret"):
            with pytest.raises(Unauthenticated, match="token"):
                answers(server.address, token=token)
        for path in (
            "actserve.v1.PolicyService/StreamActions",
            "actserve.v1.PolicyService/PredictActionBatch",
            "inference.GRPCInferenceService/ModelInfer",
            "inference.GRPCInferenceService/ModelMetadata",
            "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        ):
            assert channel.unary_unary(f"/{path}").future(b"").code() == grpc.StatusCode.UNAUTHENTICATED
        assert channel.unary_unary("/inference.GRPCInferenceService/ServerReady")(b"") == b"\x08\x01"
        assert http(server, "/v1/health")[0] == 200
        assert http(server, "/v1/policies")[0] == 401
        for token, status in (("new-secret", 200), ("wrong-secret", 401), ("wrong-secret\x01", 400)):
            headers = {"Authorization": f"Bearer {token}"}
            assert http(server, "/v1/policies/p/predict", {"observation": 0}, headers)[0] == status
        assert server.metric("calls_total", status="UNAUTHENTICATED") == 9
        assert "secret" not in server.log()


def test_a_token_from_the_environment_reaches_every_worker(store):
    with Server(store.root, "--workers", 2, env={"ACTSERVE_TOKEN": "secret"}) as server:
        assert "p " in actserve("list", "--server", server.address, env={"ACTSERVE_TOKEN": "secret"}).stdout
        assert "a token is needed" in actserve("list", "--server", server.address, status=1).stderr

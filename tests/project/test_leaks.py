"""What must not leave the machine, or reach a caller, under default settings."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from actserve_cli.connection import Connection
from actserve_cli.example_request import grpcurl_command
from actserve_client import Client
from actserve_policy import InvalidInput, Store
from actserve_policy.description import EnvSpec
from actserve_policy.tokens import read_tokens
from tests.bundles import network_bundle, table_bundle
from tests.commands import actserve, environment
from tests.programs import isolated
from tests.servers import ANY_PORT, Server, http


@pytest.mark.parametrize("first", ["actserve_policy", "actserve_trainer.importing.networks.onnx_files"])
def test_onnxruntime_writes_no_device_id(tmp_path, first):
    Store(tmp_path / "models").publish("p", network_bundle())
    (home := tmp_path / "home").mkdir()
    unset = "ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI"  # onnxruntime sends nothing from CI anyway
    env = {key: value for key, value in environment(HOME=str(home)).items() if key not in unset}
    script = f"import {first}, actserve_policy; actserve_policy.load('models/p').predict([0, 0, 0, 0])"
    subprocess.run([*isolated(), sys.executable, "-c", script], cwd=tmp_path, env=env, check=True)
    assert not list(home.rglob("*"))


@pytest.mark.parametrize("target", ["replica.test:50051", "unix-box.test:50051", "unix:50051", "dns:///unix:50051"])
def test_a_token_does_not_leave_the_machine_unencrypted(target):
    with pytest.raises(InvalidInput, match="unencrypted"):
        Client(target, token="secret")


@pytest.mark.parametrize("env", ["plant.py:make", "plant:Plant-v0", "Plant-v0"])
def test_callers_get_no_argument_of_a_users_own_environment(tmp_path, env):
    store = Store(tmp_path)
    lake = {"is_slippery": False}
    for name, env_id, kwargs in ("plant", env, {"password": "secret"}), ("lake", "FrozenLake-v1", lake):
        store.publish(name, table_bundle([[0, 1]], env=EnvSpec(id=env_id, kwargs=kwargs, max_episode_steps=5)))
    with Server(tmp_path, "--http-address", ANY_PORT) as server, Client(server.address) as client:
        assert [info.env.kwargs for info in client.list_policies()] == [lake, {"password": "<withheld>"}]
        assert client.describe("plant").info.env.kwargs == {"password": "<withheld>"}
        for path in "/v1/policies", "/v1/policies/plant":
            text = json.dumps(http(server, path)[1])
            assert ("password" in text, "secret" in text) == (True, False)
        done = actserve("eval", "plant", "--env", env, "--server", server.address, status=2)
    assert "give password in --env-kwargs" in done.stderr


@pytest.mark.parametrize(
    "data",
    [
        b"one\ntwo",
        b"\xef\xbb\xbfone\r\ntwo\r\n",
        b"\n one \n\ntwo\n\n",
        b"# team a\none\n#retired\n  # caf\xe9\x0cretired\ntwo",
        "one\r\ntwo\r\n".encode("utf-16"),
    ],
)
def test_a_token_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "tokens").write_bytes(data)
    assert read_tokens(tmp_path / "tokens") == ["one", "two"]
    example = grpcurl_command("{}", Connection(token_file=tmp_path / "tokens"))
    echoed = subprocess.check_output(["sh", "-c", example.replace("grpcurl", r"printf '%s\n'", 1)], text=True)
    assert "authorization: Bearer one" in echoed.splitlines()


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "no token"), (b"\n\n", "no token"), (b"#secret\n", "is a comment"), (b"one\nsecret # team b", "line 2 ")],
)
def test_a_file_with_no_usable_token_is_an_error_that_does_not_quote_it(tmp_path, data, cause):
    (tmp_path / "tokens").write_bytes(data)
    with pytest.raises(InvalidInput, match=cause) as caught:
        read_tokens(tmp_path / "tokens")
    assert "secret" not in str(caught.value).replace(str(tmp_path), "")


def test_an_endless_token_file_is_refused():
    with pytest.raises(InvalidInput, match="larger than the limit"):
        read_tokens(Path("/dev/zero"))

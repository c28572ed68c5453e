"""What only a bucket has: requests, credentials, and a network that fails."""

import http.server
import json
import threading
import time

import pytest

from actserve_client import Client
from actserve_policy import ActserveError, Store, Unreachable
from actserve_policy.store.poller import Poller
from tests.buckets import Hands, credentials
from tests.commands import actserve
from tests.server.load import Load, checked_version, telltale_bundle
from tests.servers import ANY_PORT, Server, wait_until
from tests.store.policies import choosing


class Careless(http.server.BaseHTTPRequestHandler):
    """An empty bucket that takes every write, whatever its condition."""

    def do_GET(self):
        listing = "list-type" in self.path
        self.reply(200 if listing else 404, b"<ListBucketResult></ListBucketResult>" if listing else b"")

    def do_PUT(self):
        self.server.written.append(self.path)
        self.do_DELETE()

    def do_DELETE(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        self.reply(200, b"")

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.reply(200, b"<DeleteResult><Deleted><Key>.conditional-writes</Key></Deleted></DeleteResult>")

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("ETag", '"0"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_a_server_that_ignores_conditional_writes_is_refused(s3, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Careless) as server:
        server.written = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT", credentials(server.server_port)["AWS_ENDPOINT"])
        with pytest.raises(ActserveError, match="does not honour conditional writes"):
            Store("s3://bucket").publish("demo", choosing(1))
        server.shutdown()
    assert set(server.written) == {"/bucket/.conditional-writes"}


def test_a_wrong_password_or_bucket_is_named_and_is_no_empty_store(s3, monkeypatch):
    with pytest.raises(Unreachable, match="NoSuchBucket"):
        Store("s3://no-such-bucket/models").names()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-password")
    with pytest.raises(Unreachable, match="SignatureDoesNotMatch") as caught:
        Store(s3.new_url()).publish("demo", choosing(1))
    assert "password" not in str(caught.value)


def test_a_poll_takes_a_few_requests_however_many_policies_there_are(s3):
    store = Store(s3.new_url())
    for number in range(40):
        store.publish(f"p{number}", choosing(1))
    poller = Poller(store)
    first = poller.poll()
    before = s3.relay.requests
    assert all(poller.poll() is first for _ in range(16))
    assert 16 <= s3.relay.requests - before <= 4 * 16
    store.promote("p9", store.publish("p9", choosing(2)))
    assert poller.poll().policies["p9"].release.live == 2


def test_workers_share_one_poll(s3):
    (store := Store(s3.new_url())).publish("p", telltale_bundle(1))
    with Server(store.root, "--workers", 3, "--metrics-address", ANY_PORT) as server:
        started = time.monotonic()
        before = s3.relay.requests
        wait_until(lambda: s3.relay.requests - before >= 8)
        assert time.monotonic() - started >= 2.5  # two requests a second; a busy machine only makes it longer
        store.promote("p", store.publish("p", telltale_bundle(2)))
        wait_until(lambda: server.metric("serving_workers", version=2, role="live") == 3)


@pytest.mark.parametrize(
    ("outage", "seconds"),
    [("closed", 0), *(pytest.param(outage, 60, marks=pytest.mark.slow) for outage in ("closed", "silent"))],
)
def test_with_the_bucket_gone_no_call_fails_and_a_later_promotion_is_followed(s3, outage, seconds):
    (store := Store(s3.new_url())).publish("p", telltale_bundle(1))

    def new_client():
        with Client(server.address, timeout=20) as client, client.policy("p").episode() as episode:
            return checked_version(episode.predict(0))

    with Server(store.root, "--metrics-address", ANY_PORT) as server, Load(new_client) as load:
        s3.relay.outage = outage
        end = time.monotonic() + seconds
        # A silent bucket is given up after two requests of 30 s each.
        wait_until(lambda: server.metric("store_unreachable") and server.events("the store cannot be read"), 90)
        answered = len(load.results[0])
        wait_until(lambda: time.monotonic() > end and len(load.results[0]) > answered + 20, 120)
        assert server.metric("ready_workers") == len(server.events("the store cannot be read")) == 1
        s3.relay.outage = None
        store.promote("p", store.publish("p", telltale_bundle(2)))
        wait_until(lambda: load.results[0][-1] == 2, 60)
        wait_until(lambda: not server.metric("store_unreachable"))
    assert load.results[0] == sorted(load.results[0])


def test_the_commands_work_on_a_bucket_and_keep_their_working_files_local(s3, tmp_path):
    url = s3.new_url()
    lake = ("sarsa", "FrozenLake-v1", "--name", "lake", "--episodes", 300, "--engine", "gymnasium")
    trained = json.loads(actserve("train", *lake, "--models", url, "--json", cwd=tmp_path).stdout)
    assert (trained["location"], trained["live"]) == (f"{url}/lake/1", 1)
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]
    assert len(list(tmp_path.glob("runs/lake/runs/*/curve.png"))) == 1
    assert not Hands(Store(url)).keys("lake/runs")
    assert "lake@1" in actserve("eval", "--episodes", 5, env={"ACTSERVE_MODELS": url}).stdout
    assert (
        actserve("copy", url, "local", cwd=tmp_path).stdout == "lake: copied 1 version and 1 release; lake@1 is live\n"
    )
    assert json.loads(actserve("list", "--models", url, "--json").stdout)["versions"] == [1]

"""Clients that stall, against a real server on loopback."""

import json
import socket
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest

import xai_torch as xt
from tests.shipping.cases import FRAME, Y, forest
from tests.shipping.test_service import ROW
from xai_torch.apps.options import Serving
from xai_torch.apps.service import app
from xai_torch.io.bundles.explainers import open_bundle

BODY = json.dumps({"rows": [ROW]}).encode()
HEAD = b"POST /explain HTTP/1.1\r\nHost: test\r\n"
STALLS = {
    "silent": b"",
    "in the headers": HEAD,
    "in the body": HEAD + b"Content-Length: %d\r\n\r\n" % len(BODY) + BODY[:5],
    "between chunks": HEAD + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n",
}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = xt.save(
        xt.FastCalibratedExplainer(forest(), FRAME, Y), tmp_path_factory.mktemp("bundle")
    )
    return open_bundle(folder, None, None, {})


@contextmanager
def running(bundle):
    """A function that opens a connection and sends some bytes, and a well-behaved client."""
    uvicorn = app.server_of(app.app_of(bundle, Serving(), None))
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener, ExitStack() as stack:
        address = listener.getsockname()
        (thread := threading.Thread(target=uvicorn.run, args=[[listener]])).start()
        stack.callback(thread.join)
        stack.callback(setattr, uvicorn, "should_exit", True)

        def stall(start):
            connection = stack.enter_context(socket.create_connection(address, timeout=30))
            connection.sendall(start)
            return connection

        yield (
            stall,
            stack.enter_context(
                httpx.Client(base_url="http://{}:{}".format(*address), trust_env=False, timeout=30)
            ),
        )


def received(connection):
    """All that the server sends before it ends the connection."""
    try:
        return connection.makefile("rb").read()
    except ConnectionResetError:
        return b""


def test_more_stalled_uploads_than_the_queue_holds_keep_nobody_out(bundle):
    with running(bundle) as (stall, client):
        stalled = [stall(STALLS["in the body"]) for _ in range(app.MAX_WAITING + 20)]
        assert [client.post("/explain", content=BODY).status_code for _ in range(2)] == [200, 200]
        stalled[0].sendall(BODY[5:])
        assert stalled[0].recv(12) == b"HTTP/1.1 200"


def test_every_kind_of_stall_is_ended(bundle, monkeypatch):
    monkeypatch.setattr(app, "BODY_SECONDS", 0.1)
    monkeypatch.setattr(app, "STALL_SECONDS", 1.0)
    with running(bundle) as (stall, _):
        stalled = {name: stall(start) for name, start in STALLS.items()}
        answers = {name: received(connection)[:12] for name, connection in stalled.items()}
    late = b"HTTP/1.1 408"
    assert answers == {
        "silent": b"",
        "in the headers": b"",
        "in the body": late,
        "between chunks": late,
    }


def test_the_longest_stall_makes_room_for_a_new_client(bundle, monkeypatch):
    monkeypatch.setattr(app, "MAX_CONNECTIONS", 8)
    monkeypatch.setattr(app, "STALL_SECONDS", 600.0)
    with running(bundle) as (stall, client):
        stalled = [stall(start) for start in list(STALLS.values()) * 3]
        assert client.post("/explain", content=BODY).status_code == 200
        assert [received(connection) for connection in stalled[:4]] == [b""] * 4


def test_a_slow_answer_is_no_stall(bundle, monkeypatch):
    monkeypatch.setattr(app, "STALL_SECONDS", 0.3)
    explain = bundle.explainer.explain
    with running(bundle) as (stall, _):

        def slowly(rows):
            # By the time that an idle connection is dropped, the slow one has been open for longer.
            assert received(stall(b"")) == b""
            return explain(rows)

        monkeypatch.setattr(bundle.explainer, "explain", slowly)
        assert stall(STALLS["in the body"] + BODY[5:]).recv(12) == b"HTTP/1.1 200"

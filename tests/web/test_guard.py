import json

import httpx
import pytest
from starlette.routing import Route

from ssmjax import UserError
from ssmjax.serving.completion_request import MOST_CHOICES, MOST_TOKENS
from ssmjax.web import server as servers
from ssmjax.web.guard import MOST_BODY_BYTES, json_response, read_json

TOKEN = "a secret of enough length"


async def echo(request):
    return json_response(await read_json(request) if request.method == "POST" else {})


def started(host="127.0.0.1"):
    server = servers.Server(host, 0)
    server._start([Route("/", echo, methods=["GET", "POST"])])
    return server


@pytest.fixture(scope="module")
def url():
    with started() as server:
        yield server.url


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # through a tunnel
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "elsewhere.example"}, 403),
        ({"Host": "localhost.elsewhere.example"}, 403),
        ({"Host": "192.0.2.1"}, 403),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_foreign_hosts_and_origins_are_refused(url, headers, status):
    reply = httpx.get(url, headers=headers)
    assert reply.status_code == status
    assert reply.headers["X-Content-Type-Options"] == "nosniff"


def test_a_proxys_name_can_be_allowed(monkeypatch):
    monkeypatch.setenv("SSMJAX_HOSTS", "one.example, Two.example")
    with started() as server:
        assert httpx.get(server.url, headers={"Host": "two.example:443"}).status_code == 200
        assert httpx.get(server.url, headers={"Origin": "https://one.example"}).status_code == 200


@pytest.mark.parametrize(
    ("content", "status"),
    [
        (b'{"a": "\\ud800"}', 200),
        (b"{", 400),
        (b"\xff\xfe\xfd", 400),
        (b"[" * 100_000, 400),
        (b" " * (MOST_BODY_BYTES + 1), 413),
        ([b" " * MOST_BODY_BYTES, b"{}"], 413),  # in chunks, with no length stated
    ],
    ids=range(6),
)
def test_bodies_are_small_json_objects(url, content, status):
    assert httpx.post(url, content=content if isinstance(content, bytes) else iter(content)).status_code == status


def test_the_largest_batch_of_token_ids_fits_in_a_body(url):
    body = {"prompt": [[999_999] * MOST_TOKENS] * MOST_CHOICES}
    assert httpx.post(url, content=json.dumps(body)).json() == body


def test_an_error_s_code_is_a_string(url):
    replies = httpx.post(url, content=b"{"), httpx.get(f"{url}/absent"), httpx.delete(url)
    assert [it.json()["error"]["code"] for it in replies] == ["invalid_request", "not_found", "method_not_allowed"]


def test_listening_beyond_loopback_needs_a_token(monkeypatch):
    listen = servers._listen
    monkeypatch.setattr(servers, "_listen", lambda host, port: listen("127.0.0.1", port))
    for weak in ("", "short"):
        monkeypatch.setenv("SSMJAX_TOKEN", weak)
        with pytest.raises(UserError, match="SSMJAX_TOKEN"):
            servers.Server("0.0.0.0", 0)
    monkeypatch.setenv("SSMJAX_TOKEN", TOKEN)
    with started("0.0.0.0") as server, httpx.Client(base_url=server.url, follow_redirects=True) as browser:
        assert browser.get("/").status_code == 401
        assert browser.get("/", params={"token": "wrong"}, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert browser.get("/", headers={"Authorization": f"Bearer {TOKEN}", "Host": "192.0.2.1"}).status_code == 200
        assert "token" not in str(browser.get("/", params={"token": TOKEN}).url)
        assert browser.get("/").status_code == 200
        assert browser.get("/", headers={"Host": "elsewhere.example"}).status_code == 403


@pytest.mark.parametrize("command", ["dashboard", "serve", "train"])
def test_a_port_in_use_is_named_before_any_work(url, cli, tmp_path, command):
    port, arguments = url.rpartition(":")[2], ["--serve", "--out"] if command == "train" else []
    assert f"Port {port} is in use" in cli(command, *arguments, tmp_path, "--port", port, status=2).err
    assert not list(tmp_path.iterdir())

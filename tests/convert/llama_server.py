"""Real llama-server, which must be on PATH."""

import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress

import httpx

# Random weights may write half a character, which the server answers with an error.
ONE_LETTER = {"max_tokens": 1, "logit_bias": [["a", 1000]]}


@contextmanager
def llama_server(file):
    """Gives a client. The server listens on a socket in a private folder, so that no port can be taken."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+") as log:
        socket = f"{folder}/llama.sock"
        options = ["--jinja", "-t", "1", "-c", "512", "-np", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"]
        process = subprocess.Popen(["llama-server", "-m", file, "--host", socket, *options], stdout=log, stderr=log)
        try:
            with httpx.Client(
                transport=httpx.HTTPTransport(uds=socket), base_url="http://localhost", timeout=60
            ) as client:
                deadline = time.monotonic() + 60
                while not _is_ready(client):
                    log.seek(0)
                    assert process.poll() is None and time.monotonic() < deadline, log.read()[-2000:]
                    time.sleep(0.05)
                yield client
        finally:
            process.kill()
            process.wait()


def _is_ready(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def post(client, path, **body):
    response = client.post(path, json=body)
    assert response.is_success, response.text
    return response.json()


def chat_ids(client, **request):
    """The ids that the server reads for a chat request."""
    text = post(client, "/apply-template", **request)["prompt"]
    ids = post(client, "/tokenize", content=text, add_special=True, parse_special=True)["tokens"]
    assert post(client, "/v1/chat/completions", **request, **ONE_LETTER)["usage"]["prompt_tokens"] == len(ids)
    return ids

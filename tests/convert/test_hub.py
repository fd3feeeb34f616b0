"""The hub's own client, against a stand-in for the hub on loopback."""

import hashlib
import json

import pytest
from huggingface_hub import constants
from starlette.responses import Response
from starlette.routing import Route

from ssmjax.convert.hf.hub import download
from ssmjax.errors import UserError
from ssmjax.web.server import Server

TEMPLATE = "chat_template.jinja"
CONFIG = {"model_type": "gpt2", "vocab_size": 8, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Each name's content, or the status that it fails with."""
    served = {"config.json": json.dumps(CONFIG), "model.safetensors": "weights", "tokenizer.json": "{}"}

    async def resolve(request):
        found, headers = served.get(request.path_params["name"]), {"X-Repo-Commit": "a" * 40}
        if found is None:
            return Response(status_code=404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if isinstance(found, int):
            return Response(status_code=found)
        return Response(found, headers=headers | {"ETag": hashlib.sha256(found.encode()).hexdigest()})

    with Server("127.0.0.1", 0) as server:
        server._start([Route("/owner/model/resolve/{revision}/{name:path}", resolve)])
        address = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
        yield served


@pytest.mark.parametrize("name", [TEMPLATE, "tokenizer.json", "model.safetensors"])
def test_an_outage_is_not_taken_for_a_missing_file(files, name):
    files[name] = 503
    with pytest.raises(UserError, match=f"did not answer for its {name}"):
        download("owner/model", with_tokenizer=True)
    files[name] = "back"
    assert (download("owner/model", with_tokenizer=True) / name).read_text() == "back"


def test_a_mirrors_plain_404_is_a_missing_file(files):
    files[TEMPLATE] = 404
    assert not (download("owner/model", with_tokenizer=True) / TEMPLATE).exists()


def test_a_model_that_was_fetched_once_needs_no_hub(files, monkeypatch):
    folder = download("owner/model", with_tokenizer=True)
    assert {it.name for it in folder.iterdir()} == files.keys()
    files[TEMPLATE] = 503
    assert download("owner/model", with_tokenizer=True) == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download("owner/model", with_tokenizer=True) == folder

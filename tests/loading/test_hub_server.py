"""Revisions and refusals, through Hugging Face's own client and a small server in its place."""

import hashlib
import re
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from huggingface_hub import constants

import tensorscope as ts
from tests.loading.pretrained import IDS, tiny, tokenizer

REFUSALS = {"gated": (401, "GatedRepo"), "absent": (401, "RepoNotFound"), "blocked": (403, "")}
CONFIG_ONLY = {"halfgated": (403, "GatedRepo"), "mirrored": (404, "")}


class Hub(BaseHTTPRequestHandler):
    """Serves `server.revisions`, a folder for each, as the repository `us/model`."""

    def do_GET(self):
        asked = re.fullmatch(r"/us/(\w+)/resolve/([^/]+)/(.+)", self.path)
        if asked is None:
            return self.answer(404, "EntryNotFound")
        name, revision, file = asked.groups()
        if name in CONFIG_ONLY and file != "config.json":
            return self.answer(*CONFIG_ONLY[name])
        if name in REFUSALS:
            return self.answer(*REFUSALS[name])
        for known, folder in self.server.revisions.items():
            commit = hashlib.sha1(known.encode()).hexdigest()
            if revision in (known, commit):
                if not (folder / file).exists():
                    return self.answer(404, "EntryNotFound", commit)
                return self.answer(200, "", commit, (folder / file).read_bytes())
        return self.answer(404, "RevisionNotFound")

    do_HEAD = do_GET

    def answer(self, status, code, commit="", body=b""):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        if commit:
            self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.revisions, server.models = {}, {}
        for revision, words in {"main": ["cat", "sat"], "v1": ["sat", "cat"]}.items():
            folder = server.revisions[revision] = tmp_path_factory.mktemp(revision)
            model = server.models[revision] = tiny("BertForSequenceClassification")
            model.save_pretrained(folder)
            tokenizer(words).save_pretrained(folder)
        shutil.copytree(server.revisions["v1"], server.revisions["main"] / "old" / "one")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def point_at(port, monkeypatch):
    """The client reads its environment once, as it is imported."""
    endpoint = f"http://127.0.0.1:{port}"
    template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)


@pytest.fixture(autouse=True)
def hub(server, tmp_path, monkeypatch):
    point_at(server.server_port, monkeypatch)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture(params=["offline mode is on", "cannot be reached"])
def disconnect(request, monkeypatch):
    """Cuts the client off, and returns the words for how."""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))

        def disconnect():
            point_at(deaf.getsockname()[1], monkeypatch)
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", "offline" in request.param)
            monkeypatch.setattr("time.sleep", lambda _: None)  # between the client's retries
            return request.param

        yield disconnect


@pytest.mark.parametrize(
    ("source", "revision", "cat"),
    [
        ("hf:us/model/", "main", 5),
        ("hf:us/model@v1", "v1", 6),
        ("hf:us/model/old/one", "v1", 6),
        ("https://huggingface.co/us/model/tree/v1?library=transformers", "v1", 6),
        ("hf:https://hf.co/us/model/tree/main/old/one", "v1", 6),
    ],
)
def test_a_revision_or_subfolder_gives_its_own_weights_and_tokenizer(server, source, revision, cat):
    expected = server.models[revision](torch.tensor([[2, cat, 3]])).logits
    torch.testing.assert_close(ts.trace(source, "cat").output.logits, expected)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("us/gated", r"is gated\. Ask for access at https://huggingface.co/us/gated,"),
        ("us/halfgated", "is gated"),
        ("us/mirrored", "has no PyTorch weights"),
        ("us/absent", r"was not found.*Check the name.*private"),
        ("us/model@v2", "has no branch, tag or commit 'v2'"),
        ("us/blocked", "The server answered 403: Forbidden"),
    ],
)
def test_each_refusal_has_its_own_message(name, words):
    with pytest.raises(ts.LoadError, match=words):
        ts.load(f"hf:{name}")


def test_offline_only_what_is_cached_loads(server, disconnect):
    transformers.AutoModel.from_pretrained("us/model", revision="v1")
    words = disconnect()
    expected = server.models["v1"](IDS).logits
    torch.testing.assert_close(ts.trace("hf:us/model@v1", IDS).output.logits, expected)
    with pytest.raises(ts.LoadError, match=f"is not in the cache, and .*{words}"):
        ts.load("hf:us/model")


@pytest.mark.parametrize("disconnect", ["offline mode is on"], indirect=True)
def test_what_is_not_cached_is_not_said_to_be_absent(disconnect):
    transformers.AutoConfig.from_pretrained("us/model")
    transformers.AutoModel.from_pretrained("us/model", revision="v1")
    words = disconnect()
    with pytest.raises(ts.LoadError, match=f"hf:us/model is not in the cache, and .*{words}"):
        ts.load("hf:us/model")
    with pytest.raises(ts.LoadError, match=f"Its processor is not in the cache, and .*{words}"):
        ts.trace("hf:us/model@v1", "cat")

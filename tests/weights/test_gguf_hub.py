"""GGUF models on the hub, with a loopback server standing in for it."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

import specloom
from support import gguf_files, tiny

COMMIT = "0123456789abcdef0123456789abcdef01234567"


class Hub(BaseHTTPRequestHandler):
    """Every repository of org but `absent` has the files of one folder."""

    def do_GET(self):
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.*")}
        if "/org/absent" in path:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return self.answer(200, json.dumps({"id": "org/model", "sha": COMMIT, "siblings": siblings}).encode())
        name = path.split("/", 5)[5]
        if "Range" in self.headers and self.server.ranges:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            return self.answer(206, files[name][first : last + 1])
        self.server.downloads += [name] * (self.command == "GET" and "Range" not in self.headers)
        return self.answer(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": digest(files[name])})

    do_HEAD = do_GET

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.downloads, server.ranges = tmp_path / "repository", [], True
    server.folder.mkdir()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "cache")}
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    assert huggingface_hub.HfApi().endpoint == endpoint
    assert huggingface_hub.hf_hub_url("org/model", "file").startswith(endpoint)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def assert_loads(source, reference):
    tiny.assert_same(tiny.logits(specloom.load(source, device="cpu"), [1, 2, 3]), tiny.logits(reference, [1, 2, 3]))


def test_a_tag_picks_the_files_and_they_load_again_offline(hub, llama_reference, monkeypatch, refused):
    (hub.folder / "F32").mkdir()
    gguf_files.saved(hub.folder / "F32" / "m[1]-F32.gguf", llama_reference, split_max_tensors=12)
    (hub.folder / "m-Q4_K_M.gguf").write_bytes(b"another")
    (hub.folder / "config.json").write_text("{}")
    assert "The choices are F32, Q4_K_M." in refused("generate", "org/model-GGUF", "Hi")
    assert_loads("org/model-GGUF:f32", llama_reference)
    assert sorted(hub.downloads) == [f"F32/m[1]-F32-0000{part}-of-00002.gguf" for part in (1, 2)]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads("org/model-GGUF:F32", llama_reference)
    assert "cannot be fetched" in refused("generate", "org/other:F32", "Hi")


def test_a_repository_with_one_model_needs_no_tag(hub, llama_reference, refused):
    gguf_files.saved(hub.folder / "m.gguf", llama_reference)
    assert_loads("org/model", llama_reference)
    assert "nor a model on the hub" in refused("generate", "org/absent:Q4_K_M", "Hi")


@pytest.mark.parametrize("ranges", [True, False])
def test_checks_and_refusals_need_only_the_header(hub, cli, refused, ranges):
    rope = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
    theirs, hub.ranges = gguf_files.reference("llama", rope_parameters=rope), ranges
    size = gguf_files.saved(hub.folder / "m-A.gguf", theirs).stat().st_size
    gguf_files.saved(hub.folder / "m-B.gguf", theirs, {".block_count": 3})
    assert "lacks blk.2." in refused("generate", "org/model:B", "Hi")
    assert json.loads(cli("check", "org/model:A", "--json").out)["download_bytes"] == size
    assert hub.downloads == []
    assert_loads("org/model:A", theirs)  # its frequencies were read by a range

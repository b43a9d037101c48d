"""A loopback server that stands in for the hub, and a look at what the real one can give."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

COMMIT = "0123456789abcdef0123456789abcdef01234567"


class Hub(BaseHTTPRequestHandler):
    """Every repository of org but `absent` has the files of one folder."""

    def do_GET(self):
        path, folder = unquote(urlsplit(self.path).path), self.server.folder
        paths = filter(Path.is_file, folder.rglob("*"))
        files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in paths}
        if "/org/absent" in path:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path and COMMIT not in path and "/tree/main" not in path:
            return self.answer(404, b"")
        if "/tree/" in path:
            within = "".join(path.split("/", 7)[7:])
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
                if name.startswith(within)
            ]
            return self.answer(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            summary = {"id": "org/model", "sha": self.server.summary_commit, "siblings": siblings}
            return self.answer(200, json.dumps(summary).encode())
        name = path.split("/", 5)[5]
        if name not in files:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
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
    server.summary_commit = COMMIT
    server.folder.mkdir()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "cache")}
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # its client keeps its first endpoint
    assert huggingface_hub.HfApi().endpoint == endpoint
    assert huggingface_hub.hf_hub_url("org/model", "file").startswith(endpoint)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def downloaded(name):
    """The folder of a published model. The hub's own client fetches it, so no fault of ours can pass for absence."""
    try:
        commit = Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
        files = ["*.json", "*.txt", "model.safetensors"]
        return Path(
            huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=files, ignore_patterns="*/*")
        )
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")

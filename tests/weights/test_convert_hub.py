"""Converting from the hub, with a loopback server standing in for it."""

import hashlib
import shutil
import threading
from fnmatch import fnmatch
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

from specloom import SpecloomError
from specloom.tools.convert.conversion import convert
from specloom.weights.readers.converted_folder import WEIGHTS


@pytest.fixture
def hub(llama_folder, tmp_path, monkeypatch):
    """It serves `llama_folder`, and notes each whole download of weights with the shards then on the disk."""
    state = SimpleNamespace(commit="a" * 40, downloads=[], failing=None, target=tmp_path / "target")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = llama_folder / self.path.rpartition("/")[2]
            data, whole = path.read_bytes(), self.command == "GET" and "range" not in self.headers
            if whole and path.name == state.failing:
                self.send_error(403)
                return
            if whole and path.suffix == ".safetensors":
                state.downloads.append((path.name, list(state.target.rglob("model*.safetensors"))))
            self.send_response(200)
            self.send_header("X-Repo-Commit", state.commit)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data * (self.command == "GET"))

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    def small_files(name, revision, allow_patterns, ignore_patterns):
        (snapshot := tmp_path / state.commit).mkdir(exist_ok=True)
        for path in llama_folder.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return str(snapshot)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name in ("hf_hub_url", "hf_hub_download"):
            monkeypatch.setattr(huggingface_hub, name, partial(getattr(huggingface_hub, name), endpoint=endpoint))
        monkeypatch.setattr(huggingface_hub, "file_exists", huggingface_hub.HfApi(endpoint).file_exists)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", small_files)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield state
        server.shutdown()


@pytest.fixture
def shards(llama_folder, llama_reference):
    (llama_folder / "model.safetensors").unlink()
    llama_reference.save_pretrained(llama_folder, max_shard_size="60KB")
    return sorted(path.name for path in llama_folder.glob("*.safetensors"))


def assert_as_from_the_folder(target, folder):
    convert(folder, whole := target.with_name("whole"), "int4")
    assert (target / WEIGHTS).read_bytes() == (whole / WEIGHTS).read_bytes()
    assert {path.name for path in target.iterdir()} == {path.name for path in whole.iterdir()}


def test_a_lone_file_is_fetched_and_dropped(hub, llama_folder, tmp_path):
    convert("org/model", hub.target, "int4")
    assert hub.downloads == [("model.safetensors", [])] and not list((tmp_path / hub.commit).glob("*.safetensors"))
    assert_as_from_the_folder(hub.target, llama_folder)


def test_shards_come_one_at_a_time_and_once_and_cached_ones_stay(hub, shards, llama_folder, tmp_path):
    (cache := tmp_path / hub.commit).mkdir()
    shutil.copy(llama_folder / shards[1], cache)
    hub.failing = shards[3]
    with pytest.raises(SpecloomError, match=f"{shards[3]} cannot be fetched"):
        convert("org/model", hub.target, "int4")
    hub.failing, hub.commit = None, "b" * 40
    with pytest.raises(SpecloomError, match=f"has changed.*--revision {'a' * 40}"):
        convert("org/model", hub.target, "int4")
    hub.commit = "a" * 40
    convert("org/model", hub.target, "int4")
    assert hub.downloads == [(name, []) for name in shards if name != shards[1]]
    assert [path.name for path in cache.glob("*.safetensors")] == [shards[1]]
    assert_as_from_the_folder(hub.target, llama_folder)


def test_the_room_for_a_shard_counts_before_any_is_fetched(hub, shards, llama_folder, monkeypatch):
    largest = max((llama_folder / name).stat().st_size for name in shards)
    usage = shutil.disk_usage(llama_folder)._replace(free=largest)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(SpecloomError, match=f"with {largest / 1024:.1f} KiB of shards at a time"):
        convert("org/model", hub.target, "int4")
    assert not hub.downloads and not hub.target.exists()

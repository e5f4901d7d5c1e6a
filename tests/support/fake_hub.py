"""A Hub of our own on the loopback address, which the real client talks to."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_api


class FakeHub:
    """It serves `files` as the repository owner/M, and lists in `sent` those that were downloaded."""

    def __init__(self):
        self.files, self.sent, self.architecture = {}, [], None
        self.sent_in_ranges = 0

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()

    def add(self, folder):
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.files |= {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    def answer(self, method, path, span=None):
        """`span` is a range of bytes. Those are counted in `sent_in_ranges`, and are no download."""
        name = path.partition("/resolve/")[2].partition("/")[2]
        if "owner/M" not in path or (name and name not in self.files):
            return 404, b""
        if name and span:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.sent_in_ranges += len(body := self.files[name][first : last + 1])
            return 206, body
        if "/tree/" in path or "/paths-info/" in path:
            listed = [
                {"type": "file", "path": name, "size": len(data), "oid": "0"}
                for name, data in self.files.items()
            ]
            return 200, json.dumps(listed).encode()
        if name:
            self.sent += [name] if method == "GET" else []
            return 200, self.files[name]
        info = {"id": "owner/M", "sha": self.commit, "siblings": [{"rfilename": name} for name in self.files]}
        return 200, json.dumps(info | {"gguf": {"architecture": self.architecture}}).encode()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = fake.answer(self.command, self.path.partition("?")[0], self.headers["Range"])
            self.send_response(status)
            self.send_header("X-Repo-Commit", fake.commit)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        fake.go_offline = lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield fake
        server.shutdown()

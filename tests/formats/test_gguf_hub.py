"""Tags on the Hub, through the real client and a server of our own."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.gguf_blocks import small_model

from iron.checkpoints.gguf_names import models, tagged
from iron.errors import IronValueError

COMMIT = "c0" * 20
NAMES = [
    "M-BF16.gguf",
    "M-F16.gguf",
    "M-IQ4_NL.gguf",
    "M-Q2_K.gguf",
    "M-Q2_K_L.gguf",
    "M-Q4_0.gguf",
    "M-Q4_0_4_4.gguf",
    "M-UD-Q4_0.gguf",
    "Q6_K/M-00001-of-00002.gguf",
    "Q6_K/M-00002-of-00002.gguf",
    "m.q4_k_m.gguf",
    "mmproj-F16.gguf",
]
LOAD = """
import sys, iron
for source in sys.argv[1:]:
    try:
        checkpoint = iron.load_weights(source)
        print(checkpoint.gguf.name, checkpoint["blk.0.ffn_down"].shape)
    except iron.IronError as error:
        print(repr(str(error)))
"""


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        (None, "m.q4_k_m.gguf"),
        ("f16", "M-F16.gguf"),
        ("Q2_K", "M-Q2_K.gguf"),
        ("Q6_K", "Q6_K/M-00001-of-00002.gguf"),
        ("UD-Q4_0", "M-UD-Q4_0.gguf"),
        ("M-Q4_0.gguf", "M-Q4_0.gguf"),
    ],
)
def test_a_tag_picks_one_model(tag, name):
    assert tagged(models(NAMES), tag) == name


def test_a_tag_that_picks_none_or_several():
    for tag in ("Q4_NL", "Q.*"):
        with pytest.raises(IronValueError, match=r"no GGUF model has the tag.*there are M-BF16\.gguf, M-F16"):
            tagged(models(NAMES), tag)
    with pytest.raises(IronValueError, match=r"any of M-Q4_0\.gguf, M-UD-Q4_0\.gguf could"):
        tagged(models(NAMES), "Q4_0")
    with pytest.raises(IronValueError, match=r"any of M-BF16\.gguf, M-F16\.gguf could"):
        tagged(NAMES[:2], None)
    assert tagged(NAMES[:1], None) == NAMES[0]


@pytest.fixture
def hub(tmp_path):
    """Serves owner/M-GGUF. Gives a function that loads sources in a new process, and the files sent."""
    repo, sent = tmp_path / "repo", []
    (repo / "big").mkdir(parents=True)
    for name in ("M-Q4_K_M.gguf", "M-Q4_0.gguf", "mmproj-Q8_0.gguf"):
        small_model(repo / name)
    small_model(repo / "big" / "M-Q8_0.gguf", split_max_tensors=2)
    files = {path.relative_to(repo).as_posix(): path.read_bytes() for path in repo.rglob("*.gguf")}

    def digest(data):
        return hashlib.sha1(data).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            name = path.partition("/resolve/")[2].partition("/")[2]
            if name in files:
                body = files[name]
                sent.extend([name] if self.command == "GET" else [])
            elif "/tree/" in path:
                tree = [
                    {"type": "file", "path": n, "size": len(d), "oid": digest(d)} for n, d in files.items()
                ]
                body = json.dumps(tree).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "owner/M-GGUF", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_response(200 if "owner/M-GGUF" in path else 404)
            for header in (("X-Repo-Commit", COMMIT), ("ETag", digest(body)), ("Content-Length", len(body))):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def load(*sources, **more):
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1", **more}
        run = subprocess.run([sys.executable, "-c", LOAD, *sources], env=env, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return run.stdout.splitlines()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield load, sent
        server.shutdown()


def test_only_the_tagged_file_is_downloaded_and_it_then_opens_offline(hub):
    load, sent = hub
    split, unknown, absent = load("owner/M-GGUF:q8_0", "owner/M-GGUF:Q5_0", "owner/other:Q4_0")
    assert split == "M-Q8_0-00001-of-00002.gguf (8, 64)"
    assert (
        "owner/M-GGUF: no GGUF model has the tag Q5_0; there are M-Q4_0.gguf, M-Q4_K_M.gguf, big/" in unknown
    )
    assert "owner/other is no local folder, and the Hub did not supply it" in absent
    assert sent == ["big/M-Q8_0-00001-of-00002.gguf", "big/M-Q8_0-00002-of-00002.gguf"]

    assert load("owner/M-GGUF") == ["M-Q4_K_M.gguf (8, 64)"] and sent[2:] == ["M-Q4_K_M.gguf"]
    *cached, uncached = load("owner/M-GGUF:Q8_0", "owner/M-GGUF", "owner/M-GGUF:Q4_0", HF_HUB_OFFLINE="1")
    assert cached == [split, "M-Q4_K_M.gguf (8, 64)"] and len(sent) == 3
    assert "as cached (the Hub did not answer" in uncached

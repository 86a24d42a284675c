"""Downloads, from a stand-in for the hub that runs on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from ggml_blocks import written
from harness import run_python

import fewbits as fb

OLD, NEW = "a" * 40, "b" * 40


class Hub(BaseHTTPRequestHandler):
    """One repository, whose main branch moves on as soon as it has been resolved."""

    def do_GET(self):
        hub, parts = self.server, self.path.partition("?")[0].strip("/").split("/")
        if "resolve" in parts and "gated" in parts:
            reason = "Access to this model is restricted. Accept its licence first."
            return self.reply(401, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": reason})
        if "a" not in parts:
            return self.reply(404, b"", {})
        hub.tokens.add(self.headers["Authorization"])
        kind = next((x for x in ("resolve", "tree", "revision") if x in parts), None)
        commit, *place = parts[parts.index(kind) + 1 :] if kind else ["main"]
        if commit == "main":
            commit, hub.main = hub.main, NEW
        files = hub.commits[commit]
        if kind == "tree" and not hub.has_trees:
            return self.reply(404, b"", {})
        if kind == "resolve":
            content = files["/".join(place)]
            return self.reply(200, content, {"X-Repo-Commit": commit, "ETag": digest(content)})
        tree = [
            {"type": "file", "path": name, "size": len(x), "oid": digest(x)}
            for name, x in files.items()
        ]
        about = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": x} for x in files]}
        return self.reply(200, json.dumps(tree if kind == "tree" else about).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, content, headers):
        self.send_response(status)
        for item in {**headers, "Content-Length": str(len(content))}.items():
            self.send_header(*item)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()


def commit(folder, number, monkeypatch):
    monkeypatch.setattr("fewbits.checkpoints.save.SHARD_BYTES", 1)
    weights = {f"{name}.weight": np.full((2, 2), float(number)) for name in "ab"}
    fb.save(folder, weights, config={"model_type": "llama", "number": number})
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return files | {"LICENSE": b"%d" % number, "1_Pooling/config.json": b"[%d]" % number}


@pytest.fixture
def on_hub(tmp_path, monkeypatch):
    """Runs a script whose hub is the stand-in, and whose cache starts empty."""
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.commits = {x: commit(tmp_path / x, i, monkeypatch) for i, x in enumerate((OLD, NEW), 1)}
    part = commit(tmp_path / "part", 20, monkeypatch)
    server.commits[NEW] |= {f"part/{name}": content for name, content in part.items()}
    server.main, server.tokens, server.has_trees = OLD, set(), True
    threading.Thread(target=server.serve_forever, daemon=True).start()
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "cache"),
        "HF_HUB_CACHE": str(tmp_path / "cache" / "hub"),
        "NO_PROXY": "127.0.0.1",
    }
    start = "import sys; sys.stderr = sys.stdout; from fewbits.cli import main; "

    def run(script, **env):
        return run_python(start + script, settings | env)

    run.server = server
    yield run
    server.shutdown()
    server.server_close()


def test_every_file_is_of_one_revision(on_hub, tmp_path):
    on_hub(f"assert not main(['dequantize', 'a/b', {str(out := tmp_path / 'out')!r}])")
    model = fb.load(out)
    assert {model.config["number"], *(x[0, 0] for x in model.values())} == {1}
    assert [(out / name).read_text() for name in ("LICENSE", "1_Pooling/config.json")] == [
        "1",
        "[1]",
    ]


def test_offline_what_another_library_has_cached_will_do(on_hub, tmp_path):
    patterns = ["model*", "config.json"]
    on_hub(f"import huggingface_hub as h; h.snapshot_download('a/b', allow_patterns={patterns})")
    command = f"assert not main(['dequantize', 'a/b', {str(out := tmp_path / 'out')!r}])"
    assert "only the cached files of a/b are used" in on_hub(command, HF_HUB_OFFLINE="1")
    assert fb.load(out)["a.weight"][0, 0] == 1
    assert "HF_HUB_OFFLINE" in on_hub("main(['inspect', 'a/other'])", HF_HUB_OFFLINE="1")


def test_weights_that_are_listed_but_do_not_arrive_are_not_called_absent(on_hub):
    on_hub.server.main = NEW
    on_hub("import huggingface_hub as h; h.hf_hub_download('a/b', 'config.json')")
    on_hub.server.has_trees = False
    assert "the hub did not supply" in on_hub("main(['inspect', 'a/b'])")


def test_a_gated_repository_says_why(on_hub):
    (line,) = (x for x in on_hub("main(['inspect', 'a/gated'])").split("\n") if "fewbits:" in x)
    assert "Accept its licence first" in line


def test_the_options_that_hub_users_pass(on_hub, tmp_path):
    script = f"""import fewbits as fb, os
options = dict(revision={NEW!r}, cache_dir={str(tmp_path / "mine")!r}, token="secret")
for offline in (False, True):
    print(fb.load("a/b", local_files_only=offline, **options).config["number"])
print(fb.load("a/b", subfolder="part", **options).config["number"])
try:
    fb.load("a/b", local_files_only=True)
except OSError:
    print("not in the usual cache")
"""
    assert on_hub(script, HF_HUB_DISABLE_PROGRESS_BARS="1").splitlines() == [
        "2",
        "2",
        "20",
        "not in the usual cache",
    ]
    assert on_hub.server.tokens == {"Bearer secret"}


def test_a_tag_downloads_only_its_file(on_hub, tmp_path):
    def content(number):
        return written(tmp_path / "x.gguf", {"w": np.float32([number])}).read_bytes()

    files = {"m-Q4_K_M.gguf": content(4), "m-Q8_0.gguf": content(8), "README.md": b"m"}
    on_hub.server.commits = dict.fromkeys((OLD, NEW), files)
    loads = "fb.load('a/b:q4_k_m')['w'], fb.load('a/b', gguf_file='m-Q4_K_M.gguf')['w']"
    script = f"import fewbits as fb; print({loads})"
    for settings in ({}, {"HF_HUB_OFFLINE": "1"}):
        assert on_hub(script, **settings).endswith("[4.] [4.]")
    assert {x.name for x in tmp_path.glob("cache/hub/*/snapshots/*/*")} == {"m-Q4_K_M.gguf"}
    assert on_hub("main(['inspect', 'a/b'])").endswith("one of these names: m-Q4_K_M, m-Q8_0.")

"""The real hub client, against a server of the test's own."""

import contextlib
import hashlib
import os
import pty
import subprocess
import sys
import termios
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.models.checkpoints import PHOTO, TINY, write_resnet


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    write_resnet(folder, **TINY)

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = folder / self.path.rpartition("/")[2]
            known = self.path.startswith("/owner/tiny/")
            data = path.read_bytes() if known and path.is_file() else b""
            self.send_response(200 if data else 404)
            if not data:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def classify(endpoint, tmp_path):
    def run(model, stderr=subprocess.PIPE):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env.update(HF_ENDPOINT=endpoint, HF_HOME=str(tmp_path), HF_HUB_DISABLE_TELEMETRY="1")
        env.update(no_proxy="127.0.0.1", PYTHONPATH=os.pathsep.join(sys.path))
        command = [sys.executable, "-m", "cobia", "classify", PHOTO, "--device", "cpu", "--model", model]
        return subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=stderr, text=True)

    return run


def test_a_terminal_shows_progress(classify):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    result, shown = classify("owner/tiny", terminal), b""
    os.close(terminal)
    with contextlib.suppress(OSError):  # Linux ends a closed terminal's output with an error.
        while piece := os.read(screen, 4096):
            shown += piece
    os.close(screen)
    assert (result.returncode, b"model.safetensors: 100%" in shown) == (0, True)


def test_a_pipe_gets_none(classify):
    result = classify("owner/tiny")
    assert (result.returncode, result.stderr, result.stdout.count("LABEL_")) == (0, "", 5)


def test_a_wrong_name_gives_one_line(classify):
    result = classify("owner/other")
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "neither a folder nor a repository" in line) == (1, True)

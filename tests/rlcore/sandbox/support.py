"""The marker for tests that need bubblewrap, and a mock SandboxFusion server."""

import json
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rlcore.sandbox import open_sandbox
from rlcore.settings.schema.reward import SandboxSettings


def local(**settings):
    return open_sandbox(SandboxSettings(**settings))


def _why_unusable():
    """Asks bubblewrap itself, so that a fault in the sandbox's own code fails the tests and does not skip them."""
    if not shutil.which("bwrap"):
        return "it is not installed (apt-get install bubblewrap)"
    probe = subprocess.run(["bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"], capture_output=True, text=True)
    return f"status {probe.returncode}, {probe.stderr.strip()}" if probe.returncode else ""


_PROBLEM = _why_unusable()
needs_bubblewrap = pytest.mark.skipif(bool(_PROBLEM), reason=f"bubblewrap is unusable here: {_PROBLEM}")


def finished(stdout="", return_code=0, status="Finished"):
    run = {"status": status, "execution_time": 0.1, "return_code": return_code, "stdout": stdout, "stderr": ""}
    return {"status": "Success" if return_code == 0 else "Failed", "message": "", "run_result": run}


@contextmanager
def fusion_server(answer):
    """Serves on loopback. `answer` maps a request to a reply, to raw bytes, or to an HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(request | {"path": self.path, "login": self.headers["Authorization"]})
            reply = answer(request)
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}/run_code"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

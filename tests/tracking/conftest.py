import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


class Service(BaseHTTPRequestHandler):
    """As much of wandb's server as a run and a dashboard need. `server.status` other than 200 refuses all."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(body) if body.startswith(b"{") else {"file": body.decode()}
        self.server.requests.append((self.path, request))
        query, variables = request.get("query", ""), request.get("variables")
        data = {"viewer": {"id": "1", "entity": "team", "username": "user"}} if "viewer" in query else {}
        if "upsertBucket" in query:
            project = {"name": variables["project"], "entity": {"name": "team"}}
            data = {"upsertBucket": {"bucket": {"id": "1", "name": variables["name"], "project": project}}}
        if "upsertView" in query:
            data = {"upsertView": {"view": {"id": "1", "name": variables["name"]}}}
        if "createRunFiles" in query:
            url = f"http://127.0.0.1:{self.server.server_port}/upload"
            files = [{"name": name, "uploadUrl": url} for name in variables["files"]]
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        reply = json.dumps({"data": data}).encode()
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def service(tmp_path, monkeypatch):
    """The real wandb client, with no key, and with a server on loopback as its only address."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Service)
    server.requests, server.status = [], 200
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in ("API_KEY", "MODE", "PROJECT", "ENTITY", "IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(f"WANDB_{name}", raising=False)
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / "home" / name))
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
    yield server
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()
    server.shutdown()
    server.server_close()

"""A STOW-RS service with a configurable response, and response bodies."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from daemon.tools.mock_peers import LOOPBACK_HOST

LOGIN_PAGE = "<!DOCTYPE html><html><body><form><input name=user></form></body></html>"
SUCCESS_BODY = json.dumps({"00081199": {"vr": "SQ", "Value": [{"00081155": {"vr": "UI", "Value": ["1.2.3"]}}]}})


def create_failure_body(*failure_reasons):
    """Create a JSON response whose FailedSOPSequence has one item for each Failure Reason."""
    items = [{"00081197": {"vr": "US", "Value": [reason]}} for reason in failure_reasons]
    return json.dumps({"00081198": {"vr": "SQ", "Value": items}})


class _StowHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(self.server.status_code)
        self.end_headers()
        self.wfile.write(self.server.body.encode())


@contextmanager
def serve_stow(status_code, body):
    """Yield a server with `url`, whose `status_code` and `body` can be changed."""
    with ThreadingHTTPServer((LOOPBACK_HOST, 0), _StowHandler) as server:
        server.url = f"http://{LOOPBACK_HOST}:{server.server_port}"
        server.status_code = status_code
        server.body = body
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

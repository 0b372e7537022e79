"""An HTTP server that records the alerts posted to it."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from daemon.tools.mock_peers import LOOPBACK_HOST


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.server.status == 200 and not self.server.is_endless:
            self.server.alerts.append(alert)
        self.send_response(self.server.status)
        self.end_headers()
        with suppress(OSError):
            while self.server.is_endless:
                self.wfile.write(b".")
                time.sleep(0.2)

    def do_GET(self):
        self.send_response(200)
        self.end_headers()


@contextmanager
def serve_webhook(tls_context=None):
    """Yield a server with `url` and `alerts`, and with `status` and `is_endless` to inject faults."""
    with ThreadingHTTPServer((LOOPBACK_HOST, 0), _WebhookHandler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        server.url = f"{'https' if tls_context else 'http'}://{LOOPBACK_HOST}:{server.server_port}"
        server.alerts = []
        server.status = 200
        server.is_endless = False
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.is_endless = False
            server.shutdown()

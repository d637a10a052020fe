"""Counts, and answers probes until the test makes /tmp/hung. After /tmp/stop it exits with 1."""

import http.server
import sys
import threading
from pathlib import Path

import witness


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(500 if Path("/tmp/hung").exists() else 200)
        self.end_headers()

    def log_message(self, *_):
        pass


server = http.server.HTTPServer(("", 8000), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
for step in witness.steps():
    witness.tell(step)
sys.exit(1)

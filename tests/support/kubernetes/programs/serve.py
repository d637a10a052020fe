"""Counts requests. It listens on its pod's own address, and holds its token and /etc/hosts open."""

import http.server
import os
import socket
import threading
from pathlib import Path

import witness

TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
HELD = {path: path.open("rb") for path in (TOKEN, Path("/etc/hosts"))}


class Handler(http.server.BaseHTTPRequestHandler):
    requests = 0

    def do_GET(self):
        Handler.requests += self.path == "/count"
        fresh = all(os.pread(it.fileno(), 2**16, 0) == at.read_bytes() for at, it in HELD.items())
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d %r" % (Handler.requests, fresh))

    def log_message(self, *_):
        pass


server = http.server.HTTPServer((socket.gethostbyname(socket.gethostname()), 8000), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
for step in witness.steps():
    witness.tell(step)

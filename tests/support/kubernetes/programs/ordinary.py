"""Writes each step to a file in each folder that it is given, and answers probes.

A probe fails if /tmp has a file with its path's name. /tmp/stop holds the exit code, or `grow`.
SIGTERM ends it with code 0, as it does many programs.
"""

import http.server
import os
import signal
import sys
import threading
from pathlib import Path

import witness


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(500 if Path(f"/tmp{self.path}").exists() else 200)
        self.end_headers()

    def log_message(self, *_):
        pass


def end(*_):
    witness.tell(-1, "SIGTERM")
    os._exit(0)


signal.signal(signal.SIGTERM, end)
server = http.server.HTTPServer(("", 8000), Handler)
threading.Thread(target=server.serve_forever, args=[60], daemon=True).start()
files = [Path(folder, "steps").open("ab", buffering=0) for folder in sys.argv[1:]]  # noqa: SIM115
for step in witness.steps():
    for file in files:
        file.write(b"%d\n" % step)
    witness.tell(step, os.environ.get("JOB_COMPLETION_INDEX", "-"))
if (last := Path("/tmp/stop").read_text().strip()) == "grow":
    files.append(b"x" * 2**28)
sys.exit(int(last))

"""A real webhook on loopback, which answers as a test tells it to."""

import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from decamp.events.calls import Call, CallData

SECRET = "s3cr3t"
"""It is in each webhook's path and query, and belongs in the tests' tokens."""


@dataclass(frozen=True)
class Posted:
    path: str
    headers: Message
    body: dict
    at: float


def call(id_="1", rule="tell", **fields):
    data = {"job": "train", "uid": "u1", "state": "waiting", "node": "a", "reason": ""}
    data |= {"message": "it waits", "priority": 50, "labels": {}, "owner": 1000, **fields}
    return Call(id=id_, kind="job.waiting", at=1798761600.25, data=CallData(rule=rule, **data))


def status(code, *headers):
    lines = (f"HTTP/1.1 {code} {SECRET}", "Content-Length: 0", *headers)
    return ["".join(f"{line}\r\n" for line in (*lines, "")).encode()]


def endless(start, piece, pause=0.0):
    yield start
    while True:
        yield piece
        time.sleep(pause)


class Hook(ThreadingHTTPServer):
    """`answer` maps a request's body to the bytes to send. None hangs until the client leaves.

    Its port is held from the start, and refuses connections until `listen`.
    """

    def __init__(self, answer=lambda _: status(204), *, listening=True, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self.server_bind()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answer, self.posts = answer, []
        scheme = "https" if tls else "http"
        self.url = f"{scheme}://127.0.0.1:{self.server_port}/{SECRET}?key={SECRET}"
        self._thread = threading.Thread(target=self.serve_forever, args=(0.05,))
        if listening:
            self.listen()

    def listen(self):
        self.socket.listen(socket.SOMAXCONN)
        self._thread.start()

    def server_close(self):
        if self._thread.is_alive():
            self.shutdown()
        super().server_close()

    @property
    def bodies(self):
        return [each.body for each in self.posts]

    @property
    def ids(self):
        return [body["id"] for body in self.bodies]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = self.server.answer
        self.server.posts.append(Posted(self.path, self.headers, body, time.monotonic()))
        with contextlib.suppress(OSError):
            if (pieces := answer(body)) is None:
                self.rfile.read()
            for piece in pieces or ():
                self.wfile.write(piece)

"""One blocking POST, with limits on its time and on the bytes that it reads.

urllib is used because its socket can be given both limits, and because it logs no address.
"""

import functools
import http.client
import io
import ipaddress
import socket
import ssl
import string
import time
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit, urlunsplit

LONGEST_HEAD = 64 * 1024
_SHARE_TO_CONNECT = 0.4
"""Of the time allowed, so that a host's second address is tried if its first is silent."""


class HeadTooLong(Exception):
    """The answer's status lines and headers are over `LONGEST_HEAD`."""


def post(
    url: str, headers: Mapping[str, str], body: bytes, seconds: float
) -> tuple[int, str | None]:
    """Return the answer's status and its Retry-After. Its body is never read.

    What this raises may repeat the address or the receiver's words, so it must not be shown.
    """
    parts = urlsplit(url)
    in_ascii = parts._replace(netloc=parts.netloc.encode("idna").decode())
    request = urllib.request.Request(
        quote(urlunsplit(in_ascii), safe=string.punctuation), body, dict(headers)
    )
    opener = urllib.request.OpenerDirector()  # It has no handler for redirects.
    opener.add_handler(_Handler(time.monotonic() + seconds))
    if not _is_loopback(parts.hostname or ""):
        opener.add_handler(urllib.request.ProxyHandler())
    with opener.open(request, timeout=seconds * _SHARE_TO_CONNECT) as answer:
        return answer.status, answer.headers["Retry-After"]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Handler(urllib.request.AbstractHTTPHandler):
    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self._deadline = deadline

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self._open(request, http.client.HTTPConnection)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self._open(request, http.client.HTTPSConnection, context=_tls())

    def _open(
        self, request: urllib.request.Request, kind: Any, **options: Any
    ) -> http.client.HTTPResponse:
        def connection(host: str, /, **given: Any) -> Any:
            made = kind(host, **given, **options)
            made.response_class = functools.partial(_Answer, deadline=self._deadline)
            return made

        return self.do_open(connection, request)


class _Answer(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *rest: Any, deadline: float, **named: Any) -> None:
        super().__init__(sock, *rest, **named)
        self.fp.close()
        self.fp = io.BufferedReader(_LimitedReader(sock, deadline))

    def begin(self) -> None:
        super().begin()
        while 101 < self.status < 200:  # The library skips only 100 of the interim answers.
            self.headers = None  # type: ignore[assignment]
            super().begin()


class _LimitedReader(io.RawIOBase):
    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self._socket, self._deadline, self._room = sock, deadline, LONGEST_HEAD

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._room <= 0:
            raise HeadTooLong
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._socket.settimeout(seconds)
        count = self._socket.recv_into(buffer)
        self._room -= count
        return count

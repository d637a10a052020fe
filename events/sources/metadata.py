"""Requests to a cloud's metadata service.

`http.client` knows nothing of proxies and follows no redirect, which is what is wanted here: a
reply must come from this machine's own service, and a token must go nowhere else.
"""

import contextlib
import http.client
import socket
import threading
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

import anyio
from anyio import to_thread

from decamp.events.sources.decoding import parse_text
from decamp.events.sources.health import SourceError

_LARGEST_REPLY = 2**20
_TO_CONNECT = 3.0


class Reply(NamedTuple):
    status: int
    body: bytes
    etag: str

    def content(self) -> bytes:
        if self.status != 200:
            raise SourceError(f"the metadata service answers with status {self.status}")
        return self.body

    def word(self) -> str:
        """Return the body as a token or a name. Raise SourceError if it looks like neither."""
        text = parse_text(self.content())
        if not (0 < len(text) < 254 and text.isascii() and text.isprintable()):
            raise SourceError("what answers is not this cloud's metadata service")
        return text


class Service:
    def __init__(self, url: str) -> None:
        self.url = url
        self._parts = urlsplit(url)

    async def request(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        timeout: float = 3.0,
    ) -> Reply:
        opened: list[socket.socket] = []
        abandoned = threading.Event()

        def exchange() -> Reply:
            connection = http.client.HTTPConnection(self._parts.netloc, timeout=_TO_CONNECT)
            with contextlib.closing(connection):
                connection.connect()
                opened.append(connection.sock)
                if abandoned.is_set():
                    raise TimeoutError
                connection.sock.settimeout(timeout)
                connection.request(method, self._parts.path.rstrip("/") + path, body, headers)
                response = connection.getresponse()
                content = response.read(_LARGEST_REPLY)
                if response.length:  # Half a reply could pass for a whole one that says less.
                    raise http.client.HTTPException("the reply is cut short, or far too long")
                return Reply(response.status, content, response.getheader("ETag", ""))

        try:
            with anyio.fail_after(timeout):
                # A limiter of its own, so that an executor's busy threads delay no notice.
                return await to_thread.run_sync(
                    exchange, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
                )
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or str(error) or "timed out"
            raise SourceError(f"no answer from {self.url}: {cause}") from None
        finally:
            # The process cannot exit while a thread still waits on a long poll.
            abandoned.set()
            for each in opened:
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

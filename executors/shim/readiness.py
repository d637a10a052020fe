"""Asking a server whether it can serve yet."""

import contextlib
import http.client
import ipaddress
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, urlsplit

from decamp.events.model import JobSpec
from decamp.events.reports import FailureKind
from decamp.events.values import format_duration
from decamp.executors.isolation.network import Network
from decamp.executors.protocol.failures import Failed

_ANSWER_WITHIN = 10.0
_SHORTEST_REST, _LONGEST_REST = 0.02, 0.5


@dataclass(frozen=True)
class Check:
    """A readiness check: a GET that uses no proxy, resolves no name and follows no redirect."""

    host: str
    port: int
    target: str
    patience: float

    @classmethod
    def of(cls, spec: JobSpec) -> Self | None:
        """Build a job's check, if any. It may target only the job, as the executor may be root."""
        if not (spec.server and (url := spec.server.ready)):
            return None
        own = [each.partition("/")[0] for each in spec.addresses[:1]]
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname or ""
            itself = host in own or ipaddress.ip_address(host).is_loopback
            if itself and parts.scheme == "http" and parts.username is None:
                target = (parts.path or "/") + (parts.query and f"?{parts.query}")
                escaped = quote(target, safe="%/:=&?~+!$,;'@()*[]")
                return cls(host, parts.port or 80, escaped, spec.server.patience)
        raise Failed(
            "bad_ready",
            f"the readiness URL {url!r} must name loopback or the job's own address; "
            "write it like http://127.0.0.1:8000/health",
            FailureKind.JOB,
        )

    def tries(self, network: Network, kind: FailureKind) -> Iterator[None]:
        """Yield after each failure, end at the first success, and raise when the time is up."""
        began = time.monotonic()
        while complaint := self._ask(network):
            yield
            if (waited := time.monotonic() - began) > self.patience:
                raise Failed(
                    "not_ready",
                    f"GET {self.target} on port {self.port} had not succeeded after "
                    f"{format_duration(self.patience)}: {complaint}; see the job's log, or raise "
                    "its ready_timeout",
                    kind,
                )
            time.sleep(min(max(waited / 20, _SHORTEST_REST), _LONGEST_REST))

    def _ask(self, network: Network) -> str | None:
        with contextlib.closing(http.client.HTTPConnection(self.host, self.port)) as connection:
            try:
                with network.entered():
                    connection.sock = socket.socket(
                        socket.AF_INET6 if ":" in self.host else socket.AF_INET
                    )
                connection.sock.settimeout(min(self.patience, _ANSWER_WITHIN))
                connection.sock.connect((self.host, self.port))
                connection.request("GET", self.target, headers={"Connection": "close"})
                with connection.getresponse() as response:
                    status = response.status
            except OSError as error:
                return (error.strerror or str(error)).lower()
            except http.client.HTTPException:
                return "its answer is not HTTP"
        return None if 200 <= status < 300 else f"it answered {status}"

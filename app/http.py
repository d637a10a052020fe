"""A daemon's HTTP server: who may use it, and the routes that engines and executors share."""

import base64
import contextlib
import hmac
import ipaddress
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import prometheus_client
import uvicorn
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from decamp.errors import DecampError
from decamp.events import files
from decamp.events.bus import Bus
from decamp.events.text import decode

_GIVE_A_TOKEN = "give --http-token-file or DECAMP_HTTP_TOKEN along with --http"
_SEND_THE_TOKEN = "send the token as `Authorization: Bearer TOKEN`"
_NO_NATS = "NATS is out of reach"


def read_token(given: str | None, file: Path | None) -> str | None:
    if file is None:
        return given and given.strip()
    try:
        token = decode(files.read_file(file, files.SECRET), "replace").strip()
    except OSError as error:
        raise DecampError(f"cannot read the token in {file}: {error.strerror}") from None
    if not (token and token.isprintable()):
        raise DecampError(f"{file} must hold a token on one line; try `openssl rand -hex 24`")
    return token


class Front:
    """A daemon's HTTP server. It starts before NATS is reachable, so that probes can say so."""

    def __init__(self, host: str, port: int, token: str | None) -> None:
        self.bus: Bus | None = None
        self._token = token
        self._loopback = _is_loopback(host)
        if not (token or self._loopback):
            raise DecampError(f"{host} is not a loopback address, so {_GIVE_A_TOKEN}")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise DecampError(f"cannot listen on {host}:{port}: {error.strerror}") from None

    @contextlib.asynccontextmanager
    async def served(
        self,
        registry: prometheus_client.CollectorRegistry,
        trouble: Callable[[], str | None],
        routes: Sequence[Route] = (),
    ) -> AsyncIterator[None]:
        """Serve metrics, probes and `routes` in a block. `trouble` says why it is not ready."""

        async def metrics(request: Request) -> Response:
            self.admit_reader(request)
            encode, content_type = choose_encoder(request.headers.get("accept", ""))
            return Response(encode(registry), headers={"Content-Type": content_type})

        async def healthz(request: Request) -> Response:
            return JSONResponse({"v": 1, "ok": True})

        async def readyz(request: Request) -> Response:
            self.connection()
            if why := trouble():
                raise HTTPException(503, why)
            return await healthz(request)

        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        prometheus_client.ProcessCollector("decamp", registry=registry)
        own = [Route("/metrics", metrics), Route("/healthz", healthz), Route("/readyz", readyz)]
        server = Server(
            uvicorn.Config(
                Starlette(routes=[*own, *routes], exception_handlers={HTTPException: _refusal}),
                lifespan="off",
                ws="none",
                log_config=None,
                server_header=False,
                proxy_headers=False,
                timeout_graceful_shutdown=2,
            )
        )

        async def run() -> None:
            with anyio.CancelScope(shield=True):  # It finishes the requests in hand.
                await server.serve([self._listener])

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run)
            try:
                yield
            finally:
                server.should_exit = True

    def connection(self) -> Bus:
        if not (self.bus and self.bus.client.is_connected):
            raise HTTPException(503, _NO_NATS, {"Retry-After": "1"})
        return self.bus

    def admit_reader(self, request: Request) -> None:
        """Authorise a read. Basic auth is valid only for reads, as browsers send it unprompted."""
        site, mode = (request.headers.get(f"sec-fetch-{each}") for each in ("site", "mode"))
        if site in ("cross-site", "same-site") and mode != "navigate":
            raise HTTPException(403, "another site's page may not ask for this")
        # Any site can point its own name at 127.0.0.1, but the browser then sends that name.
        if self._loopback and _is_loopback(_host_of(request)):
            return
        if not self._token:
            words = "without a token it answers only to localhost or a loopback address"
            raise HTTPException(403, f"{words}; use one, or {_GIVE_A_TOKEN}")
        if not (self._is_token(_bearer(request)) or self._is_token(_password(request))):
            words = f"{_SEND_THE_TOKEN}, or as the password of any user"
            raise HTTPException(401, words, {"WWW-Authenticate": 'Basic realm="decamp"'})

    def admit_writer(self, request: Request) -> None:
        if not self._token:
            raise HTTPException(403, f"this takes a token, and none is set; {_GIVE_A_TOKEN}")
        if not self._is_token(_bearer(request)):
            raise HTTPException(401, _SEND_THE_TOKEN, {"WWW-Authenticate": "Bearer"})

    def _is_token(self, given: bytes) -> bool:
        return bool(self._token and hmac.compare_digest(given, self._token.encode()))


class Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The daemon handles signals itself.


def _credentials(request: Request, wanted: str) -> bytes:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    return given.strip().encode("latin-1") if scheme.lower() == wanted else b""


def _bearer(request: Request) -> bytes:
    return _credentials(request, "bearer")


def _password(request: Request) -> bytes:
    try:
        return base64.b64decode(_credentials(request, "basic")).partition(b":")[2]
    except ValueError:
        return b""


def _host_of(request: Request) -> str:
    try:
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    words = error.detail.encode(errors="backslashreplace").decode()
    return JSONResponse({"v": 1, "error": words}, error.status_code, error.headers)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

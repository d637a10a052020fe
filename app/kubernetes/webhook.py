"""The admission webhook. It changes what it can protect, warns of the rest, and rejects nothing."""

import base64
import contextlib
import json
import logging
import socket
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import anyio
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from decamp.errors import DecampError
from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.http import Server
from decamp.kubernetes import obstacles, pods, records
from decamp.kubernetes.api import Cluster, ClusterError
from decamp.kubernetes.mutation import Injection, mutate_job, mutate_pod
from decamp.kubernetes.patches import json_patch

log = logging.getLogger(__name__)

_TO_LOOK_UP = 2.0
_LARGEST_REVIEW = 8 * 2**20


def admit(
    kind: str,
    it: KubernetesObject,
    injection: Injection,
    *,
    in_namespace: bool = False,
    runtime_handler: str = "",
    exempt: bool = False,
) -> tuple[KubernetesObject, obstacles.Obstacle | None]:
    """The new object as it is to be stored, and why it cannot be protected."""
    template = _template(kind, it)
    choice = pods.label(template, names.RESCUE)
    if choice is None and kind == "Job":
        choice = pods.label(it, names.RESCUE)
    if choice == "false" or not (choice == "true" or in_namespace) or pods.has_launcher(template):
        return it, None
    if kind == "Pod" and not pods.owner_reference(it):
        return it, obstacles.NO_OWNER
    if obstacle := obstacles.in_template(template, runtime_handler):
        return it, obstacle
    if exempt:
        return it, obstacles.NO_AGENT
    if kind == "Pod":
        return mutate_pod(it, injection), None
    return (mutate_job(it) if kind == "Job" else it), None


def _template(kind: str, it: KubernetesObject) -> KubernetesObject:
    return it if kind == "Pod" else dict(it["spec"]["template"])


async def _review(
    cluster: Cluster, injection: Injection, asked: KubernetesObject, in_namespace: bool
) -> dict[str, Any]:
    kind, it = asked["kind"]["kind"], asked["object"]
    handler, exempt = "", False
    with anyio.move_on_after(_TO_LOOK_UP), contextlib.suppress(ClusterError):
        handler = await cluster.runtime_handler(_template(kind, it))
        if kind == "Pod" and not pods.saved_container(it).get("command"):
            exempt = await records.is_exempt(cluster, it)
    changed, obstacle = admit(
        kind, it, injection, in_namespace=in_namespace, runtime_handler=handler, exempt=exempt
    )
    if obstacle:
        whom = "this pod" if kind == "Pod" else f"a pod of this {kind}"
        return {"warnings": [f"decamp cannot protect {whom}: {obstacle.message}"]}
    if asked["operation"] == "CREATE" and (patch := list(json_patch(it, changed))):
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        return {"patchType": "JSONPatch", "patch": encoded}
    return {}


def application(cluster: Cluster, injection: Injection) -> Starlette:
    async def mutate(request: Request) -> Response:
        try:
            body = bytearray()
            async for part in request.stream():
                if len(body := body + part) > _LARGEST_REVIEW:
                    return Response("too large for an AdmissionReview", 413)
            asked = json.loads(body)["request"]
            response = {"uid": asked["uid"], "allowed": True}
        except (ValueError, LookupError, TypeError, RecursionError, ClientDisconnect):
            return Response("not an AdmissionReview", 400)
        try:
            # The API server has matched the namespace's label, so the path says what that is.
            in_namespace = request.url.path.endswith("-namespace")
            response |= await _review(cluster, injection, asked, in_namespace)
        except Exception as error:  # Objects are validated only after this, and may lack anything.
            log.warning("admitted %s unchanged: %r", asked["uid"], error)
        return JSONResponse(
            {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        )

    async def healthy(request: Request) -> Response:
        return JSONResponse({"v": 1, "ok": True})

    return Starlette(
        routes=[
            *(Route(path, mutate, methods=["POST"]) for path in ("/mutate", "/mutate-namespace")),
            *(Route(path, healthy) for path in ("/healthz", "/readyz")),
        ]
    )


async def _reload(context: ssl.SSLContext, certificate: Path, key: Path) -> None:
    loaded: list[bytes] = []
    while True:
        try:
            pair = [await anyio.Path(each).read_bytes() for each in (certificate, key)]
            if loaded != (loaded := pair):
                # Tried apart first, since a failure leaves a context with half of a pair.
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key)
                context.load_cert_chain(certificate, key)
        except OSError as error:
            log.warning("keeping the old certificate, since %s is unusable: %s", certificate, error)
        await anyio.sleep(1)


@contextlib.asynccontextmanager
async def served(
    cluster: Cluster, injection: Injection, address: tuple[str, int], certificate: Path, key: Path
) -> AsyncIterator[None]:
    config = uvicorn.Config(
        application(cluster, injection),
        ssl_certfile=certificate,
        ssl_keyfile=key,
        lifespan="off",
        ws="none",
        log_config=None,
        server_header=False,
        proxy_headers=False,
        timeout_graceful_shutdown=2,
        # Longer than the API server's 90 s. A connection closed under it would skip a pod.
        timeout_keep_alive=120,
    )
    try:
        config.load()
    except OSError as error:
        raise DecampError(f"cannot use --tls-cert and --tls-key: {error}") from None
    host, port = address
    try:
        # A Service may have either family, whichever wildcard was given.
        if host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6():
            listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        else:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server(address, family=family)
    except OSError as error:
        raise DecampError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    server = Server(config)

    async def run() -> None:
        with anyio.CancelScope(shield=True):  # It finishes the requests in hand.
            await server.serve([listener])

    assert config.ssl
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        tasks.start_soon(_reload, config.ssl, certificate, key)
        try:
            yield
        finally:
            server.should_exit = True
            tasks.cancel_scope.cancel()

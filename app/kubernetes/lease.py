"""The Lease that lets one replica at a time be the controller."""

import contextlib
import logging
import math
import secrets
import socket
from collections.abc import AsyncIterator
from datetime import UTC, datetime

import anyio

from decamp.kubernetes.api import Cluster, ClusterError, Conflict

log = logging.getLogger(__name__)

NAME = "decamp-controller"
RENEW = 1.0
_SECONDS = 8
_GIVE_UP = 6.0
"""A leader stops this long after its last renewal, and so before another may begin."""


class Lease:
    def __init__(self, cluster: Cluster, holder: str, seconds: int = _SECONDS) -> None:
        self._cluster = cluster
        self._holder = holder
        self._seconds = seconds
        self._seen: tuple[object, float] = (None, 0.0)
        """The Lease's spec, and when it last changed by our own clock, since clocks differ."""

    async def take(self, force: bool = False) -> bool:
        """Take or renew it. False if another holds it."""
        lease = await self._cluster.get("Lease", NAME, self._cluster.namespace)
        spec = (lease or {}).get("spec", {})
        if spec != self._seen[0]:
            self._seen = (spec, anyio.current_time())
        lapsed = anyio.current_time() > self._seen[1] + spec.get("leaseDurationSeconds", 0)
        if not (force or lapsed or (spec.get("holderIdentity") or self._holder) == self._holder):
            return False
        ours = {
            "holderIdentity": self._holder,
            "leaseDurationSeconds": self._seconds,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        if lease:
            await self._cluster.update("Lease", lease | {"spec": ours})
        else:
            metadata = {"name": NAME, "namespace": self._cluster.namespace}
            await self._cluster.create("Lease", {"metadata": metadata, "spec": ours})
        return True

    async def release(self) -> None:
        lease = await self._cluster.get("Lease", NAME, self._cluster.namespace)
        if lease and lease.get("spec", {}).get("holderIdentity") == self._holder:
            await self._cluster.update("Lease", lease | {"spec": {}})


@contextlib.asynccontextmanager
async def held(cluster: Cluster) -> AsyncIterator[None]:
    """Wait for the Lease, and run a block until it ends or the Lease is lost."""
    lease = Lease(cluster, f"{socket.gethostname()}-{secrets.token_hex(4)}")
    leading, trouble = anyio.Event(), ""

    async def keep(scope: anyio.CancelScope) -> None:
        nonlocal trouble
        while True:
            asked = anyio.current_time()
            try:
                if await lease.take():
                    scope.deadline = asked + _GIVE_UP
                    leading.set()
                elif leading.is_set():
                    scope.deadline = -math.inf
            except Conflict:
                pass
            except ClusterError as error:
                if trouble != (trouble := str(error)):
                    log.warning("cannot take or renew the Lease %s: %s", NAME, error)
            await anyio.sleep(RENEW)

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep, tasks.cancel_scope)
            await leading.wait()
            log.info("this replica is now the controller")
            yield
            tasks.cancel_scope.cancel()
    finally:
        if leading.is_set():
            log.info("this replica is no longer the controller")
            with anyio.move_on_after(2, shield=True), contextlib.suppress(ClusterError):
                await lease.release()

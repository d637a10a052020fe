"""Reads from the Kubernetes API. The agent may not write to it."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio
import httpx2
from lightkube import ALL_NS, ApiError, AsyncClient, ConfigError, KubeConfig

from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.events.kubernetes.resources import create_global_resource, create_namespaced_resource

log = logging.getLogger(__name__)

_NODES = create_global_resource("", "v1", "Node", "nodes")
_PODS = create_namespaced_resource("", "v1", "Pod", "pods")
_JOBS = create_namespaced_resource("batch", "v1", "Job", "jobs")
_STRETCH = 60.0
"""A watch on a dead connection looks like a quiet one, so each is renewed after this long."""
_LONGEST_PAUSE = 5.0


class NoAnswer(Exception):
    """The API server cannot be reached, or refuses."""


class Api:
    def __init__(self, node: str, config: Callable[[], KubeConfig] = KubeConfig.from_env) -> None:
        self._node, self._config = node, config

    async def node(self) -> KubernetesObject | None:
        return await self._get(_NODES, self._node, None)

    async def pod(self, namespace: str, name: str) -> KubernetesObject | None:
        return await self._get(_PODS, name, namespace)

    async def job(self, namespace: str, name: str) -> KubernetesObject | None:
        return await self._get(_JOBS, name, namespace)

    async def watch_pods(self, changed: Callable[[dict[str, KubernetesObject]], None]) -> None:
        """Until cancelled, pass on the node's pods that have a launcher, by UID."""
        complaint, pause = "", 0.1
        while True:
            try:
                await self._watch(changed)
                complaint, pause = "", 0.1
            except NoAnswer as error:
                if str(error) != complaint:
                    log.warning("cannot watch the node's pods: %s", error)
                complaint, pause = str(error), min(2 * pause, _LONGEST_PAUSE)
            await anyio.sleep(pause)

    async def _watch(self, changed: Callable[[dict[str, KubernetesObject]], None]) -> None:
        scope: dict[str, Any] = {
            "namespace": ALL_NS,
            "labels": {names.MANAGED: "true"},
            "fields": {"spec.nodeName": self._node},
        }
        async with self._connect() as client:
            with anyio.fail_after(_STRETCH):
                listing = client.list(_PODS, **scope)
                pods: dict[str, KubernetesObject] = {
                    each["metadata"]["uid"]: each async for each in listing
                }
            changed(dict(pods))
            version = listing.resourceVersion
            try:
                while True:
                    with anyio.move_on_after(_STRETCH):
                        events = client.watch(_PODS, resource_version=version, **scope)
                        async for change, pod in events:
                            version = pod["metadata"]["resourceVersion"]
                            if change == "DELETED":
                                pods.pop(pod["metadata"]["uid"], None)
                            else:
                                pods[pod["metadata"]["uid"]] = pod
                            changed(dict(pods))
            except ApiError as error:
                if error.status.code != 410:  # The version is too old, so it is time to list again.
                    raise

    async def _get(self, kind: Any, name: str, namespace: Any) -> KubernetesObject | None:
        async with self._connect() as client:
            try:
                found: KubernetesObject = await client.get(kind, name, namespace=namespace)
            except ApiError as error:
                if error.status.code != 404:
                    raise
                return None
            return found

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[AsyncClient]:
        """Open a new client, which reads the token anew."""
        try:
            client = AsyncClient(self._config())
            try:
                yield client
            finally:
                with anyio.move_on_after(1, shield=True):
                    await client.close()
        except ApiError as error:
            status = error.status
            raise NoAnswer(f"the API server answers {status.code}: {status.message}") from None
        except ConfigError as error:
            raise NoAnswer(f"{error}; mount the service account's token in the pod") from None
        except (httpx2.HTTPError, OSError, ValueError) as error:
            raise NoAnswer(f"no answer from the API server: {str(error) or 'timed out'}") from None

"""The API server, with objects as plain dictionaries, so that fields we do not know survive."""

import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import anyio
import httpx2
from lightkube import ALL_NS, ApiError, AsyncClient, ConfigError, KubeConfig
from lightkube.types import PatchType

from decamp.errors import DecampError
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.events.kubernetes.resources import create_global_resource, create_namespaced_resource
from decamp.events.retry import is_a, keep_trying
from decamp.kubernetes.pods import dig

log = logging.getLogger(__name__)

_RENEW_WATCH = 60.0
"""A watch on a dead connection looks like a quiet one, so each is renewed after this long."""
_NAMESPACED = {
    "Pod": "",
    "Event": "",
    "ConfigMap": "",
    "Secret": "",
    "Job": "batch",
    "ReplicaSet": "apps",
    "StatefulSet": "apps",
    "Lease": "coordination.k8s.io",
}
_RESOURCES: dict[str, Any] = {
    kind: create_namespaced_resource(group, "v1", kind, f"{kind.lower()}s")
    for kind, group in _NAMESPACED.items()
} | {
    kind: create_global_resource(group, "v1", kind, f"{kind.lower()}{ending}")
    for kind, group, ending in (
        ("Namespace", "", "s"),
        ("Node", "", "s"),
        ("RuntimeClass", "node.k8s.io", "es"),
        ("MutatingWebhookConfiguration", "admissionregistration.k8s.io", "s"),
    )
}


class ClusterError(DecampError):
    """The API server has refused, or has not answered."""


class Missing(ClusterError):
    pass


class Conflict(ClusterError):
    """The object has changed since it was read, or exists already."""


class _Expired(ClusterError):
    pass


@contextlib.contextmanager
def _in_words() -> Iterator[None]:
    try:
        yield
    except httpx2.HTTPStatusError as error:
        code = error.status.code if isinstance(error, ApiError) else error.response.status_code
        kind = {404: Missing, 409: Conflict, 410: _Expired}.get(code or 0, ClusterError)
        raise kind(f"the API server answers {code}: {error}") from None
    except (httpx2.HTTPError, ConfigError, OSError) as error:
        raise ClusterError(f"no answer from the API server: {str(error) or 'timed out'}") from None


class Cluster:
    def __init__(self, client: Any, namespace: str) -> None:
        self._client = client
        self.namespace = namespace
        """decamp's own."""
        self._handlers: dict[str, str] = {}

    async def get(self, kind: str, name: str, namespace: str | None = None) -> Any:
        """The object as it is now, or None."""
        with contextlib.suppress(Missing), _in_words():
            return dict(await self._client.get(_RESOURCES[kind], name, namespace=namespace))
        return None

    async def create(self, kind: str, body: KubernetesObject) -> Any:
        with _in_words():
            return dict(await self._client.create(_RESOURCES[kind](body)))

    async def update(self, kind: str, body: KubernetesObject) -> Any:
        with _in_words():
            return dict(await self._client.replace(_RESOURCES[kind](body)))

    async def merge(self, kind: str, name: str, namespace: str | None, body: Any) -> Any:
        return await self._patch(_RESOURCES[kind], name, namespace, body, PatchType.MERGE)

    async def patch_pod(self, pod: KubernetesObject, operations: list[dict[str, Any]]) -> Any:
        """Apply a JSON patch, unless the pod has changed since it was read."""
        meta = pod["metadata"]
        version = {"path": "/metadata/resourceVersion", "value": meta["resourceVersion"]}
        body = [{"op": "replace", **version}, *operations]
        resource = _RESOURCES["Pod"]
        return await self._patch(resource, meta["name"], meta["namespace"], body, PatchType.JSON)

    async def set_condition(self, pod: KubernetesObject, condition: KubernetesObject) -> Any:
        """Add or replace one condition, unless the pod has changed since it was read."""
        meta, resource = pod["metadata"], _RESOURCES["Pod"].Status
        body = {
            "metadata": {"resourceVersion": meta["resourceVersion"]},
            "status": {"conditions": [condition]},
        }
        return await self._patch(
            resource, meta["name"], meta["namespace"], body, PatchType.STRATEGIC
        )

    async def delete(self, kind: str, it: KubernetesObject, **options: Any) -> bool:
        """Delete an object, and not a later one that has its name. False if it was gone."""
        meta, generic = it["metadata"], self._client._client  # `delete` takes no preconditions.
        request = generic.prepare_request(
            "delete", _RESOURCES[kind], name=meta["name"], namespace=meta.get("namespace")
        )
        request.data = options | ({"preconditions": {"uid": meta["uid"]}} if "uid" in meta else {})
        with contextlib.suppress(Missing, Conflict), _in_words():
            generic.raise_for_status(await generic.send(generic.build_adapter_request(request)))
            return True
        return False

    async def runtime_handler(self, pod: KubernetesObject) -> str:
        if not (name := dig(pod, "spec", "runtimeClassName")):
            return ""
        if name not in self._handlers and (found := await self.get("RuntimeClass", name)):
            self._handlers[name] = found["handler"]
        return self._handlers.get(name, "")

    async def find(
        self, kind: str, wanted: Callable[[KubernetesObject], bool]
    ) -> tuple[list[Any], str]:
        """The wanted objects of the whole cluster at one moment, and that moment's version."""
        with _in_words():
            listing = self._client.list(_RESOURCES[kind], chunk_size=500, **_everywhere(kind))
            return [_slim(it) async for it in listing if wanted(it)], listing.resourceVersion

    async def follow(
        self,
        kind: str,
        wanted: Callable[[KubernetesObject], bool],
        on_list: Callable[[list[Any]], None],
        on_change: Callable[[Any, bool], None],
    ) -> None:
        """List and then watch, for ever. `on_change` is told whether the object still exists."""

        async def list_and_watch() -> None:
            found, version = await self.find(kind, wanted)
            on_list(found)
            while True:
                changes = self._client.watch(
                    _RESOURCES[kind], resource_version=version, **_everywhere(kind)
                )
                with anyio.move_on_after(_RENEW_WATCH), _in_words():
                    async for change, it in changes:
                        version = it["metadata"]["resourceVersion"]
                        on_change(_slim(it), change != "DELETED")

        def warn(cause: str) -> None:
            log.warning("cannot watch %ss: %s", kind.lower(), cause)

        async def until_expired() -> None:
            with contextlib.suppress(_Expired):
                await list_and_watch()

        while True:
            await keep_trying(until_expired, is_a(ClusterError), pause=1, warn=warn)

    async def _patch(
        self, resource: Any, name: str, namespace: str | None, body: Any, how: PatchType
    ) -> Any:
        with _in_words():
            return _slim(
                await self._client.patch(resource, name, body, namespace=namespace, patch_type=how)
            )


def _everywhere(kind: str) -> dict[str, str]:
    return {"namespace": ALL_NS} if kind in _NAMESPACED else {}


def _slim(it: dict[str, Any]) -> dict[str, Any]:
    it["metadata"].pop("managedFields", None)
    return dict(it)


@contextlib.asynccontextmanager
async def connect(kubeconfig: Path | None, namespace: str) -> AsyncIterator[Cluster]:
    try:
        config = KubeConfig.from_file(kubeconfig) if kubeconfig else KubeConfig.from_env()
        client = AsyncClient(config, field_manager="decamp")
    except (ConfigError, OSError) as error:
        raise DecampError(f"{error}; check --kubeconfig") from None
    except Exception as error:  # Its text may quote the file, which holds credentials.
        cause = type(error).__name__
        raise DecampError(f"the kubeconfig is malformed ({cause}); check --kubeconfig") from None
    try:
        yield Cluster(client, namespace)
    finally:
        with anyio.move_on_after(1, shield=True):
            await client.close()

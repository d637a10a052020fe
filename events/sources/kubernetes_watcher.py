"""Watches a Kubernetes cluster. It needs the `kubernetes` extra, which its decoder does not."""

import contextlib
import functools
import logging
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Final

import anyio
import httpx2
from lightkube import ALL_NS, ApiError, AsyncClient, ConfigError, KubeConfig, operators
from pydantic import ValidationError

from decamp.events.kubernetes.resources import create_global_resource, create_namespaced_resource
from decamp.events.sources.decoding import Context, Reading
from decamp.events.sources.health import SourceError
from decamp.events.sources.kubernetes import JOB_LABEL, Object, decode_object, is_carried_out
from decamp.events.sources.publisher import Publisher
from decamp.events.values import describe_invalid

log = logging.getLogger(__name__)

_STRETCH = 60.0
"""A watch on a dead connection looks like a quiet one, so each is renewed after this long."""


@dataclass(frozen=True)
class _Kind:
    name: str
    versions: tuple[Any, ...]
    """The API resources, preferred version first. They are generic, so objects arrive as dicts."""
    labels: dict[str, Any] | None = None


_NODES = _Kind("Node", (create_global_resource("", "v1", "Node", "nodes"),))
_PODS = _Kind(
    "Pod", (create_namespaced_resource("", "v1", "Pod", "pods"),), {JOB_LABEL: operators.exists()}
)
_WORKLOADS = _Kind(
    "Workload",
    tuple(
        create_namespaced_resource("kueue.x-k8s.io", version, "Workload", "workloads")
        for version in ("v1beta2", "v1beta1")
    ),
)


class ClusterWatcher:
    name: Final = "kubernetes"

    def __init__(self, kubeconfig: Path | None = None, namespace: str | None = None) -> None:
        self._kubeconfig = kubeconfig
        self._namespace = namespace or ALL_NS
        self._instances: dict[str, str | None] = {}

    async def check(self) -> str:
        async with self._connect() as client:
            kinds = (_NODES, _PODS, _WORKLOADS)
            served = [f"{kind.name}s" for kind in kinds if await self._served(client, kind)]
            return f"{client.config.cluster.server} lists {', '.join(served)}"

    async def watch(self, publisher: Publisher) -> None:
        for kind in (_NODES, _PODS, _WORKLOADS):
            follow = functools.partial(self._follow, publisher, kind)
            publisher.tasks.start_soon(publisher.health.keep, f"{kind.name}s", follow, 0.25)

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[AsyncClient]:
        """Open a client. A new one is made after each failure, to pick up renewed credentials."""
        try:
            path = self._kubeconfig
            client = AsyncClient(KubeConfig.from_file(path) if path else KubeConfig.from_env())
        except (ConfigError, OSError) as error:
            raise SourceError(f"{error}; check --kubeconfig") from None
        except Exception as error:  # Its text may quote the file, which holds credentials.
            cause = type(error).__name__
            raise SourceError(
                f"the kubeconfig is malformed ({cause}); check --kubeconfig"
            ) from None
        with _in_words():
            try:
                yield client
            finally:
                with anyio.move_on_after(1, shield=True):
                    await client.close()

    async def _served(self, client: AsyncClient, kind: _Kind) -> Any:
        """The resource to use, or None where there is no Kueue."""
        for resource in kind.versions:
            try:
                async for _ in client.list(resource, chunk_size=1, **self._scope(kind)):
                    break
                return resource
            except ApiError as error:
                if error.status.code != 404 or kind is not _WORKLOADS:
                    raise
        return None

    async def _follow(self, publisher: Publisher, kind: _Kind) -> None:
        """List, then watch from there. It returns when it is time to list again."""
        async with self._connect() as client:
            if (resource := await self._served(client, kind)) is None:
                publisher.health.heard(f"{kind.name}s")
                await anyio.sleep(_STRETCH)
                return
            try:
                version = await self._list(publisher, client, kind, resource)
                while await self._served(client, kind) is resource:
                    events = client.watch(resource, resource_version=version, **self._scope(kind))
                    version = await self._take_changes(publisher, kind, events) or version
            except ApiError as error:
                if error.status.code != 410:
                    raise

    async def _list(
        self, publisher: Publisher, client: AsyncClient, kind: _Kind, resource: Any
    ) -> str:
        listing = client.list(resource, chunk_size=500, **self._scope(kind))
        present = {self._take(publisher, kind, item) async for item in listing}
        for topic in publisher.active.topics.keys() - present:
            if topic.startswith(f"{kind.name}/"):
                _drop(publisher, topic)
        return listing.resourceVersion

    async def _take_changes(
        self, publisher: Publisher, kind: _Kind, events: AsyncIterable[tuple[str, Any]]
    ) -> str | None:
        """Watch for up to `_STRETCH` seconds, and return the resource version to continue from."""

        async def report_health() -> None:
            await anyio.sleep(1)  # An account that may list but not watch is refused before this.
            publisher.health.heard(f"{kind.name}s")

        version = None
        try:
            async with anyio.create_task_group() as tasks:
                tasks.cancel_scope.deadline = anyio.current_time() + _STRETCH
                tasks.start_soon(report_health)
                async for change, item in events:
                    version = item["metadata"]["resourceVersion"]
                    topic = self._take(publisher, kind, item)
                    if change == "DELETED":
                        _drop(publisher, topic)
                        if kind is _NODES:
                            self._instances.pop(item["metadata"]["name"], None)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return version

    def _take(self, publisher: Publisher, kind: _Kind, item: dict[str, Any]) -> str:
        topic = f"{kind.name}/{item['metadata']['uid']}"
        try:
            it = Object.model_validate({**item, "kind": kind.name})
            notices = list(decode_object(it, Context(datetime.now(UTC))))
        except ValidationError as error:
            log.warning("cannot read %s: %s", topic, describe_invalid(error))
            return topic
        if kind is _NODES:
            self._instances[it.metadata.name] = it.instance
            publisher.hold(topic, Reading(notices))
        elif it.job_label is not None:
            instance = {"instance": self._instances.get(it.spec.node)}
            publisher.hold(topic, Reading([each.model_copy(update=instance) for each in notices]))
        return topic

    def _scope(self, kind: _Kind) -> dict[str, Any]:
        return {} if kind is _NODES else {"namespace": self._namespace, "labels": kind.labels}


def _drop(publisher: Publisher, topic: str) -> None:
    publisher.active.forget(topic, is_carried_out)
    publisher.hold(topic, Reading([]))


@contextlib.contextmanager
def _in_words() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        status = error.status
        raise SourceError(f"the API server answers {status.code}: {status.message}") from None
    except (ConfigError, OSError) as error:
        raise SourceError(f"{error}; check --kubeconfig") from None
    except httpx2.HTTPError as error:
        raise SourceError(f"no answer from the API server: {str(error) or 'timed out'}") from None

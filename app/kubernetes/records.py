"""The two ConfigMaps in which the controller keeps what must outlast it."""

import contextlib
import json
import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

import anyio

from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.events.retry import is_a, keep_trying
from decamp.kubernetes import pods
from decamp.kubernetes.api import Cluster, ClusterError, Missing

log = logging.getLogger(__name__)

_GROUPS = "decamp-groups"
_UNPROTECTED = "decamp-unprotected"
_EXEMPT_FOR = 600.0
"""Longer than a Job's longest back-off."""


async def _read(cluster: Cluster, name: str) -> dict[str, str]:
    return dict(pods.dig(await cluster.get("ConfigMap", name, cluster.namespace), "data") or {})


async def _write(cluster: Cluster, name: str, changes: Mapping[str, str | None]) -> None:
    try:
        await cluster.merge("ConfigMap", name, cluster.namespace, {"data": changes})
    except Missing:
        data = {key: value for key, value in changes.items() if value is not None}
        metadata = {"name": name, "namespace": cluster.namespace}
        await cluster.create("ConfigMap", {"metadata": metadata, "data": data})


class JobRecord(NamedTuple):
    pod: str
    """The UID of the pod that it last had."""
    digest: str
    """Of the image that it last ran in."""


class LiveJobs:
    """Each group's jobs, by their UIDs. It tells a replacement from a new pod with no engine."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.groups: dict[str, dict[str, JobRecord]] = {}
        self._changed: set[str] = set()

    async def load(self) -> None:
        for group, text in (await _read(self._cluster, _GROUPS)).items():
            with contextlib.suppress(ValueError, TypeError, AttributeError):  # Edited by hand.
                self.groups[group] = {job: JobRecord(*it) for job, it in json.loads(text).items()}

    def of(self, group: str) -> dict[str, JobRecord]:
        return self.groups.get(group, {})

    def set(self, group: str, jobs: dict[str, JobRecord]) -> None:
        if jobs != self.of(group):
            self._changed.add(group)
            self.groups[group] = jobs
            if not jobs:
                del self.groups[group]

    async def keep_written(self) -> None:
        def warn(cause: str) -> None:
            log.warning("cannot write the ConfigMap %s: %s", _GROUPS, cause)

        while True:
            await anyio.sleep(0.5)  # Each write costs the API server the whole ConfigMap.
            await keep_trying(self._flush, is_a(ClusterError), pause=2, warn=warn)

    async def _flush(self) -> None:
        if written := {group: self.of(group) for group in self._changed}:
            texts = {
                group: json.dumps(jobs, separators=(",", ":")) if jobs else None
                for group, jobs in written.items()
            }
            await _write(self._cluster, _GROUPS, texts)
            self._changed -= {group for group, jobs in written.items() if jobs == self.of(group)}


def _exemption_key(pod: KubernetesObject) -> str:
    """Not the group's id, which a later webhook may still change."""
    return f"{pods.controller_of(pod).get('uid')}.{pods.index(pod)}"


def _in_force(since: str | None) -> bool:
    return bool(since and since.isdecimal() and time.time() < int(since) + _EXEMPT_FOR)


async def exempt_next(cluster: Cluster, pod: KubernetesObject) -> None:
    """Have the webhook leave alone the pod that follows this one."""
    entries = await _read(cluster, _UNPROTECTED)
    old: dict[str, str | None] = {key: None for key in entries if not _in_force(entries[key])}
    await _write(cluster, _UNPROTECTED, old | {_exemption_key(pod): str(int(time.time()))})


async def is_exempt(cluster: Cluster, pod: KubernetesObject) -> bool:
    return _in_force((await _read(cluster, _UNPROTECTED)).get(_exemption_key(pod)))


async def end_exemption(cluster: Cluster, pod: KubernetesObject) -> None:
    await _write(cluster, _UNPROTECTED, {_exemption_key(pod): None})

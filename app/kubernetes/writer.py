"""Every change that is made to a pod. Each fails if the pod has changed since it was read."""

import contextlib
import copy
import hashlib
import logging
import time

from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.events.values import format_instant
from decamp.kubernetes import backoff, pods
from decamp.kubernetes.api import Cluster, ClusterError, Conflict
from decamp.kubernetes.obstacles import Obstacle
from decamp.kubernetes.patches import json_patch
from decamp.kubernetes.steering import released

log = logging.getLogger(__name__)


class PodWriter:
    def __init__(self, cluster: Cluster, pod: KubernetesObject) -> None:
        self._cluster = cluster
        self.pod = pod
        """As of the last change."""

    async def become(self, changed: KubernetesObject) -> None:
        if operations := list(json_patch(self.pod, changed)):
            self.pod = await self._cluster.patch_pod(self.pod, operations)

    async def give_up(self, obstacle: Obstacle) -> None:
        """Let the pod run unprotected, and say why."""
        if pods.has_launcher(self.pod) or pods.is_gated(self.pod):
            await self.become(released(self.pod, "unprotected"))
        message = f"Not protected: {obstacle.message}."
        if pods.condition(self.pod, names.CONDITION).get("reason") != obstacle.reason:
            # First, so that a controller that is killed in between does not lose it.
            await self.event(obstacle.reason, message, warning=True)
            await self.report(False, obstacle.reason, message)

    async def report(self, protected: bool, reason: str, message: str) -> None:
        old = pods.condition(self.pod, names.CONDITION)
        new = {"status": str(protected), "reason": reason, "message": message[:1024]}
        if (old.get("status"), old.get("reason")) != (new["status"], reason):
            new["lastTransitionTime"] = format_instant(time.time())
        elif old.get("message") == new["message"]:
            return
        new["type"] = names.CONDITION
        self.pod = await self._cluster.set_condition(self.pod, new)

    async def event(self, reason: str, message: str, *, warning: bool, key: str = "") -> None:
        """Record an Event once for each reason and `key`. Its name makes a second one fail."""
        meta, now = self.pod["metadata"], format_instant(time.time())
        digest = hashlib.sha256(f"{meta['uid']} {reason} {key}".encode()).hexdigest()[:16]
        about = {each: meta[each] for each in ("name", "namespace", "uid")}
        body = {
            "metadata": {
                "name": f"{meta['name'][:230].rstrip('.-')}.{digest}",
                "namespace": meta["namespace"],
            },
            "involvedObject": {"apiVersion": "v1", "kind": "Pod", **about},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:1024],
            "source": {"component": "decamp"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            with contextlib.suppress(Conflict):
                await self._cluster.create("Event", body)
        except ClusterError as error:  # Such as a namespace that is being deleted.
            log.warning("no Event for %s: %s", pods.full_name(self.pod), error)

    async def note_start(self) -> bool:
        """Whether its container has passed its startup probe. A restarted kubelet may forget."""
        status = pods.container_status(self.pod)
        attempt = str(status.get("restartCount", 0))
        if status.get("started") and pods.annotation(self.pod, names.STARTUP_LIMIT):
            changed = copy.deepcopy(dict(self.pod))
            changed["metadata"]["annotations"][names.STARTED_IN] = attempt
            await self.become(changed)
        return bool(status.get("started")) or pods.annotation(self.pod, names.STARTED_IN) == attempt

    async def mark_disrupted(self, reason: str, message: str) -> None:
        if pods.condition(self.pod, "DisruptionTarget").get("status") != "True":
            condition = {"type": "DisruptionTarget", "status": "True", "reason": reason}
            condition |= {"message": message, "lastTransitionTime": format_instant(time.time())}
            self.pod = await self._cluster.set_condition(self.pod, condition)

    async def replace(
        self, message: str, job: KubernetesObject | None, force: bool = False
    ) -> None:
        """Delete the pod, so that its owner makes another and counts no failure."""
        log.info("deleting pod %s: %s", pods.full_name(self.pod), message)
        await self.mark_disrupted(backoff.REPLACED, message[:1024])
        await self._cluster.delete("Pod", self.pod, **({"gracePeriodSeconds": 0} if force else {}))
        # Only now, since a pod that is not tracked and runs on would succeed uncounted.
        meta = self.pod["metadata"]
        found = await self._cluster.get("Pod", meta["name"], meta["namespace"])
        if found and pods.uid(found) == meta["uid"]:
            self.pod = found
            await self.untrack(job, stopped=False)
        await self.event("Replacing", message, warning=False)

    async def untrack(self, job: KubernetesObject | None, stopped: bool) -> None:
        if backoff.may_go_uncounted(self.pod, job, stopped):
            meta = self.pod["metadata"]
            others = [each for each in meta["finalizers"] if each != backoff.TRACKING]
            await self.become({**self.pod, "metadata": meta | {"finalizers": others}})

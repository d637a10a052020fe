"""Decides what becomes of the stop signal that a member's launcher holds.

All that this has done is known to the launcher or may be repeated, so the next agent starts over.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

import anyio

from decamp.events.kubernetes.disruption import KubernetesObject, disruption, disruption_by_kubelet
from decamp.events.notices import Notice
from decamp.events.pods import PodGroup
from decamp.events.reports import FailureKind, Phase
from decamp.events.sources.decoding import prose, withdrawal
from decamp.executors.agent.offline_saver import OfflineSaver
from decamp.executors.agent.pods import launchers
from decamp.executors.agent.pods.api import Api, NoAnswer
from decamp.executors.agent.shim_handle import ShimHandle
from decamp.executors.pods.container import PodContainer
from decamp.executors.pods.launcher import Launcher
from decamp.executors.shim import lease

log = logging.getLogger(__name__)

UNKNOWN, GONE, WHILE_SAVING = "Unknown", "PodGone", "StoppedWhileSaving"

_LOOK_EVERY = 0.1
_TO_ANSWER = 3.0
_NODE_STATUS_LAG = 1.0
"""The kubelet posts its shutdown to the Node while it is already stopping pods."""
_QUIET = 5.0
"""How long to wait for a save that no offline save foretells."""
_FOR_THE_HANDLER = 30.0
"""The time that is kept for the job's own handler. This and `_QUIET` are at most a quarter."""


@dataclass
class Termination:
    member: ShimHandle
    container: PodContainer
    group: PodGroup
    node: str
    api: Api
    offline_saver: OfflineSaver
    send: Callable[[Notice], None]

    async def run(self) -> None:
        """Wait for the signal and deal with it. Raises `LauncherGone`."""
        launcher = Launcher(self.container.pid, self.container.started)
        state = await launchers.ask(launcher.state)
        while state.stop == "none":
            state = await launchers.next_state(launcher, state)
        if state.stop == "passed":
            return
        came = time.time() - (lease.uptime() - state.stop_came)
        saving = self.member.record.phase in (Phase.SAVING, Phase.HELD)
        pod, reason = await self._find_reason()
        if saving and pod and not reason and "deletionTimestamp" not in pod["metadata"]:
            reason = WHILE_SAVING  # The save may be why its liveness probe has failed.
        if reason or state.disrupted:
            await launchers.ask(launcher.mark_disrupted)
            await self._hold(reason or UNKNOWN, came, self._deadline(pod, came))
        if not self.member.record.phase.gone:
            why = "no save has come" if reason or state.disrupted else "it is not disrupted"
            about = {"uid": self.member.id.job}
            log.info("pod %s gets its stop signal: %s", self._name, why, extra=about)
            await launchers.ask(launcher.pass_stop_on)

    @property
    def _name(self) -> str:
        return f"{self.group.namespace}/{self.container.name}"

    async def _find_reason(self) -> tuple[KubernetesObject | None, str | None]:
        """Without an answer the pod counts as disrupted, since a needless save loses nothing."""
        pod = None
        try:
            with anyio.fail_after(_TO_ANSWER):
                pod = await self.api.pod(self.group.namespace, self.container.name)
                if pod is None or pod["metadata"]["uid"] != self.container.pod:
                    return None, GONE
                if reason := disruption(pod, None) or disruption(pod, await self._job()):
                    return pod, reason
                if "deletionTimestamp" in pod["metadata"]:
                    return pod, None
                if reason := await self._ask_node(pod):
                    return pod, reason
            await anyio.sleep(_NODE_STATUS_LAG)
            with anyio.fail_after(_TO_ANSWER):
                return pod, await self._ask_node(pod)
        except (NoAnswer, TimeoutError) as error:
            log.warning("cannot tell why pod %s ends: %s", self._name, str(error) or "timed out")
            return pod, UNKNOWN

    async def _job(self) -> KubernetesObject | None:
        group = self.group
        job = (
            await self.api.job(group.namespace, group.owner) if group.owner_kind == "Job" else None
        )
        return job if job and job["metadata"]["uid"] == group.owner_uid else None

    async def _ask_node(self, pod: KubernetesObject) -> str | None:
        node = await self.api.node() or {}
        return disruption_by_kubelet(pod, self.group.container, node, datetime.now(UTC))

    def _deadline(self, pod: KubernetesObject | None, came: float) -> float:
        about = pod["metadata"] if pod else {}
        latest = came + float(about.get("deletionGracePeriodSeconds", self.container.grace))
        if "deletionTimestamp" not in about:
            return latest
        # That is earlier by the time of `preStop`. A kubelet that hears late gives the full period.
        deletion = datetime.fromisoformat(about["deletionTimestamp"]).timestamp()
        return min(deletion, latest) if deletion > came else latest

    async def _hold(self, reason: str, came: float, deadline: float) -> None:
        """Ask for a save, and return when the member has ended or none can be expected."""
        notice = Notice(
            kind="job.preempt",
            node=self.node,
            job=self.member.id.job,
            deadline=datetime.fromtimestamp(deadline, UTC),
            id=f"Pod/{self.container.pod}/{self.container.attempt}/evicted",
            reason=prose(f"Pod {self._name}", reason),
            labels={"reason": prose(reason)},
        )
        log.info("%s for %s: %s", notice.kind, notice.job, notice.reason, extra={"uid": notice.job})
        self.send(notice)
        quarter, answered = (deadline - came) / 4, self.member.record.answered
        pass_at = time.time() + min(_QUIET, quarter)
        try:
            while not (record := self.member.record).phase.gone:
                # Again each time, since the schedule forgets all when a node's notice ends.
                self.offline_saver.see(notice, self.member.id)
                save = self.offline_saver.schedule.save_for(self.member.id, notice.kind)
                failure = record.failure if record.answered != answered else None
                if record.phase in (Phase.SAVING, Phase.HELD):
                    pass_at = time.time() + min(_QUIET, quarter)  # Another method may follow.
                elif save and not (failure and failure.kind is not FailureKind.TRANSIENT):
                    lead = (save.before or 2 * _FOR_THE_HANDLER) / 2
                    if time.time() > deadline - min(_FOR_THE_HANDLER, quarter, lead):
                        return
                elif time.time() > min(pass_at, deadline - min(_FOR_THE_HANDLER, quarter)):
                    return
                await anyio.sleep(_LOOK_EVERY)
        finally:
            self.offline_saver.see(withdrawal(notice))

"""One pass over a group: tells the engine of its pods, and makes them match the answer."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.events.pods import Pod, PodGroup, PodStatus
from decamp.events.values import format_duration
from decamp.kubernetes import decisions, groups, obstacles, owners, pods, records, steering
from decamp.kubernetes.api import Cluster, ClusterError, Conflict, Missing
from decamp.kubernetes.cache import Group, PodCache
from decamp.kubernetes.engine_link import EngineLink, Unanswered
from decamp.kubernetes.mutation import LAUNCHER_WAIT, counts_rescues
from decamp.kubernetes.node_labels import NodeLabels
from decamp.kubernetes.obstacles import Obstacle
from decamp.kubernetes.pods import dig
from decamp.kubernetes.records import JobRecord, LiveJobs
from decamp.kubernetes.writer import PodWriter

log = logging.getLogger(__name__)

RETRY = 2.0
_ENGINE_WAIT = 3.0
"""How long a new pod stays gated for an engine that may only be restarting."""
_AGENT_WAIT = 60.0
_AFTER_EXIT = 5.0
_LONGEST_PAUSE = 60.0
_WARNINGS = ("Unsavable", "AgentSilent", "BackingOff", "Interrupted", "NodeLost", "Failed")
"""The codes of statuses whose Events are warnings."""
_COUNTS_AS_FAILURE = (
    "Its Job was made before it was labelled, or while decamp's webhook did not answer, so an "
    "eviction counts towards its backoffLimit; raise that, or make the Job again"
)


@dataclass(frozen=True)
class Parts:
    cluster: Cluster
    engine: EngineLink
    cache: PodCache
    jobs: LiveJobs
    nodes: NodeLabels


class Reconciler:
    def __init__(self, parts: Parts, key: str, group: Group) -> None:
        self._parts = parts
        self._cluster = parts.cluster
        self._key = key
        self._group = group
        # Taken before the owner is read, so that the owner is the newer, and explains a deletion.
        self._pods = dict(sorted(group.pods.items(), key=lambda it: (pods.created(it[1]), it[0])))
        self._departed = dict(group.departed)
        self._known = group.listed | {job.pod for job in parts.jobs.of(key).values()}
        self._owner: KubernetesObject | None = None
        self._again = math.inf

    async def run(self) -> float:
        """Returns the seconds after which the group needs another pass, if nothing changes."""
        identity, group = self._group.identity, self._group
        self._owner = await owners.fetch(self._cluster, identity) if identity else None
        refused = {uid: it for uid, pod in self._pods.items() if (it := await self._obstacle(pod))}
        if identity:
            members = [
                groups.describe(pod, self._owner, time.time())
                for uid, pod in self._pods.items()
                if uid not in refused
            ]
            try:
                await self._exchange(identity, members)
            except Unanswered as error:
                await self._without_engine(members, str(error))
            else:
                await self._with_engine(members)
        for uid, obstacle in refused.items():
            if pods.is_active(self._pods[uid]):
                with self._writing(self._pods[uid]) as writer:
                    await writer.give_up(obstacle)
        if not identity:
            group.departed.clear()
        group.told = {each for each in group.told if each[0] in group.pods}
        return self._again

    def _within(self, seconds: float) -> None:
        self._again = min(self._again, seconds)

    def _is_past(self, instant: float) -> bool:
        if (left := instant - time.time()) > 0:
            self._within(left)
        return left <= 0

    @contextlib.contextmanager
    def _writing(self, pod: KubernetesObject) -> Iterator[PodWriter]:
        """What goes wrong with one pod does not hold up the others."""
        try:
            yield PodWriter(self._cluster, pod)
        except ClusterError as error:
            if not isinstance(error, Conflict | Missing):
                log.warning("cannot change pod %s: %s", pods.full_name(pod), error)
            self._within(RETRY)

    async def _obstacle(self, pod: KubernetesObject) -> Obstacle | None:
        if not self._group.identity:
            return obstacles.NO_OWNER
        # A pod outlasts its owner for a moment, and stays the engine's until it has ended.
        if not (owners.owns(self._owner, pod) if self._owner else pods.uid(pod) in self._known):
            return obstacles.WRONG_OWNER
        handler = await self._cluster.runtime_handler(pod)
        if not pods.has_launcher(pod) and dig(self._owner, "spec", "template", "spec", "nodeName"):
            return obstacles.in_template(pod, handler)
        return obstacles.in_pod(pod, handler)

    async def _exchange(self, identity: PodGroup, members: list[Pod]) -> None:
        group, engine = self._group, self._parts.engine
        if group.synced is None:
            group.listed |= {it.pod for it in await engine.statuses(self._key) if it.pod}
        leaving = [self._describe_departed(pod) for pod in self._departed.values()]
        # A pod's end is told once, or a Job's thousands of finished pods would be told each time.
        told = [it for it in (*leaving, *members) if not it.ended or it.uid in group.listed]
        active = [it for it in members if pods.is_active(self._pods[it.uid])]
        superseded = self._parts.cache.is_superseded(identity, self._owner)
        awaited = owners.awaited(identity, self._owner, len(active), superseded)
        state = ([it.model_copy(update={"age": bool(it.age)}) for it in told], awaited)
        # An unmanaged pod's age is weighed against a waiting job's work. And only a later snapshot
        # tells the engine that a job has exited in a pod that stays.
        waits = any(it.pod is None for it in group.statuses)
        outgrown = waits and any(it.state == "unmanaged" for it in active)
        if state != group.synced or outgrown or any(it.code == "Exited" for it in group.statuses):
            group.listed |= {it.uid for it in told}
            newest = self._pods[members[-1].uid] if members else None
            await engine.sync(groups.job_spec(identity, self._owner, newest), told, awaited)
            group.synced, group.listed = state, {it.uid for it in told if not it.ended}
            if len(group.listed) < len(told):
                self._within(RETRY)
        for uid, pod in self._departed.items():
            if group.departed.get(uid) is pod:
                del group.departed[uid]
        group.statuses = await engine.statuses(self._key)
        group.unanswered_since = None

    def _describe_departed(self, pod: KubernetesObject) -> Pod:
        described = groups.describe(pod, self._owner, time.time(), exists=False)
        if pods.is_active(pod) and not pods.owner_reference(pod):
            # Its owner has let go of it, and it runs on.
            return described.model_copy(update={"state": "unmanaged", "ended": False})
        return described

    async def _with_engine(self, members: list[Pod]) -> None:
        statuses = self._group.statuses
        by_pod = {it.pod: it for it in statuses}
        before = self._parts.jobs.of(self._key)
        self._record_jobs()
        unknown = []
        for member in members:
            status = by_pod.get(member.uid)
            with self._writing(self._pods[member.uid]) as writer:
                if not pods.is_active(writer.pod):
                    await self._see_out(writer, member, status)
                elif status and status.action in ("replace", "remove"):
                    if member.state == "unmanaged":  # Or the next pod would be exempt too.
                        await records.end_exemption(self._cluster, writer.pod)
                    await writer.replace(status.message, self._owner, status.action == "remove")
                elif member.state == "unmanaged":
                    await self._report_unmanaged(writer)
                elif status:
                    await self._follow(writer, status)
                else:
                    unknown.append(member)
        if unknown:  # The engine has lost its records, or has not taken them in.
            self._group.synced = None
            for member in unknown:
                with self._writing(self._pods[member.uid]) as writer:
                    if self._is_past(pods.created(writer.pod) + 3 * _ENGINE_WAIT):
                        await writer.become(steering.released(writer.pod, "soon"))
            self._within(RETRY)
        if None in by_pod:  # Its owner may be deleted or finish, with no change to any pod.
            self._group.idle_pause = min(max(2 * self._group.idle_pause, 1.0), _LONGEST_PAUSE)
            self._within(self._group.idle_pause)
        await self._tell_decisions(before)

    def _record_jobs(self) -> None:
        before, jobs = self._parts.jobs.of(self._key), dict[str, JobRecord]()
        for status in self._group.statuses:
            job = jobs.get(status.uid) or before.get(status.uid, JobRecord("", ""))
            if pod := self._pods.get(status.pod or ""):
                # A pod that only waits for the job says nothing of the image that it ran in.
                digest = "" if status.restores else steering.digest_of(pod)
                next_pod = pods.is_active(pod) or job.pod not in self._pods
                job = JobRecord(pods.uid(pod) if next_pod else job.pod, digest or job.digest)
            jobs[status.uid] = job
        self._parts.jobs.set(self._key, jobs)

    async def _see_out(self, writer: PodWriter, member: Pod, status: PodStatus | None) -> None:
        if member.state == "disrupted" and not member.ended:
            # A Job that is resumed at once would otherwise leave no sign of its suspension.
            await writer.mark_disrupted(member.reason, "Its Job was suspended")
        await writer.untrack(self._owner, stopped=bool(status and status.restores))
        forced = writer.pod["metadata"].get("deletionGracePeriodSeconds") == 0
        if status and status.action == "remove" and not (member.ended or forced):
            await writer.replace(status.message, self._owner, force=True)
        elif status and not member.ended:
            await self._report(writer, status)

    async def _follow(self, writer: PodWriter, status: PodStatus) -> None:
        pod = writer.pod
        if status.action == "schedule":
            if pods.is_gated(pod):
                await self._parts.nodes.ensure(status.steering.avoid)
            digest = self._parts.jobs.of(self._key)[status.uid].digest if status.restores else ""
            start: names.Start = "restore" if status.restores else "soon"
            changed = steering.released(pod, start, status.steering, digest)
            await writer.become(steering.unpinned(changed))
        await self._report(writer, status)
        await self._check_start(writer, status.protected)
        if status.protected and self._owner and counts_rescues(self._owner):
            await self._tell_once(writer, "CountsAsFailure", _COUNTS_AS_FAILURE, warning=True)

    async def _report(self, writer: PodWriter, status: PodStatus) -> None:
        if status.code == "Exited":
            self._within(_AFTER_EXIT)
        await self._tell(
            writer, status.protected, status.code, status.message, status.code in _WARNINGS
        )

    async def _tell(
        self, writer: PodWriter, protected: bool, reason: str, message: str, warning: bool
    ) -> None:
        """Set the condition, and record an Event the first time that a pod has this reason."""
        await self._tell_once(writer, reason, message, warning)
        await writer.report(protected, reason, message)

    async def _tell_once(self, writer: PodWriter, reason: str, message: str, warning: bool) -> None:
        if (told := (pods.uid(writer.pod), reason)) not in self._group.told:
            await writer.event(reason, message, warning=warning)
            self._group.told.add(told)

    async def _report_unmanaged(self, writer: PodWriter) -> None:
        said = pods.condition(writer.pod, names.CONDITION).get("reason")
        if pods.has_launcher(writer.pod):
            await writer.give_up(obstacles.TOLD_UNPROTECTED)
        elif said is None and await records.is_exempt(self._cluster, writer.pod):
            await writer.give_up(obstacles.NO_AGENT)
            await records.end_exemption(self._cluster, writer.pod)
        elif said is None:
            await writer.give_up(obstacles.NO_LAUNCHER)

    async def _check_start(self, writer: PodWriter, protected: bool) -> None:
        """End a pod whose startup probe, which has no limit, is never going to pass."""
        pod, since = writer.pod, pods.running_since(writer.pod)
        waits = pods.annotation(pod, names.START) == "restore"
        if since is None or waits or await writer.note_start():
            return
        running = [it for it in self._group.statuses if it.pod == pods.uid(pod) and it.running]
        limit = pods.annotation(pod, names.STARTUP_LIMIT) or ""
        allowed = int(limit) if limit.isdecimal() else None
        # The condition last changed when the job began to run, or the wait for a checkpoint ended.
        changed = pods.condition(pod, names.CONDITION).get("lastTransitionTime")
        since = max(since + LAUNCHER_WAIT, pods.instant(changed) if changed else 0)
        if protected or running:
            # A dead node's pod keeps its last status. Only the engine can tell, and not at once.
            if self._group.unanswered_since or any(it.code == "AgentSilent" for it in running):
                return
            since += _AGENT_WAIT
        elif pods.needs_entrypoint(pod):
            if self._is_past(since + max(_AGENT_WAIT - LAUNCHER_WAIT, allowed or 0)):
                await records.exempt_next(self._cluster, pod)
                await writer.replace(f"It cannot start: {obstacles.NO_AGENT.message}", self._owner)
            return
        if allowed is not None and self._is_past(since + allowed):
            words = f"Its startup probe has not passed in the {format_duration(allowed)} it allows"
            await writer.event("StartupFailed", words, warning=True)
            await self._cluster.delete("Pod", pod)

    async def _without_engine(self, members: list[Pod], cause: str) -> None:
        group = self._group
        if group.unanswered_since is None:
            group.unanswered_since = time.time()
        if not self._is_past(group.unanswered_since + _ENGINE_WAIT):
            self._within(0.5)
            return
        everyone = [*members, *map(self._describe_departed, self._departed.values())]
        accounted = {it.uid for it in everyone if it.state in ("live", "deleted")}
        waiting = sum(job.pod not in accounted for job in self._parts.jobs.of(self._key).values())
        message = f"decamp's engine does not answer ({cause[:300]})"
        for member in members:
            with self._writing(self._pods[member.uid]) as writer:
                if not pods.is_active(writer.pod):
                    await self._see_out(writer, member, None)
                elif member.state == "unmanaged":
                    await self._report_unmanaged(writer)
                elif member.state == "gated" and (waiting := waiting - 1) >= 0 and not member.fresh:
                    words = (
                        f"This pod waits, since it may have a checkpoint and {message}. "
                        f"To start afresh instead, annotate it with {names.FRESH}=true."
                    )
                    await self._tell(writer, False, "WaitingForEngine", words, True)
                else:
                    if member.state == "gated" or member.fresh:
                        await writer.become(steering.released(writer.pod, "soon"))
                    protected = pods.condition(writer.pod, names.CONDITION).get("status") == "True"
                    # In each pass, since the first try often conflicts with the scheduler's change.
                    if pods.annotation(writer.pod, names.START) == "soon" and not protected:
                        words = f"Not protected yet: {message}."
                        await self._tell(writer, False, "EngineUnavailable", words, True)
                    await self._check_start(writer, protected)
        if self._parts.engine.answers:  # It is up, and has failed only this group.
            log.warning("the engine has not taken the pods of group %s: %s", self._key, cause)
            self._within(5 * RETRY)

    async def _tell_decisions(self, before: dict[str, JobRecord]) -> None:
        known = self._departed | self._pods
        while self._group.decisions:
            decision = self._group.decisions[0]
            uids = [it.pod for it in self._group.statuses if it.uid == decision.uid]
            uids += [job.pod for uid, job in before.items() if uid == decision.uid]
            theirs = [known[uid] for uid in uids if uid in known]
            if theirs and (event := decisions.event_for(decision)):
                pod = max(
                    theirs,
                    key=lambda it: (it["spec"].get("nodeName") == decision.node, pods.created(it)),
                )
                await PodWriter(self._cluster, pod).event(
                    event.reason, decision.message, warning=event.warning, key=event.key
                )
            del self._group.decisions[0]

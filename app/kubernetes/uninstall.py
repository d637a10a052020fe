"""Leaves every pod able to go on once decamp is gone."""

import contextlib
import functools
from collections.abc import Callable

import anyio

from decamp import client
from decamp.errors import DecampError
from decamp.events.api import Query
from decamp.events.bus import Address, BusError
from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.events.pods import PodStatus
from decamp.events.retry import is_a, keep_trying
from decamp.kubernetes import groups, lease, obstacles, owners, pods
from decamp.kubernetes.api import Cluster, ClusterError, Conflict, Missing
from decamp.kubernetes.writer import PodWriter

_LEASE_SECONDS = 300
"""The controller stays away for this long, in which Helm deletes it."""
_AT_ONCE = 16
_ROUNDS = 5
"""A pod that was being admitted appears only after the first listing."""
_SETTLE = 2 * lease.RENEW
"""In this time the controller sees that it has lost the Lease, and the webhook falls out of use."""


async def release_cluster(
    cluster: Cluster, webhook: str, address: Address | None, say: Callable[[str], None]
) -> None:
    if not await cluster.delete("MutatingWebhookConfiguration", {"metadata": {"name": webhook}}):
        say(f"there is no webhook {webhook!r}; unless it was deleted before, check --webhook")
    ours = lease.Lease(cluster, "uninstall", _LEASE_SECONDS)

    async def take_lease() -> None:
        await keep_trying(lambda: ours.take(force=True), is_a(Conflict), pause=0.1, patience=30)

    await take_lease()
    await anyio.sleep(_SETTLE)
    statuses, seen, replaced = await _ask_engine(address, say), set[str](), set[str]()
    limiter, failures = anyio.Semaphore(_AT_ONCE), list[str]()

    async def release(pod: KubernetesObject) -> None:
        try:
            async with limiter:
                attempt = functools.partial(_release, cluster, pod, statuses.get(pods.uid(pod)))
                if await keep_trying(attempt, is_a(ClusterError), pause=0.2, patience=10):
                    replaced.add(pods.uid(pod))
        except ClusterError as error:
            failures.append(f"{pods.full_name(pod)}: {error}")

    def is_ours(pod: KubernetesObject) -> bool:
        return pods.has_launcher(pod) and pods.is_active(pod) and pods.uid(pod) not in seen

    for _ in range(_ROUNDS):
        if not (found := (await cluster.find("Pod", is_ours))[0]):
            break
        seen.update(map(pods.uid, found))
        async with anyio.create_task_group() as tasks:
            for pod in found:
                tasks.start_soon(release, pod)
        await take_lease()
    else:
        failures.append(f"pods are still being changed; is {webhook!r} the webhook's name?")
    if failures:
        raise DecampError(
            f"not every pod could be released, so run this again: {'; '.join(failures[:5])}"
        )
    say(f"{len(seen) - len(replaced)} pods go on unprotected, and {len(replaced)} were replaced")


async def _ask_engine(address: Address | None, say: Callable[[str], None]) -> dict[str, PodStatus]:
    """Only the engine knows in which pods a run has ended, or has only just begun."""
    with anyio.move_on_after(5), contextlib.suppress(BusError, DecampError):
        if address:
            async with client.connect(address) as engine:
                statuses = (await engine.query(Query(about="pods"))).pods
            return {it.pod: it for it in statuses if it.pod}
    say("no engine answers, so a pod whose job has just been saved may be left idle; delete it")
    return {}


def _needs_decamp(pod: KubernetesObject, status: PodStatus | None) -> bool:
    """Whether the pod's job does not run, and could not be started in it without decamp."""
    if status and status.action in ("replace", "remove"):
        return True
    if status and status.protected:
        return False
    protected = pods.condition(pod, names.CONDITION).get("status") == "True"
    if pods.container_status(pod).get("started") or (protected and pods.running_since(pod)):
        return False
    steered = pods.annotation(pod, names.STEERED) and not pod["spec"].get("nodeName")
    # A restore that is called off ends the container, which a Job would count as a failure.
    restores = pods.annotation(pod, names.START) == "restore" and not pods.is_gated(pod)
    return bool(steered or restores or pods.needs_entrypoint(pod))


async def _release(cluster: Cluster, listed: KubernetesObject, status: PodStatus | None) -> bool:
    """Returns whether the pod was replaced."""
    pod = await cluster.get("Pod", listed["metadata"]["name"], listed["metadata"]["namespace"])
    if not (pod and pods.uid(pod) == pods.uid(listed)):
        return False
    writer, group = PodWriter(cluster, pod), groups.group_of(pod)
    owner = await owners.fetch(cluster, group) if group else None
    with contextlib.suppress(Missing):
        if not pods.is_active(pod):  # An earlier attempt may have got as far as to delete it.
            await writer.untrack(owner, stopped=False)
            return True
        # It is not released first, or it might start from the beginning only to be deleted.
        if group and _needs_decamp(pod, status):
            await writer.replace("decamp is being uninstalled, and this pod needs it", owner)
            return True
        await writer.give_up(obstacles.UNINSTALLED)
    return False

"""What a pod's spec and its running launcher say about the container that is saved."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Literal

from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.events.model import JobSpec, Owner
from decamp.executors.linux import processes
from decamp.executors.pods.container import PodContainer, Volume

_EPHEMERAL = ("emptyDir", "ephemeral")
_PROJECTED = ("configMap", "downwardAPI", "projected", "secret", "image")


def container_name(pod: KubernetesObject) -> str:
    named = pod["metadata"].get("annotations", {}).get(names.CONTAINER)
    return str(named or pod["spec"]["containers"][0]["name"])


def asks_for(pod: KubernetesObject, vendor: str) -> bool:
    limits = _container(pod).get("resources", {}).get("limits", {})
    return any(name.startswith(vendor) and count != "0" for name, count in limits.items())


def volumes(pod: KubernetesObject, created: Mapping[str, float]) -> Iterator[Volume]:
    kinds = {each["name"]: _kind(each) for each in pod["spec"].get("volumes", ())}
    for mount in _container(pod).get("volumeMounts", ()):
        if (name := mount["name"]) not in (names.VOLUME, names.INFO_VOLUME):
            yield Volume(
                name=name,
                path=PurePosixPath("/", mount["mountPath"]),
                kind=kinds[name],
                read_only=mount.get("readOnly", False) or kinds[name] == "projected",
                sidecars_since=sidecars_since(pod, name, created),
            )


def sidecars_since(
    pod: KubernetesObject, volume: str | None, created: Mapping[str, float]
) -> float | None:
    """Return the time after which only sidecars have written to a volume, or None if none can.

    With no volume it is for /dev/shm. `created` has the times of the running containers.
    """

    def writes(container: KubernetesObject) -> bool:
        mounts = container.get("volumeMounts", ())
        return not volume or any(it["name"] == volume and not it.get("readOnly") for it in mounts)

    inits = [it for it in pod["spec"].get("initContainers", ()) if it["name"] != names.VOLUME]
    once = {it["name"] for it in inits if it.get("restartPolicy") != "Always"}
    writers = {it["name"] for it in (*inits, *pod["spec"]["containers"]) if writes(it)}
    if not writers - once - {container_name(pod)}:
        return None
    # Init containers run in order, and nothing that follows one is made until it has ended.
    order = [it["name"] for it in (*inits, *pod["spec"]["containers"])]
    last = max(map(order.index, writers & once), default=None)
    if last is None:
        return 0.0
    return min(created[it] for it in order[last + 1 :] if it in created)


def _container(pod: KubernetesObject) -> KubernetesObject:
    containers: list[KubernetesObject] = pod["spec"]["containers"]
    return next(each for each in containers if each["name"] == container_name(pod))


def _kind(volume: KubernetesObject) -> Literal["ephemeral", "projected", "persistent"]:
    if any(each in volume for each in _EPHEMERAL):
        return "ephemeral"
    # An inline CSI volume that cannot be written holds secrets or certificates, as a rule.
    is_filled = any(each in volume for each in _PROJECTED) or volume.get("csi", {}).get("readOnly")
    return "projected" if is_filled else "persistent"


def complete(spec: JobSpec, container: PodContainer, gpus: int) -> JobSpec | None:
    """Add what the kernel says of the launcher, or return None if that has ended.

    The environment is left out, since a spec reaches the store and the engine.
    """
    status, cwd = processes.status(container.pid), processes.working_folder(container.pid)
    process = processes.look(container.pid)
    if not (process and process.started == container.started and cwd and "Umask" in status):
        return None
    uid, gid = (int(status[name].split()[0]) for name in ("Uid", "Gid"))
    owner = Owner(uid=uid, gid=gid, groups=tuple(map(int, status["Groups"].split())))
    own = {"owner": owner, "cwd": cwd, "umask": int(status["Umask"], 8), "gpus": gpus}
    return spec.model_copy(update=own)

"""Compatibility checks that no rule can override. Placement runs them, and so does the executor.

All are pure functions of what the caller measured. Each refusal has a stable code.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from decamp.events.model import SAVE_AND_EXIT, Host, Image, JobSpec, NodeInfo, Origin
from decamp.events.pods import PODS
from decamp.events.reports import Failure, FailureKind
from decamp.events.unsupported import INSTEAD, UnsupportedFeature, refusal_for
from decamp.events.values import format_size

CHECKPOINT_DRIVER = 570
REMAP_DRIVER = 580
HOST_MEMORY_MARGIN = 1.05

_FEATURES = {
    "runc": "it cannot run containers; install runc there, and run its executor as root",
    "bridge": "it gives no job an address of its own; give its executor --bridge",
    SAVE_AND_EXIT: "its executor is too old for --saves-and-exits; upgrade decamp there",
}


def refuse_job(spec: JobSpec, node: NodeInfo) -> Failure | None:
    """Why the node will not run this job at all."""
    if node.allocation not in (None, spec.name):
        return Failure(code="allocation", message=f"a scheduler gave it to {node.allocation}")
    if spec.pod and PODS not in node.features:
        return Failure(code="no_pods", message="it is not an agent for pods")
    if PODS in node.features and not spec.pod:
        return Failure(code="pods_only", message="it runs only the jobs of pods")
    for feature in sorted(spec.needs - node.features):
        return Failure(code=f"no_{feature}", message=_FEATURES[feature])
    if spec.pod:  # Kubernetes has decided as whom it runs.
        return None
    if node.uid not in (0, spec.owner.uid):
        message = (
            f"its executor runs as user {node.uid}, so it cannot start user {spec.owner.uid}'s"
        )
        return Failure(code="other_owner", message=f"{message} job")
    if spec.owner.uid == 0 and not node.allow_root:
        message = (
            "it runs no job as root; submit as another user, or give the executor --allow-root"
        )
        return Failure(code="root_not_allowed", message=message)
    return None


def refuse_dump(
    host: Host,
    gpus: Sequence[str],
    *,
    obstacles: Iterable[UnsupportedFeature] = (),
    gpu_bytes: int = 0,
    host_free: int | None = None,
) -> Failure | None:
    """Why CRIU must not touch a member that holds these GPUs."""
    if host.criu is None:
        return Failure(code="no_criu", message=f"CRIU cannot run on this node; {INSTEAD}")
    if gpus and _version(host.driver)[:1] < (CHECKPOINT_DRIVER,):
        message = f"driver {host.driver} cannot checkpoint, {CHECKPOINT_DRIVER} can; {INSTEAD}"
        return Failure(code="driver_too_old", message=message)
    mig: list[UnsupportedFeature] = ["mig" for gpu in host.gpus if gpu.mig and gpu.uuid in gpus]
    for obstacle in (*mig, *obstacles):
        return refusal_for(obstacle)
    if host_free is not None and host_free < gpu_bytes * HOST_MEMORY_MARGIN:
        message = (
            f"the job's {format_size(gpu_bytes)} of GPU memory must pass through host memory, "
            f"and only {format_size(host_free)} is spare"
        )
        return Failure(code="host_memory", message=message, kind=FailureKind.TRANSIENT)
    return None


def refuse_restore(
    image: Image,
    host: Host,
    gpus: Sequence[str],
    *,
    gpu_free: Mapping[str, int] | None = None,
    changed_files: Sequence[str] = (),
) -> Failure | None:
    """Why this image cannot be restored on these GPUs of this host."""
    origin = image.origin
    if origin.host.store != host.store:
        return Failure(code="other_store", message="it uses another store than the image is in")
    if image.method == "application":
        return None
    return (
        _refuse_processor(origin.host, host)
        or _refuse_gpus(origin, host, gpus)
        or _refuse_software(origin.host, host, changed_files)
        or _refuse_memory(origin, gpus, gpu_free or {})
    )


def gpu_map(origin: Origin, host: Host, gpus: Sequence[str]) -> dict[str, str]:
    """Map old UUIDs to new for every GPU the job sees, as the driver requires. Empty if unchanged.

    A job that sees only its own GPUs numbers them in the driver's order. The map keeps that order,
    so that a number means the same GPU to a moved process and to one that starts later.
    """
    saw, sees = _seen(origin, origin.host, origin.gpus), _seen(origin, host, gpus)
    pairs: dict[str, str] = {}
    if not origin.own_gpus_only:
        pairs |= zip(origin.gpus, gpus, strict=True)
        pairs |= {uuid: uuid for uuid in saw if uuid in sees and uuid not in (*pairs, *gpus)}
    spare = [uuid for uuid in sees if uuid not in pairs.values()]
    pairs |= zip([uuid for uuid in saw if uuid not in pairs], spare, strict=True)
    return pairs if any(old != new for old, new in pairs.items()) else {}


def _refuse_processor(was: Host, host: Host) -> Failure | None:
    if was.arch != host.arch:
        return Failure(code="cpu_arch", message=f"it is {host.arch}; the image is {was.arch}")
    if missing := sorted(was.cpu_features - host.cpu_features):
        return Failure(code="cpu_features", message=f"its CPU lacks {', '.join(missing[:8])}")
    if host.criu is None:
        return Failure(code="no_criu", message="CRIU cannot run there")
    if _version(host.criu)[:2] < _version(was.criu)[:2]:
        message = f"its CRIU {host.criu} is older than the {was.criu} that wrote the image"
        return Failure(code="criu_too_old", message=message)
    return None


def _refuse_gpus(origin: Origin, host: Host, gpus: Sequence[str]) -> Failure | None:
    was = origin.host
    if not origin.gpus:
        return None
    if not origin.own_gpus_only and len(was.gpus) != len(host.gpus):
        message = f"it has {len(host.gpus)} GPUs; the image was made among {len(was.gpus)}"
        return Failure(code="gpu_count", message=message)
    if len(origin.gpus) != len(gpus):
        message = f"it offers {len(gpus)} GPUs; the job held {len(origin.gpus)}"
        return Failure(code="gpu_count", message=message)
    saw, sees = (
        _chips(was, _seen(origin, was, origin.gpus)),
        _chips(host, _seen(origin, host, gpus)),
    )
    if sorted(saw) != sorted(sees):
        have, need = (", ".join(sorted(set(each))) for each in (sees, saw))
        return Failure(code="gpu_type", message=f"it has {have}; the image needs {need}")
    if saw != sees or not (origin.own_gpus_only or _chips(was, origin.gpus) == _chips(host, gpus)):
        return Failure(code="gpu_order", message="its GPU types are in another order")
    if origin.own_gpus_only and not host.can_isolate(gpus):
        message = (
            "it cannot hide its other GPUs from a job, as the image needs; upgrade its executor"
        )
        return Failure(code="gpu_isolation", message=message)
    if was.driver != host.driver:
        message = f"it has driver {host.driver}; the image needs {was.driver}"
        return Failure(code="driver_version", message=message)
    if _version(host.driver)[:1] < (REMAP_DRIVER,) and gpu_map(origin, host, gpus):
        message = f"other GPUs need driver {REMAP_DRIVER} or later, not {host.driver}"
        return Failure(code="no_remap", message=message)
    return refuse_dump(host, gpus)


def _refuse_software(was: Host, host: Host, changed_files: Sequence[str]) -> Failure | None:
    for name, version in was.versions.items():
        if (declared := host.versions.get(name)) != version:
            message = f"it declares {name} {declared or 'nowhere'}; the image ran with {version}"
            return Failure(code="version_changed", message=message, kind=FailureKind.CHANGED)
    if changed_files:
        message = f"files that the job had mapped have changed: {', '.join(changed_files[:5])}"
        return Failure(code="files_changed", message=message, kind=FailureKind.CHANGED)
    return None


def _refuse_memory(origin: Origin, gpus: Sequence[str], free: Mapping[str, int]) -> Failure | None:
    if not gpus or not all(uuid in free for uuid in gpus):
        return None
    if (spare := sum(free[uuid] for uuid in gpus)) < origin.gpu_bytes:
        message = (
            f"{format_size(spare)} of GPU memory is free; "
            f"the image needs {format_size(origin.gpu_bytes)}"
        )
        return Failure(code="gpu_memory", message=message, kind=FailureKind.TRANSIENT)
    return None


def _seen(origin: Origin, host: Host, gpus: Sequence[str]) -> list[str]:
    """List the GPUs visible to an image's job when it holds `gpus`, in the driver's order."""
    order = {gpu.uuid: position for position, gpu in enumerate(host.gpus)}
    if origin.own_gpus_only:
        return sorted(gpus, key=lambda uuid: order.get(uuid, len(order)))
    return list(order)


def _chips(host: Host, uuids: Sequence[str]) -> list[str]:
    chips = {gpu.uuid: gpu.chip for gpu in host.gpus}
    return [chips.get(uuid, "a missing GPU") for uuid in uuids]


@lru_cache(maxsize=256)
def _version(text: str | None) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text or ""))

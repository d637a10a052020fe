"""Which of the node's GPUs a job can see.

A moved process keeps its environment, so the environment cannot name GPUs. The job can open only
its own GPUs' devices instead, and CUDA and NVML then number those from 0, on every node.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from decamp.events.commands import Prepare
from decamp.events.model import Host, JobSpec
from decamp.executors.isolation import nvidia, sandbox
from decamp.executors.linux import init
from decamp.executors.protocol.failures import Failed
from decamp.executors.state.member_dir import NodeConfig

_MARKER = sandbox.HOME / "own-gpus-only"
"""It exists only in the mount namespace of a shim that has hidden the other GPUs."""
_MS_NODEV, _MS_REMOUNT = 0x4, 0x20


def restrict(command: Prepare, node_config: NodeConfig) -> None:
    """Hide the other GPUs from a job that starts anew. A CRIU image's manifest decides for it."""
    if (command.image and command.image.method == "criu") or not node_config.sandboxed:
        return
    if command.adopt:  # Its processes have already seen, and numbered, all of them.
        return
    # Its scheduler may have given it a MIG instance.
    if node_config.allocated and not command.gpus:
        return
    if node_config.host.can_isolate(command.gpus) and not _may_use_mps(command.spec):
        hide_others(command.gpus, node_config.host)


def is_restricted(command: Prepare, node_config: NodeConfig) -> bool:
    """Whether the run that this `Prepare` began sees only its own GPUs."""
    return bool(command.pod) or (node_config.sandboxed and _MARKER.exists())


def variables(command: Prepare, node_config: NodeConfig) -> dict[str, str]:
    """Return the variables that select a job's GPUs, by number if possible, as vLLM requires."""
    if command.pod:  # The kubelet has selected them.
        return {}
    if is_restricted(command, node_config):
        return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(len(command.gpus))))}
    if node_config.sandboxed or not command.gpus or _may_use_mps(command.spec):
        return {"CUDA_VISIBLE_DEVICES": ",".join(command.gpus)}
    # Without a sandbox the job's processes never move, so the node's own numbers stay right.
    uuids = [gpu.uuid for gpu in node_config.host.gpus]
    numbers = ",".join(str(uuids.index(uuid)) for uuid in command.gpus)
    return {"CUDA_VISIBLE_DEVICES": numbers, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def hide_others(gpus: Sequence[str], host: Host) -> None:
    """Make all other GPUs' devices fail to open under the job's root."""
    try:
        _bar(sandbox.ROOT / device.relative_to("/") for device in other_devices(gpus, host))
        _MARKER.touch()
    except OSError as error:
        raise Failed("sandbox_failed", f"cannot hide the node's other GPUs: {error}") from error


def other_devices(gpus: Sequence[str], host: Host) -> list[Path]:
    """List the devices to hide. A job without GPUs gets none at all, so it can never hold one."""
    if not gpus:
        return nvidia.devices()
    own = {f"nvidia{gpu.minor}" for gpu in host.gpus if gpu.uuid in gpus}
    devices = (each for each in nvidia.devices() if each.name.removeprefix("nvidia").isdigit())
    return [each for each in devices if each.name not in own]


def hide_from_self(devices: Sequence[Path]) -> None:
    """Give the calling process, which is about to exec, the job's view of the GPUs."""
    if devices:
        init.call("unshare", init.CLONE_NEWNS)
        sandbox.mount(None, Path("/"), None, init.MS_REC | init.MS_SLAVE)
        _bar(devices)


def _bar(devices: Iterable[Path]) -> None:
    """Remount devices as nodev. They stay in place, or the driver would try to recreate them."""
    for device in filter(Path.exists, devices):
        sandbox.mount(str(device), device, None, init.MS_BIND)
        sandbox.mount(None, device, None, _MS_REMOUNT | init.MS_BIND | _MS_NODEV)


def _may_use_mps(spec: JobSpec) -> bool:
    """Whether the job may be an MPS client, which sees the server's numbering and needs UUIDs."""
    pipes = Path(spec.env.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
    return bool(spec.gpus) and os.path.lexists(pipes / "control")

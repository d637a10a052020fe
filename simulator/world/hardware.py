"""Descriptions of nodes and jobs, with plausible values for all that is left out."""

from collections.abc import Sequence
from typing import Any

from decamp.events.commands import OfflineSave
from decamp.events.model import (
    PACKS,
    SAVE_AND_EXIT,
    Gpu,
    Host,
    JobSpec,
    Lease,
    NodeInfo,
    Owner,
    Server,
)

NO_HEARTBEAT = 1e9
"""A node with this interval is never found silent, and is sent no command twice."""
HEARTBEAT: float = NodeInfo.model_fields["heartbeat"].default
"""The interval of a real executor, unless it is given another."""

CHIP = "NVIDIA H100 80GB HBM3"
DRIVER = "580.95.05"
_OWNER = Owner(uid=1000, gid=1000)
_FEATURES = frozenset({Lease.FEATURE, OfflineSave.GANG_FEATURE, PACKS, SAVE_AND_EXIT})


def node_info(
    name: str,
    *,
    gpus: int = 0,
    chip: str = CHIP,
    gpu_memory: int = 80 * 2**30,
    driver: str = DRIVER,
    criu: str | None = "4.2",
    uuids: Sequence[str] = (),
    **fields: Any,
) -> NodeInfo:
    """Build a `NodeInfo`, with `fields` passed on. Nodes with the same `uuids` share a machine."""
    uuids = uuids or [f"GPU-{name}-{index}" for index in range(gpus)]
    host = Host(
        store="store",
        criu=criu,
        driver=driver if uuids else None,
        gpus=tuple(Gpu(uuid=uuid, chip=chip, memory=gpu_memory) for uuid in uuids),
    )
    if fields.setdefault("heartbeat", NO_HEARTBEAT) < NO_HEARTBEAT:
        fields.setdefault("features", _FEATURES)
    return NodeInfo(name=name, boot_id="", state_id="", host=host, **fields)


def job_spec(name: str, *, port: int | None = None, **fields: Any) -> JobSpec:
    """Build a `JobSpec` with a dummy command, with `fields` passed on."""
    fields.setdefault("owner", _OWNER)
    if port:
        fields["server"] = Server(port=port)
    return JobSpec(name=name, command=("simulated",), **fields)

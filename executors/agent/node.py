"""A node's settings from the operator, and what it detects about its own machine."""

import contextlib
import logging
import os
import shutil
import socket
import stat
from dataclasses import dataclass, field
from pathlib import Path

from anyio import to_thread
from pydantic import ValidationError

from decamp.events.commands import OfflineSave
from decamp.events.limits import oversized_host
from decamp.events.model import ADOPT, PACKS, SAVE_AND_EXIT, Capacity, Host, Lease, NodeInfo
from decamp.events.values import describe_invalid
from decamp.executors.agent import selftest
from decamp.executors.cuda import checkpoint
from decamp.executors.images import ImageError, bucket_config
from decamp.executors.images.prefetch_cache import PrefetchCache
from decamp.executors.images.store import TIMEOUT, Access, locate, open_store
from decamp.executors.isolation import network, sandbox
from decamp.executors.linux import inventory
from decamp.executors.protocol.failures import ExecutorError
from decamp.executors.runtimes import runc
from decamp.executors.state.member_dir import NodeConfig, node_config_file, parse
from decamp.executors.state.state_dir import write

log = logging.getLogger(__name__)

_DEFAULTS = {name: each.default for name, each in NodeInfo.model_fields.items()}


@dataclass(frozen=True)
class Settings:
    """An executor's settings. Most fields mean the same as in `NodeInfo` and `Host`."""

    node: str
    store: str
    state_dir: Path
    labels: dict[str, str] = field(default_factory=dict)
    capacity: Capacity = _DEFAULTS["capacity"]
    allow_root: bool = False
    instance_id: str | None = None
    pool: str | None = None
    cpus: float | None = None
    memory: int | None = None
    """By default these two are what the machine has. An allocation sets no bound."""
    price: float | None = None
    notice: float | None = None
    save_rate: float = _DEFAULTS["save_rate"]
    parallel_saves: int = _DEFAULTS["parallel_saves"]
    store_bandwidth: float | None = None
    heartbeat: float = _DEFAULTS["heartbeat"]
    versions: dict[str, str] = field(default_factory=dict)
    key_file: Path | None = None
    store_timeout: float = TIMEOUT
    private: tuple[Path, ...] = ()
    """Files or folders of credentials, to hide from jobs."""
    spared: tuple[Path, ...] = ()
    address: str = field(default_factory=socket.gethostname)
    bridge: str | None = None
    """A Linux bridge that leads to the other nodes' bridges."""
    allocation: str | None = None
    offered_gpus: tuple[str, ...] | None = None
    descriptors: tuple[int, ...] = ()
    gpu_library: bool = False


class Node:
    def __init__(self, state_dir: Path, info: NodeInfo, node_config: NodeConfig) -> None:
        self.state_dir = state_dir
        self.info = info
        """What the engine is told."""
        self.node_config = node_config
        """What the shims are told."""
        self._host, self._no_criu = info.host, info.no_criu
        self._wants_library = node_config.gpu_library

    async def open(self) -> None:
        if cache := self.node_config.access.cache:
            await to_thread.run_sync(PrefetchCache(cache).clear)
        await self._offer(self._host)

    async def look_again(self) -> bool:
        """Read the GPUs and their driver again, and return whether they have changed."""
        driver, gpus = await to_thread.run_sync(inventory.read_gpus, abandon_on_cancel=True)
        host = self._host.model_copy(update={"driver": driver, "gpus": gpus})
        if changed := host != self._host:
            await self._offer(host)
        return changed

    async def _offer(self, found: Host) -> None:
        """Update the node's info and config for this host, without CRIU if the self-test fails."""
        if found.gpus:
            await to_thread.run_sync(checkpoint.make_devices, abandon_on_cancel=True)
        unproven = await selftest.prove(
            self.state_dir, self.node_config.model_copy(update={"host": found})
        )
        host = found.model_copy(update={"criu": None}) if unproven else found
        config = self.node_config.model_copy(update={"host": host})
        library = self._wants_library and await selftest.prove_library(self.state_dir, config)
        self.node_config = config.model_copy(update={"gpu_library": library})
        await write(node_config_file(self.state_dir), self.node_config.model_dump_json())
        self.info = self.info.model_copy(
            update={"host": host, "no_criu": unproven or self._no_criu}
        )
        self._host = found


def survey(settings: Settings, state_id: str, watches: bool) -> tuple[NodeInfo, NodeConfig]:
    """Inspect the machine, and return its info for the engine and config for shims. It blocks."""
    criu, no_criu = inventory.probe_criu()
    if no_sandbox := sandbox.obstacle():
        log.warning("jobs will run without a sandbox, and can only save themselves: %s", no_sandbox)
        criu, no_criu = None, no_criu or no_sandbox
    elif no_criu:
        log.warning("jobs can only save themselves: %s", no_criu)
    access = _access(settings)
    try:
        location, store_id = _find_store(settings, access)
        host = inventory.read_host(store_id, criu, settings.versions)
        declared = {name: getattr(settings, name) for name in _DEFAULTS if hasattr(settings, name)}
        info = NodeInfo(
            name=settings.node,
            boot_id=inventory.boot_id(),
            state_id=state_id,
            host=host,
            uid=os.geteuid(),
            no_criu=no_criu,
            watches=watches,
            features=_features(settings, no_sandbox),
            **declared | _resources(settings),
        )
    except ImageError as error:
        raise ExecutorError(str(error)) from None
    except ValidationError as error:
        raise ExecutorError(f"bad setting: {describe_invalid(error)}") from None
    if cause := oversized_host(host):
        raise ExecutorError(cause)
    of_store = (
        bucket_config.credential_files(location)
        if bucket_config.is_bucket(location)
        else [Path(location)]
    )
    hidden = (*of_store, settings.state_dir, *settings.private, *filter(None, [access.key_file]))
    program = shutil.which("criu") if criu else None
    return info, NodeConfig(
        store=location,
        access=access,
        host=host,
        criu=program and str(Path(program).absolute()),
        sandboxed=not no_sandbox,
        bridge=settings.bridge,
        address=settings.address,
        allocated=settings.allocation is not None,
        hidden=tuple(path.resolve() for path in hidden),
        spared=settings.spared,
        descriptors=settings.descriptors,
        gpu_library=settings.gpu_library,
    )


def _resources(settings: Settings) -> dict[str, float]:
    if settings.allocation:  # Its scheduler has already decided that the job fits.
        return {}
    return {
        "cpus": inventory.cpus_for_jobs() if settings.cpus is None else settings.cpus,
        "memory": inventory.memory_for_jobs() if settings.memory is None else settings.memory,
    }


def _find_store(settings: Settings, access: Access) -> tuple[str, str]:
    """Return the store's location and id. A store used before is never recreated or replaced.

    If that store is unavailable, the executor still starts, since it may have jobs to manage.
    """
    location, file, known = locate(settings.store), node_config_file(settings.state_dir), None
    with contextlib.suppress(FileNotFoundError, ValueError):
        if (last := parse(NodeConfig, file.read_bytes(), file)).store == location:
            known = last.host.store
    try:
        return location, open_store(location, access, create=True, expect=known).id
    except ImageError as error:
        if known is None or error.failure.code != "store_unavailable":
            raise
        log.warning("%s; to use a new store there, stop the executor and remove %s", error, file)
        return location, known


def _features(settings: Settings, no_sandbox: str | None) -> frozenset[str]:
    features = {ADOPT, PACKS, SAVE_AND_EXIT}
    # An allocation needs no store lease: its scheduler ends it, and its wrapper prevents a second.
    if not settings.allocation:
        features.add(Lease.FEATURE)
    if not settings.allocation:  # A scheduler warns all of an allocation's nodes at once.
        features.add(OfflineSave.GANG_FEATURE)
    if not (no_sandbox or runc.obstacle()):
        features.add("runc")
    if settings.bridge:
        if why := no_sandbox or network.obstacle(settings.bridge):
            raise ExecutorError(f"cannot use --bridge: {why}")
        features.add("bridge")
    return frozenset(features)


def _access(settings: Settings) -> Access:
    key_file = settings.key_file and settings.key_file.absolute()
    # The sandbox stops hiding the file once it is replaced, so its mode must protect it.
    if key_file and key_file.is_file() and key_file.stat().st_mode & stat.S_IROTH:
        raise ExecutorError(f"every user can read the key file; run: chmod 600 {key_file}")
    variables = bucket_config.variables(settings.store)
    cache = settings.state_dir.absolute() / "shelf"
    return Access(
        key_file=key_file, timeout=settings.store_timeout, variables=variables, cache=cache
    )

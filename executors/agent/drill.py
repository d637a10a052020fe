"""Drills: test restores that are isolated from the host and killed without having run.

Each is the first process of a PID namespace and dies with the executor. Its processes, mounts,
network and files all belong to its namespaces, so it needs no cleanup.
"""

import logging
import os
import re
import sys
from pathlib import Path

import anyio
from anyio import to_thread

from decamp.events.commands import Drill, Prepare, Verify
from decamp.events.compatibility import refuse_restore
from decamp.events.model import Image, JobSpec, MemberId
from decamp.events.reports import Failure, FailureKind, Phase, StoreReport
from decamp.events.values import Model, format_duration, format_size
from decamp.executors.agent.store_tasks import run_store_command
from decamp.executors.cuda import library
from decamp.executors.files.job_files import JobFiles
from decamp.executors.files.mounts import Mounts
from decamp.executors.images import transfer
from decamp.executors.images.store import open_store
from decamp.executors.linux import inventory, processes
from decamp.executors.methods.criu.method import Criu
from decamp.executors.protocol.failures import Failed, raise_if
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.runtimes import drill_overlay
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.shim.errors import explain
from decamp.executors.state.member_dir import MemberFolder, NodeConfig, member_folders

log = logging.getLogger(__name__)

_APART = (
    *("setpriv", "--pdeathsig=KILL"),
    *("unshare", "--pid", "--kill-child", "--mount-proc", "--propagation=slave", "--ipc"),
    *(sys.executable, "-P", "-m", __name__),
)
_TIMEOUT = 3600.0
_ROOM_TO_WORK = 256 * 1024**2
_LOG_KEPT = 4000
_POINTER = re.compile(r" \(see /.*\)$|; see shim\.log.*")
"""Matches a message's reference to a log file, which is deleted when the drill ends."""
_turn = anyio.Lock()


class _Task(Model):
    scratch: Path
    node_config: NodeConfig
    spec: JobSpec
    image: Image
    reserved: int
    """The host memory that the node's live jobs would need if they had to leave their GPUs now."""


async def run_drill(state_dir: Path, node_config: NodeConfig, command: Drill) -> StoreReport:
    """Test a checkpoint. `damaged` says why it did not restore, `failure` why it was not tried."""
    report = await _verify(
        node_config, command, [each for each in command.images if each.method != "criu"]
    )
    for image in command.images:
        if image.method != "criu" or report.failure or image.checkpoint in report.damaged:
            continue
        failure = await _try(state_dir, node_config, command, image)
        if failure and len(command.images) > 1:
            failure = failure.model_copy(
                update={"message": f"rank {image.rank}: {failure.message}"}
            )
        if failure and failure.kind is FailureKind.TRANSIENT:
            report = report.model_copy(update={"failure": failure, "damaged": {}})
        elif failure:
            damaged = report.damaged | {image.checkpoint: failure}
            report = report.model_copy(update={"damaged": damaged})
    return report


async def _verify(node_config: NodeConfig, command: Drill, images: list[Image]) -> StoreReport:
    verify = Verify.model_validate(dict(command) | {"type": "verify", "images": images})
    return await to_thread.run_sync(
        run_store_command, node_config.store, verify, node_config.access, abandon_on_cancel=True
    )


async def _try(
    state_dir: Path, node_config: NodeConfig, command: Drill, image: Image
) -> Failure | None:
    async with _turn:
        reserved = await to_thread.run_sync(_on_gpus, state_dir, abandon_on_cancel=True)
        scratch = state_dir / "drill"
        task = _Task(
            scratch=scratch,
            node_config=node_config,
            spec=command.spec,
            image=image,
            reserved=reserved,
        )
        failure = await _run(task)
    if not failure or failure.kind is not FailureKind.IMAGE:
        return failure
    # The drill read the store through an overlay, so verify before the checkpoint is discarded.
    seen = await _verify(node_config, command, [image])
    cause = f"the image is whole, but could not be read in isolation: {failure.message}"
    return seen.failure or seen.damaged.get(image.checkpoint) or _not_made(cause)


def _on_gpus(state_dir: Path) -> int:
    by_pid = inventory.gpu_bytes_by_pid()
    inits = (processes.remembered(folder.init) for folder in member_folders(state_dir))
    return sum(library.measure(processes.family(init), by_pid).staged for init in inits)


async def _run(task: _Task) -> Failure | None:
    cause = f"it did not end within {format_duration(_TIMEOUT)}"
    try:
        with anyio.move_on_after(_TIMEOUT):
            done = await anyio.run_process(
                _APART, input=task.model_dump_json().encode(), check=False
            )
            if said := done.stderr.decode(errors="replace").strip():
                log.warning("the drill of job %s said:\n%s", task.image.job, said)
            if not done.returncode:
                return Failure.model_validate_json(done.stdout) if done.stdout else None
            cause = said.rpartition("\n")[2] or "it was killed, perhaps for want of memory"
    except (OSError, anyio.BrokenResourceError) as error:
        cause = str(error)
    return _not_made(cause)


def _not_made(cause: str) -> Failure:
    return Failed(
        "drill_failed", f"the drill could not be made: {cause}", FailureKind.TRANSIENT
    ).failure


def _restore(task: _Task) -> None:
    spec, image = task.spec, task.image
    node_config = task.node_config.model_copy(update={"drill": True})
    mounts = _isolate(task)
    member = MemberId(job=image.job, epoch=image.origin.epoch, rank=image.rank)
    folder = MemberFolder(task.scratch / str(member))
    folder.create()
    record = MemberStatus(phase=Phase.PREPARING, boot_id=inventory.boot_id())
    folder.record.write_text(record.model_dump_json())
    job = ProcessTree(folder)
    job.network.isolate()
    store = open_store(node_config.store, node_config.access, expect=node_config.host.store)
    manifest = transfer.read_manifest(store, image)
    # Its GPU memory stays in its host memory, so the node's GPUs do not matter.
    cardless = image.model_copy(update={"origin": image.origin.model_copy(update={"gpus": ()})})
    raise_if(refuse_restore(cardless, node_config.host, ()))
    command = Prepare(
        node="-", incarnation="", expires=0, member=member, serial=0, spec=spec, image=image
    )
    job.files = JobFiles(folder, command, node_config, mounts)
    try:
        Criu(job, command, node_config).load(store, manifest)
    finally:
        job.network.remove()  # The kernel would too, but perhaps not before the next drill.


def _isolate(task: _Task) -> Mounts:
    """Enter the drill's overlays, and return the node's real mounts, which they hide."""
    spec = task.spec
    # The image's files and its processes are both held in memory, and live jobs come first.
    needed = 2 * task.image.size + _ROOM_TO_WORK
    spare = max(0, inventory.host_free(os.getpid()) - task.reserved)
    if needed > spare:
        message = (
            f"a drill needs {format_size(needed)} of memory, and {format_size(spare)} is spare"
        )
        raise Failed("host_memory", message, FailureKind.TRANSIENT)
    Path("/proc/self/oom_score_adj").write_text("1000")
    for path in filter(None, (spec.cwd, spec.log, spec.bundle, *spec.directories)):
        os.path.exists(path)  # noqa: PTH110  # An automount must happen before we look at mounts.
    mounts = Mounts()
    mounts.pin()
    try:
        drill_overlay.enter(task.scratch.resolve(), room=spare // 2)
    except OSError as error:
        message = f"this node cannot isolate a drill: {error}; it needs the overlay file system"
        raise Failed("drill_failed", message, FailureKind.TRANSIENT) from error
    drill_overlay.empty(Path(spec.log))
    return mounts


def main() -> None:
    task = _Task.model_validate_json(sys.stdin.buffer.read())
    # Keep the output of CRIU and its hooks out of the result on stdout.
    with os.fdopen(os.dup(1), "w") as answer:
        os.dup2(2, 1)
        try:
            _restore(task)
        except Exception as error:
            failure = explain(error)
            for kept in task.scratch.glob("*/*.log"):
                print(kept.read_text()[-_LOG_KEPT:], file=sys.stderr, flush=True)
            message = _POINTER.sub(" (see the executor's log)", failure.message)
            answer.write(failure.model_copy(update={"message": message}).model_dump_json())
    os._exit(0)


if __name__ == "__main__":
    main()

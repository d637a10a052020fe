"""Keeps what a container wrote to its own file system, after a run that no final image holds.

It goes to `layers/JOB-EPOCH-RANK/` in the state folder, and is removed when it is a week old.
"""

import contextlib
import logging
import os
import shutil
import stat
from concurrent.futures import wait
from pathlib import Path

from decamp.events.model import JobSpec, Owner
from decamp.events.reports import Phase
from decamp.executors.files import retention
from decamp.executors.images import threads
from decamp.executors.isolation import sandbox
from decamp.executors.protocol.failures import Failed
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.state import reserve
from decamp.executors.state.member_dir import MemberFolder, discard

log = logging.getLogger(__name__)

_LAYERS = "layers"
_LOG_TIMEOUT = 5.0


def keep(folder: MemberFolder, last: MemberStatus, ending: Phase) -> None:
    """Keep an ended member's layer if it has unsaved writes. `last` is its last live status."""
    ran = ending is Phase.EXITED or last.phase in (Phase.RUNNING, Phase.SAVING, Phase.HELD)
    saved = ending is Phase.SAVED or (last.image and last.image.final)
    if not ran or saved or not (folder.container / "layer/upper").exists():
        return
    if _is_nearly_full(folder.path):
        log.error("the container's layer is not kept, since the disk is nearly full")
        return
    try:
        spec = JobSpec.model_validate_json(folder.spec.read_bytes())
        if kept := _keep(folder, spec.owner):
            where = f"{kept} on {os.uname().nodename}"
            line = f"decamp: what the container wrote is kept for a week in {where}\n"
            wait([threads.run_detached(lambda: _append_to_log(spec, line))], _LOG_TIMEOUT)
    except (OSError, ValueError) as error:
        log.error("the container's layer cannot be kept: %s", error)


def sweep(state_dir: Path, now: float) -> None:
    """Remove expired layers, and the oldest others while the disk lacks room for a save."""
    with contextlib.suppress(FileNotFoundError):
        ages = {kept: kept.lstat().st_ctime for kept in (state_dir / _LAYERS).iterdir()}
        for kept in sorted(ages, key=ages.__getitem__):
            if now >= ages[kept] + retention.KEPT_FOR or _is_nearly_full(state_dir):
                log.info("removing the kept layer %s", kept)
                discard(kept)


def _is_nearly_full(folder: Path) -> bool:
    return shutil.disk_usage(folder).free < reserve.FOR_A_SAVE


def _keep(folder: MemberFolder, owner: Owner) -> Path | None:
    layer, draft, member = folder.container / "layer", folder.container / "kept", folder.member
    discard(draft)  # A killed shim may have left one.
    try:
        if not _link_files(layer / "upper", draft, owner):
            return None
    except (OSError, RecursionError) as error:
        log.warning("the container's layer is kept as it is, for root alone: %s", error)
        discard(draft)
        draft = layer
    draft.chmod(0o700)
    (layers := folder.path.parent.parent / _LAYERS).mkdir(exist_ok=True)
    layers.chmod(0o711)
    # Keep only the latest, or a job that keeps failing would fill the disk.
    for earlier in layers.glob(f"{member.job}-*-{member.rank}"):
        if MemberFolder(earlier).member.epoch <= member.epoch:
            discard(earlier)
    return draft.rename(layers / str(member))


def _link_files(upper: Path, draft: Path, owner: Owner) -> bool:
    """Hard-link the layer's files into `draft`, and return whether the job wrote any.

    Empty ones that root owns may be our mount points. The layer itself must stay out of its owner's
    reach: it can hold copies of set-id programs, and gain more while the overlay is open.
    """
    written = False
    for path, folders, files, source in os.fwalk(upper):
        (into := draft / Path(path).relative_to(upper)).mkdir()
        os.chown(into, owner.uid, owner.gid)
        for name in (*folders, *files):
            if not _is_for(owner, os.stat(name, dir_fd=source, follow_symlinks=False)):
                continue
            os.link(name, link := into / name, src_dir_fd=source, follow_symlinks=False)
            if not _is_for(owner, status := link.lstat()):  # It has just been swapped.
                link.unlink()
                continue
            written |= bool(status.st_size or status.st_uid)
            if owner.uid:  # This also clears set-id bits and capabilities.
                os.lchown(link, owner.uid, owner.gid)
    return written


def _is_for(owner: Owner, status: os.stat_result) -> bool:
    """Whether it is a file or a link that the owner can read. A deletion shows as a device."""
    in_group = status.st_gid in (owner.gid, *owner.groups)
    readable = status.st_mode & (stat.S_IRGRP if in_group else stat.S_IROTH)
    plain = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
    return plain and bool(owner.uid in (0, status.st_uid) or readable)


def _append_to_log(spec: JobSpec, line: str) -> None:
    with contextlib.suppress(Failed, OSError), sandbox.open_log(spec) as file:
        file.write(os.fsencode(line))

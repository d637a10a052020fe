"""Where a job's images lie in a store.

Packs lie apart from their checkpoint's folder, since later checkpoints may share them. Releases
before manifest 3 kept each chunk by itself under `chunks/`, and never touch `packs/`.
"""

import re

from decamp.events.manifest import hash_of
from decamp.events.model import MemberId

JOBS = "jobs"

_MANIFEST = re.compile(r"manifest-(\d+)\.json")
_CHANGES = re.compile(rf"{JOBS}/[^/]+/changes/(\d+)-(\d+)-(\d+)-(\d+)")
_LEASE = re.compile(rf"{JOBS}/[^/]+/leases/(\d+-\d+-\d+)")
_JOB = re.compile(rf"{JOBS}/([^/]+)/")
_CHECKPOINT = re.compile(rf"{JOBS}/[^/]+/(?:(\d+)/|(?:chunks/|packs/\w+-)(\d+)-)")
_PACK = re.compile(rf"({JOBS}/[^/]+/packs/\w+-\d+-\d+)/\w+")


def job_folder(job: str) -> str:
    return f"{JOBS}/{job}"


def checkpoint_folder(job: str, checkpoint: int) -> str:
    return f"{job_folder(job)}/{checkpoint}"


def pack_folder(job: str, checkpoint: int, rank: int) -> str:
    """Return the folder of the packs that one image wrote, which can be listed by itself.

    It begins with a hash, since a bucket scales worst when new names follow each other in order.
    """
    spread = hash_of(f"{job}/{checkpoint}/{rank}".encode())[:4]
    return f"{job_folder(job)}/packs/{spread}-{checkpoint}-{rank}"


def pack_folder_of(key: str) -> str | None:
    """Return a finished pack's folder, or None for any other key."""
    found = _PACK.fullmatch(key)
    return found[1] if found else None


def changes_folder(job: str) -> str:
    return f"{job_folder(job)}/changes"


def changes(member: MemberId, serial: int, number: int) -> str:
    """Return the key of a segment of changes made after the save or restore with this serial."""
    return f"{changes_folder(member.job)}/{member.epoch}-{serial}-{member.rank}-{number}"


def changes_numbers(key: str) -> tuple[int, ...]:
    """Parse a segment's key into epoch, serial, rank and number, or () for any other key."""
    found = _CHANGES.fullmatch(key)
    return tuple(map(int, found.groups())) if found else ()


def lease_folder(job: str) -> str:
    return f"{job_folder(job)}/leases"


def lease(job: str, name: str) -> str:
    return f"{lease_folder(job)}/{name}"


def renewal(job: str, name: str) -> str:
    return f"{lease(job, name)}.renewal"


def success(job: str, name: str) -> str:
    return f"{lease(job, name)}.success"


def lease_of(key: str) -> str | None:
    """Return the name of the lease at this key, or None for any other key."""
    found = _LEASE.fullmatch(key)
    return found[1] if found else None


def manifest(job: str, checkpoint: int, rank: int) -> str:
    return f"{checkpoint_folder(job, checkpoint)}/manifest-{rank}.json"


def save_request(job: str, checkpoint: int) -> str:
    return f"{checkpoint_folder(job, checkpoint)}/request.json"


def job_of(key: str) -> str | None:
    """The job in whose folder a key lies."""
    found = _JOB.match(key)
    return found[1] if found else None


def checkpoint_of(key: str) -> int | None:
    """The checkpoint that wrote a key."""
    found = _CHECKPOINT.match(key)
    return int(found[1] or found[2]) if found else None


def rank_of(key: str) -> int | None:
    """Return the rank of the manifest at this key, or None for any other key."""
    found = _MANIFEST.fullmatch(key.rpartition("/")[2])
    return int(found[1]) if found else None

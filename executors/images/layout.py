"""Where a job's images lie in a store.

Chunks lie apart from their checkpoint's folder, since later checkpoints may share them. A decamp
that knows nothing of sharing deletes only numbered folders, and so can do them no harm.
"""

import re

from decamp.events.model import MemberId

JOBS = "jobs"

_MANIFEST = re.compile(r"manifest-(\d+)\.json")
_CHANGES = re.compile(rf"{JOBS}/[^/]+/changes/(\d+)-(\d+)-(\d+)-(\d+)")
_LEASE = re.compile(rf"{JOBS}/[^/]+/leases/(\d+-\d+-\d+)")
_JOB = re.compile(rf"{JOBS}/([^/]+)/")
_CHECKPOINT = re.compile(rf"{JOBS}/[^/]+/(?:(\d+)/|chunks/(\d+)-)")


def job_folder(job: str) -> str:
    return f"{JOBS}/{job}"


def checkpoint_folder(job: str, checkpoint: int) -> str:
    return f"{job_folder(job)}/{checkpoint}"


def chunk_folder(job: str) -> str:
    return f"{job_folder(job)}/chunks"


def changes_folder(job: str) -> str:
    return f"{job_folder(job)}/changes"


def changes(member: MemberId, serial: int, number: int) -> str:
    """A segment of what a run wrote after the save or the restore that had this serial."""
    return f"{changes_folder(member.job)}/{member.epoch}-{serial}-{member.rank}-{number}"


def changes_numbers(key: str) -> tuple[int, ...]:
    """A segment's epoch, serial, rank and number. Nothing for any other key."""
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
    """The name of the lease that this is. None for any other key."""
    found = _LEASE.fullmatch(key)
    return found[1] if found else None


def manifest(job: str, checkpoint: int, rank: int) -> str:
    return f"{checkpoint_folder(job, checkpoint)}/manifest-{rank}.json"


def chunk(job: str, checkpoint: int, rank: int, attempt: str, number: int) -> str:
    """Each attempt has its own keys, so a second upload can never harm what a manifest lists."""
    return f"{chunk_folder(job)}/{checkpoint}-{rank}-{attempt}-{number:06d}"


def chunks_of(job: str, checkpoint: int, rank: int) -> re.Pattern[str]:
    """Matches an image's own chunks, and not the drafts that a folder may show beside them."""
    return re.compile(rf"{re.escape(chunk_folder(job))}/{checkpoint}-{rank}-\w+-\d+")


def job_of(key: str) -> str | None:
    """The job in whose folder a key lies."""
    found = _JOB.match(key)
    return found[1] if found else None


def checkpoint_of(key: str) -> int | None:
    """The checkpoint that wrote a key."""
    found = _CHECKPOINT.match(key)
    return int(found[1] or found[2]) if found else None


def rank_of(key: str) -> int | None:
    """The member whose manifest this is. None for any other key."""
    found = _MANIFEST.fullmatch(key.rpartition("/")[2])
    return int(found[1]) if found else None

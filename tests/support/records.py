"""What the store has heard of the files that were written while a job ran."""

import json
import zlib

from decamp.executors.images import layout
from support.bench import until


def segments(job):
    paths = (job.bench.store / layout.changes_folder(job.name)).glob("*[0-9]")
    return [json.loads(zlib.decompress(each.read_bytes()[1:])) for each in paths]


def await_record(job, *paths, by="job", flag=None):
    """Until it has heard that an `Obedient` job, or `others`, changed these paths.

    With `flag`, until their records have that field set.
    """

    def recorded():
        for segment in segments(job):
            changes = segment.get("changes", ())
            yield from (each["path"] for each in changes if each.get(flag or f"by_{by}"))

    until(lambda: set(map(str, paths)) <= set(recorded()), f"a record of {paths}")

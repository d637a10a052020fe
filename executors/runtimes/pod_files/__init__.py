"""Saves and restores the files of a pod's container, from outside it.

What ends with the pod travels whole: `mounts` finds the writable layer, the ephemeral volumes and
/dev/shm, `packing` stores them as `items`, and `unpacking` puts them back. `persistent` tracks the
other volumes as any job's files are. `pod_files` is the entry point.
"""

from decamp.executors.runtimes.pod_files.pod_files import PodFiles

__all__ = ["PodFiles"]

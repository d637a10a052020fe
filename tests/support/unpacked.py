"""Debian packages that are unpacked, but not installed. A missing one skips a test, except in CI.

`.ci/unpack` puts them beside the large servers' `bin` folder, which `make test` has on PATH.
"""

import os
from pathlib import Path

from support.programs import missing


def unpacked(name):
    """The folder that holds the packages' files, as `/` would if they were installed."""
    for programs in os.get_exec_path():
        servers = Path(programs).parent
        if servers.name == "servers" and (servers / name).is_dir():
            return servers / name
    return missing(f"{name} is not unpacked; on Debian, run `.ci/unpack` and then `make test`")


def libnss_sss():
    """The path of SSSD's client library. Put its folder in a job's LD_LIBRARY_PATH."""
    return next(unpacked("sssd").rglob("libnss_sss.so.2"))

"""The real programs that tests need. A missing one skips a test, except in CI."""

import os
import shutil

import pytest

_FETCHED = ("criu", "nats-server")


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide this: {reason}")
    pytest.skip(reason)


def program(name):
    how = "`make test` obtains it" if name in _FETCHED else "`sudo .ci/run` installs it on Debian"
    return shutil.which(name) or missing(f"{name} is not on PATH; {how}")


def need_criu():
    program("criu")
    if os.geteuid() != 0:
        missing("CRIU needs root")

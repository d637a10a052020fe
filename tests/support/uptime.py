"""A clock for leases that a test can set forward, so that it need not wait for one to run out."""

from decamp.executors.shim import lease

_LEAP = 100_000


class Uptime:
    """For executors in which `patch` has been run."""

    def __init__(self, folder):
        self._leaps = folder / "leaps"
        self._leaps.touch()
        self.patch = (
            "import os, decamp.executors.shim.lease as lease; "
            "lease.uptime = lambda real=lease.uptime: "
            f"real() + {_LEAP} * os.path.getsize({str(self._leaps)!r})"
        )

    def outlast_every_lease(self):
        with self._leaps.open("a") as leaps:
            leaps.write(".")

    def on(self, node):
        return lease.uptime() + node.host.extra_uptime + _LEAP * self._leaps.stat().st_size

"""The programs that a cluster is made of. `.ci/run` and `.ci/unpack` fetch them."""

import os
import sysconfig
from pathlib import Path

from support.programs import missing, program
from support.unpacked import unpacked

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parents[2]
LIBRARIES = f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

_SERVERS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy")


def find():
    """The folder of the unpacked packages, and that of Kubernetes' own servers."""
    if os.geteuid() != 0:
        missing("a cluster needs root")
    for name in (*_SERVERS, "ip", "nsenter", "setpriv", "unshare"):
        program(name)
    return unpacked("kubernetes").resolve(), Path(program("kubelet")).resolve().parent


def busybox():
    return (unpacked("kubernetes") / "bin/busybox").resolve()

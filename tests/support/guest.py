"""A second machine: Debian's kernel, with cgroup v2, on a processor that qemu emulates.

It sees the host's files read-only, as if it ran the same system image. Its /tmp, /var/tmp and /run
are its own. It can write only to the folders that it shares, and reach only the fleet's NATS.
"""

import compileall
import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from support.fleet import DECAMP, wait_for
from support.manual import ROOT
from support.programs import need_criu, program
from support.unpacked import unpacked

TIMEOUT = 300
"""Emulation is many times slower than the host, which other tests are using too."""

CPU = "Nehalem,+xsave"
"""Every host has these extensions, and AVX besides. So every host has a larger XSAVE area."""

_OWN_FOLDERS = ("/tmp", "/var/tmp", "/run", "/dev/shm")
_BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p")
_NICENESS = -10
_KERNEL_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off init_on_alloc=0 norandmaps"
_NATS = "10.0.2.100"
_MOUNT = "mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000"

_INIT = """#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
modprobe -a {boot_modules}
{mount},ro,cache=loose system /system
mount -t proc proc /system/proc
mount -t sysfs sysfs /system/sys
mount -t cgroup2 cgroup2 /system/sys/fs/cgroup
echo +cpu +cpuset +memory +pids >/system/sys/fs/cgroup/cgroup.subtree_control
mount -t devtmpfs devtmpfs /system/dev
mkdir /system/dev/pts /system/dev/shm
mount -t devpts devpts /system/dev/pts
ln -s /proc/self/fd /system/dev/fd
mkdir /programs
mount --bind /system /programs
for own in {own_folders}; do mount -t tmpfs tmpfs /system$own; done
show() {{ mkdir -p "/system$1" && mount --bind "/programs$1" "/system$1"; }}
share() {{ mkdir -p "/system$2" && {mount},cache=mmap "$1" "/system$2"; }}
{mounts}

cp /modprobe /system/run
echo /run/modprobe >/system/proc/sys/kernel/modprobe
chroot /system /run/modprobe virtio_net
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
hostname guest
exec switch_root /system {command}
"""


class Guest:
    """A node of a fleet. It is switched off with the fleet, or by `fleet.kill(name)`."""

    def __init__(self, fleet, *shared, name="guest", cpu=CPU):
        need_criu()
        self._fleet, self._name, self._cpu = fleet, name, cpu
        self._shared = (fleet.store, *shared)
        self._packages = unpacked("qemu")
        self._busybox = self._packages / "bin/busybox"
        (self._modules,) = (self._packages / "lib/modules").iterdir()
        self.kernel = self._modules.name

    def start(self):
        """Boot it, with an executor as its service."""
        fleet = self._fleet
        for part in ("app", "events", "executors", "policy", "rules", "simulator"):
            compileall.compile_dir(ROOT / part, quiet=1)  # The guest could not keep the bytecode.
        fleet.store.mkdir(exist_ok=True)
        with (fleet.folder / f"{self._name}.out").open("ab") as console:
            fleet.processes[self._name] = subprocess.Popen(
                [program("setpriv"), "--pdeathsig=KILL", *self._qemu(self._initramfs())],
                env=self._qemu_env(),
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
                preexec_fn=_take_priority,
            )
        return self

    def wait_until_up(self):
        def is_up():
            assert self._fleet.processes[self._name].poll() is None, "the guest has halted"
            time.sleep(0.5)  # Each question costs processor time, which the guest needs.
            return self._fleet.node(self._name).get("state") == "ready"

        wait_for(is_up, "the guest's executor to start", TIMEOUT)

    def _service(self):
        fleet = self._fleet
        env = {
            "PATH": fleet.env["PATH"],
            "DECAMP_NATS": fleet.nats.url.replace(fleet.nats.host, _NATS),
        }
        executor = (
            *(*DECAMP, "executor", "--node", self._name, "--allow-root"),
            *("--store", fleet.store, "--state-dir", "/var/tmp/decamp"),
        )
        # CRIU's first run loads modules, for longer than an executor waits. The shell stays as
        # the first process, to reap orphans.
        return (
            *(program("env"), "-i", *map("=".join, env.items())),
            *("sh", "-c", 'criu check; "$@"; exit', "sh", *executor),
        )

    def _initramfs(self):
        top = self._fleet.folder / f"{self._name}.initramfs"
        (top / "bin").mkdir(parents=True)
        (top / "system").mkdir()
        shutil.copy(self._busybox, top / "bin")
        self._copy_boot_modules(top)
        # The project and its tools may lie in a folder of which the guest has its own.
        shown = {ROOT, Path(sys.prefix), Path(sys.base_prefix), self._packages}
        shown |= {Path(program("criu")).resolve().parent.parent}
        mounts = [("show", it) for it in sorted(shown) if any(map(it.is_relative_to, _OWN_FOLDERS))]
        mounts += [("share", f"shared{at}", folder) for at, folder in enumerate(self._shared)]
        modprobe = _quote((self._busybox, "chroot", self._packages, "/bin/busybox", "modprobe"))
        scripts = {
            "modprobe": f'#!/bin/sh\nexec {modprobe} "$@"\n',
            "init": _INIT.format(
                boot_modules=_quote(_BOOT_MODULES),
                mount=_MOUNT,
                own_folders=_quote(_OWN_FOLDERS),
                mounts="\n".join(map(_quote, mounts)),
                command=_quote(self._service()),
            ),
        }
        for name, text in scripts.items():
            (top / name).write_text(text)
            (top / name).chmod(0o755)
        archive = top.with_suffix(".cpio")
        script = 'find . | "$0" cpio -o -H newc >"$1"'
        subprocess.run(["sh", "-c", script, self._busybox, archive], cwd=top, check=True)
        return archive

    def _copy_boot_modules(self, top):
        """Copy the modules through which the guest reaches all the others."""
        modules, there = self._modules, top / "lib/modules" / self.kernel
        lines = (modules / "modules.dep").read_text().splitlines()
        needs = {line.partition(":")[0]: line.replace(":", "").split() for line in lines}
        wanted = [path for path in needs if Path(path).name.partition(".")[0] in _BOOT_MODULES]
        copied = {path for each in wanted for path in needs[each]}
        for path in copied:
            (there / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(modules / path, there / path)
        kept = (line for line in lines if line.partition(":")[0] in copied)
        (there / "modules.dep").write_text("\n".join(kept) + "\n")
        shutil.copy(modules / "modules.builtin", there)

    def _qemu(self, initramfs):
        top, nats = self._packages, self._fleet.nats
        kernel = top / f"boot/vmlinuz-{self.kernel}"
        relay = _quote((self._busybox, "nc", nats.host, nats.port))
        network = f"user,id=lan,restrict=on,guestfwd=tcp:{_NATS}:{nats.port}-cmd:{relay}"
        exports = ["local,path=/,security_model=none,readonly=on,multidevs=remap,mount_tag=system"]
        exports += [
            f"local,path={folder},security_model=passthrough,mount_tag=shared{at}"
            for at, folder in enumerate(self._shared)
        ]
        return [
            top / "usr/bin/qemu-system-x86_64",
            *("-L", top / "usr/share/qemu", "-L", top / "usr/share/seabios"),
            *("-accel", "tcg", "-cpu", self._cpu, "-m", "1G"),
            *("-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"),
            *("-serial", "stdio", "-kernel", kernel, "-initrd", initramfs),
            *("-append", _KERNEL_OPTIONS),
            *("-netdev", network, "-device", "virtio-net-pci,netdev=lan,romfile="),
            *(word for export in exports for word in ("-virtfs", export)),
        ]

    def _qemu_env(self):
        libraries = [self._packages / top / "x86_64-linux-gnu" for top in ("usr/lib", "lib")]
        return {
            "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
            "QEMU_MODULE_DIR": str(libraries[0] / "qemu"),
        }


def _take_priority():
    """The executor's timeouts run in real time, so a busy host must not slow the guest further."""
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
        Path("/proc/self/autogroup").write_text(str(_NICENESS))


def _quote(words):
    return shlex.join(map(str, words))

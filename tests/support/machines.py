"""Machines that each run a real systemd, in namespaces of their own, on a network with no way out.

They see the host's files through overlays. They share /home/alice, as if over NFS, and what
`deploy/build` makes. `ssh` is the one stand-in.
"""

import contextlib
import os
import secrets
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import decamp
from support.fleet import TIMEOUT, wait_for
from support.manual import ROOT
from support.programs import need_criu, program

ALICE = 61234
SUBNET = "203.0.113"  # Kept for documentation. Some sandboxes use the better-known 192.0.2.

_NAMESPACES = ("--mount", "--uts", "--ipc", "--net", "--cgroup", "--pid")
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_TARGETS = ("sysinit", "basic", "multi-user", "network-online", "shutdown")
_SSH = """#!/bin/sh
host=${1#root@}
shift
cd / && exec nsenter --target "$(cat "$(dirname "$0")/../$host.pid")" %s \\
    env -i HOME=/root TMPDIR=/var/tmp PATH=%s sh -c "$*"
""" % (" ".join(_NAMESPACES), _PATH)  # noqa: UP031


class Machines:
    """Commands given to `shell` run on the host, but on the machines' network, as its host .1."""

    def __init__(self, folder, *names):
        need_criu()
        program("systemctl")
        self.folder = folder
        self._addresses = {name: f"{SUBNET}.{at}" for at, name in enumerate(names, start=2)}
        self._cgroup = _own_cgroup() / f"decamp-test-{secrets.token_hex(4)}"
        self._processes = {}

    def __enter__(self):
        try:
            self._lay_out()
            self._build_network()
            for name in self._addresses:
                self._boot(name)
            for name in self._addresses:
                self._plug_in(name)
        except BaseException:
            self._halt()
            raise
        return self

    def __exit__(self, failed, *_):
        for name in self._addresses if failed else ():
            print(f"--- {name}\n{self.ssh(name, 'journalctl -n 40 -o cat', check=False)}")
        self._halt()

    def shell(self, script, check=True, env=None, timeout=2 * TIMEOUT):
        """What a bash script prints. It stops at the first command that fails."""
        path = [self.folder / "bin", Path(sys.executable).parent, os.environ["PATH"], _PATH]
        done = subprocess.run(
            [*self.launcher, "timeout", str(timeout), "bash", "-euo", "pipefail", "-c", script],
            cwd=self.folder,
            env={"HOME": str(self.folder), "PATH": ":".join(map(str, path))} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert not (check and done.returncode), f"exit {done.returncode}:\n{done.stdout[-5000:]}"
        return done.stdout

    def ssh(self, name, script, check=True):
        return self.shell(f'ssh {name} "$script"', check, {"script": script})

    def provide_release(self, name):
        """What `deploy/build` would make, but from the libraries that are installed already."""
        folder, there = self.folder / "releases" / name, Path("/opt/decamp/releases", name)
        venv.create(folder, symlinks=True)
        libraries = next(folder.glob("lib/*/site-packages"))
        lent = sysconfig.get_path("purelib")
        (libraries / "lent.pth").write_text(f"import site; site.addsitedir({lent!r})\n")
        command = folder / "bin/decamp"
        command.write_text(f"#!{there}/bin/python\nfrom decamp.cli import main\nmain()\n")
        command.chmod(0o755)
        shutil.copytree(ROOT / "deploy", folder / "deploy")
        (self.folder / "tools/bin").mkdir(exist_ok=True)
        for tool in ("criu", "nats-server"):
            with contextlib.suppress(FileExistsError):
                (self.folder / "tools/bin" / tool).symlink_to(program(tool))

    def _lay_out(self):
        units = self.folder / "etc/systemd/system"
        for made in ("bin", "releases", "tools", "alice", units):
            (self.folder / made).mkdir(parents=True, exist_ok=True)
        os.chown(self.folder / "alice", ALICE, ALICE)
        for target in _TARGETS:
            wants = "Wants=systemd-journald.service\n" * (target == "multi-user")
            (units / f"{target}.target").write_text(f"[Unit]\nDescription={target}\n{wants}")
        for kind in ("socket", "service"):
            shutil.copy(f"/lib/systemd/system/systemd-journald.{kind}", units)
        hosts = {"localhost": "127.0.0.1"} | self._addresses
        for name, text in {
            "etc/hosts": "".join(f"{address} {host}\n" for host, address in hosts.items()),
            "etc/resolv.conf": "",
            "etc/passwd": f"root:x:0:0::/root:\nalice:x:{ALICE}:{ALICE}::/home/alice:\n",
            "etc/group": f"root:x:0:\nalice:x:{ALICE}:\n",
            "etc/profile": "",
            "etc/systemd/journald.conf": "[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=\n",
            "bin/ssh": _SSH,
        }.items():
            (self.folder / name).write_text(text)
        (self.folder / "bin/ssh").chmod(0o755)

    def _build_network(self):
        setup = (
            f"for it in hosts passwd; do mount --bind {self.folder}/etc/$it /etc/$it; done && "
            "ip link set lo up && "
            "ip link add hub up address 02:00:00:00:00:01 type bridge && "
            f"ip address add {SUBNET}.1/24 dev hub && echo && exec sleep infinity"
        )
        keeper = self._spawn("hub", "unshare", "--net", "--mount", "sh", "-c", setup)
        assert keeper.stdout.readline() == b"\n"
        self.launcher = ("nsenter", f"--target={keeper.pid}", "--net", "--mount", "--wd=.")

    def _boot(self, name):
        cgroup = self._cgroup / name
        cgroup.mkdir(parents=True)
        (self.folder / f"{name}.console").touch()
        self._spawn(
            name,
            *("sh", "-c", 'echo $$ > "$0" && exec "$@"', cgroup / "cgroup.procs"),
            *("unshare", *_NAMESPACES, "--kill-child", "--mount-proc"),
            *(Path(__file__).with_name("boot"), name, self.folder, *_overlaid()),
        )

    def _plug_in(self, name):
        process, first = self._processes[name], self._cgroup / name / "init.scope/cgroup.procs"

        def booted():
            assert process.poll() is None, process.stdout.read().decode()
            return first.exists() and first.read_text().split()

        wait_for(booted, (self.folder / f"{name}.console").read_text)
        # The child of `unshare`. The cgroup may also list one that systemd has just forked.
        (pid,) = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        (self.folder / f"{name}.pid").write_text(pid)
        self.shell(f"ip link add to-{name} up master hub type veth peer name cable netns {pid}")
        self.ssh(
            name, f"ip link set cable up && ip address add {self._addresses[name]}/24 dev cable"
        )
        wait_for(lambda: self.ssh(name, "systemctl is-system-running", False) == "running\n", name)
        for folder in _closed():
            self.ssh(name, f"chmod o+x {shlex.quote(str(folder))}")

    def _spawn(self, name, *command):
        self._processes[name] = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", *command],
            env={"PATH": _PATH},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        return self._processes[name]

    def _halt(self):
        for process in self._processes.values():
            process.kill()
            process.wait()
            process.stdout.close()

        def emptied():
            for cgroup, _, _ in os.walk(self._cgroup, topdown=False):
                with contextlib.suppress(OSError):
                    Path(cgroup).rmdir()
            return not self._cgroup.exists()

        wait_for(emptied, f"the end of all in {self._cgroup}")


def _own_cgroup():
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    top = next(mount[1] for mount in mounts if mount[2] == "cgroup2")
    return Path(top + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())


def _closed():
    """The folders that would keep other users from our programs, such as /root."""
    ours = (decamp.__file__, sys.prefix, sys.executable, program("criu"), program("nats-server"))
    above = {folder for path in ours for folder in Path(path).resolve().parents}
    return {folder for folder in above if not folder.stat().st_mode & 0o001}


def _overlaid():
    """All that a machine changes."""
    places = _closed() | set(map(Path, ("/etc", "/home", "/opt", "/root", "/usr/local", "/var")))
    return [place for place in places if places.isdisjoint(place.parents)]

"""A real Slurm: of one node on loopback ports, or of two. Its packages need only be unpacked.

The daemons live in a PID namespace, so that every job ends with them.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.fleet import TIMEOUT, wait_for
from support.owners import NOBODY
from support.ports import free_port
from support.programs import missing, program

CPUS = 8

_CONF = """
ClusterName=test
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
PluginDir={plugins}
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
MessageTimeout=30
MinJobAge=3600
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
{site}
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""

WARNS_THE_WRAPPER = (
    "ProctrackType=proctrack/linuxproc\nSlurmctldParameters=preempt_send_user_signal"
)
"""Signals reach every process of a step, and the first is the one that `--signal` names."""
SIGNALS_ONLY_TASKS = "ProctrackType=proctrack/cgroup"
"""A preemption begins with SIGTERM."""

_ONE_NODE = f"""
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName=localhost NodeAddr=127.0.0.1 CPUs={CPUS}
{WARNS_THE_WRAPPER}
"""

_CONTROLLER = """
echo localhost > /proc/sys/kernel/hostname
munged --foreground --force --socket=munge --key-file=key --pid-file=munged.pid --seed-file=seed &
until [ -S munge ]; do sleep 0.05; done
"$1" -D -i &
"""

_SUBNET = "203.0.113"  # Kept for documentation.
_NODES = {"alpha": f"{_SUBNET}.10", "beta": f"{_SUBNET}.11"}
_FREEZER = Path("/sys/fs/cgroup/freezer")

_LAN = f"""
set -e
ip link set lo up
ip link add lan up type bridge
ip address add {_SUBNET}.1/24 dev lan
mount --bind hosts /etc/hosts
"""

_NODE = """
touch net-{name}
unshare --net=net-{name} ip link set lo up
ip link add to-{name} up master lan type veth peer name eth0 netns "$PWD/net-{name}"
nsenter --net=net-{name} unshare --uts --pid --mount-proc --kill-child sh -ec '
    echo {name} > /proc/sys/kernel/hostname
    ip address add {address}/24 dev eth0
    ip link set eth0 up
    mount -t tmpfs tmpfs scratch
    {cgroups}
    "$1" -D -N {name} -d "$2" & wait' sh "$2" "$3" &
"""


class Slurm:
    def __init__(self):
        self._prepare()
        self._start(_ONE_NODE, f'{_CONTROLLER}"$2" -D -N localhost -d "$3" &')

    def _prepare(self):
        controller = Path(program("slurmctld")).resolve()
        if os.geteuid() != 0:
            missing("slurmd needs root")
        usr = controller.parent.parent
        folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # pytest's is too long for a socket.
        plugins = next(usr.glob("lib/*/slurm-wlm"))
        libraries = (plugins, plugins.parent, usr.parent / plugins.parent.relative_to(usr))
        self.folder, self._controller, self._plugins = folder, controller, plugins
        self._launcher = ()
        self.env = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": os.pathsep.join([*os.get_exec_path(), str(usr / "bin"), str(usr / "sbin")]),
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        }
        for name in ("state", "spool"):
            (folder / name).mkdir(parents=True)
        (folder / "key").write_bytes(os.urandom(64))

    def _start(self, site, script, *namespaces):
        folder, controller, ports = self.folder, self._controller, (free_port(), free_port())
        conf = _CONF.format(folder=folder, plugins=self._plugins, ports=ports, site=site)
        (folder / "slurm.conf").write_text(conf)
        # Debian 12 adds `-wlm` to each name.
        daemons = [str(controller).replace("slurmctld", it) for it in ("slurmd", "slurmstepd")]
        apart = (program("unshare"), "--uts", "--pid", "--mount-proc", "--kill-child", *namespaces)
        with (folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [*apart, "sh", "-c", f"{script}\nwait", "sh", controller, *daemons],
                cwd=folder,
                env=os.environ | self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        print(f"--- slurm\n{(self.folder / 'log').read_text()[-3000:]}")
        shutil.rmtree(self.folder, ignore_errors=True)

    def wait_until_up(self):
        wait_for(lambda: "Running as primary" in (self.folder / "log").read_text(), "slurmctld")
        wait_for(lambda: self.run("sinfo", "-ho", "%t", "-p", "low") == "idle", "slurmd")

    def run(self, *command, cwd=None, env=None):
        done = subprocess.run(
            [*self._launcher, *map(str, command)],
            cwd=cwd or self.folder,
            env=os.environ | self.env | (env or {}),
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def job(self, number):
        """Its state, and how often it has been requeued."""
        state, restarts = self.run(
            "squeue", "-htall", "-j", number, "-O", "State,RestartCnt"
        ).split()
        return state, int(restarts)

    def wait_for_job(self, number, *wanted):
        wait_for(lambda: self.job(number) == wanted, lambda: f"{wanted}, not {self.job(number)}")


class TwoNodeSlurm(Slurm):
    """Each node has its own address, host name, processes and `scratch`, on a LAN with no way out.

    Commands run as an unprivileged user, in `home`, which both nodes see.
    """

    def __init__(self, settings):
        self._prepare()
        folder = self.folder
        self.home, self.scratch = folder / "home", folder / "scratch"
        for each in (self.home, self.scratch, folder / "cgroup/freezer"):
            each.mkdir(parents=True)
        folder.chmod(0o755)
        os.chown(self.home, NOBODY.uid, NOBODY.gid)
        hosts = {"localhost": "127.0.0.1"} | _NODES
        (folder / "hosts").write_text("".join(f"{it} {name}\n" for name, it in hosts.items()))
        self._cgroup = self._make_cgroups() if settings == SIGNALS_ONLY_TASKS else None
        needed = (
            sys.base_prefix,
            sys.prefix,
            Path(__file__).parents[2],
            self._controller.parents[2],
        )
        script = _LAN + _open_to_all(needed, folder / "views") + _CONTROLLER
        site = f"SlurmctldHost=localhost({_SUBNET}.1)\n{settings}\n"
        for name, address in _NODES.items():
            cgroups = f"mount --bind {self._cgroup}/{name} cgroup/freezer" if self._cgroup else ""
            script += _NODE.format(name=name, address=address, cgroups=cgroups)
            site += f"NodeName={name} NodeAddr={address} CPUs=1\n"
        self._start(site, script, "--net")
        self._launcher = (
            *(program("nsenter"), f"--target={self._process.pid}", "--net", "--mount"),
            *("env", f"--chdir={self.home}", f"HOME={self.home}", program("setpriv")),
            *(f"--reuid={NOBODY.uid}", f"--regid={NOBODY.gid}", "--clear-groups"),
        )

    def __exit__(self, *_):
        super().__exit__()
        if self._cgroup:
            wait_for(self._remove_cgroups, "the nodes' processes to end")

    def _make_cgroups(self):
        """Give each node a part of the hierarchy, which it takes for the whole."""
        if not (_FREEZER / "tasks").exists():
            shutil.rmtree(self.folder)
            pytest.skip("these nodes can share only a freezer of cgroup v1")
        for name in _NODES:
            (_FREEZER / self.folder.name / name).mkdir(parents=True)
        conf = f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={self.folder}/cgroup\n"
        (self.folder / "cgroup.conf").write_text(conf)
        return _FREEZER / self.folder.name

    def _remove_cgroups(self):
        for path, _, _ in os.walk(self._cgroup, topdown=False):
            with contextlib.suppress(OSError):
                Path(path).rmdir()
        return not self._cgroup.exists()


def _open_to_all(paths, views):
    """Return commands that cover each private folder on the way with one that has only these paths.

    The interpreter and Slurm may be installed in root's home.
    """
    binds, covered = [], {}
    for path in sorted({Path(each).resolve() for each in paths}):
        closed = [each for each in path.parents if not each.stat().st_mode & 0o001]
        if closed:
            view = covered.setdefault(closed[-1], views / str(len(covered)))
            (point := view / path.relative_to(closed[-1])).mkdir(parents=True, exist_ok=True)
            binds.append((path, point))
    binds += [(view, folder) for folder, view in covered.items()]
    return "".join(shlex.join(["mount", "--rbind", str(a), str(b)]) + "\n" for a, b in binds)

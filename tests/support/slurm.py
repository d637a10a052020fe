"""A real Slurm of one node, on loopback ports of its own. Its packages need only be unpacked.

The daemons live in a PID namespace, so that every job ends with them.
"""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from support.fleet import TIMEOUT, wait_for
from support.ports import free_port
from support.programs import missing, program

CPUS = 8

_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
PluginDir={plugins}
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MessageTimeout=30
MinJobAge=3600
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmctldParameters=preempt_send_user_signal
NodeName=localhost NodeAddr=127.0.0.1 CPUs={cpus}
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 GraceTime=120
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""

_DAEMONS = """
echo localhost > /proc/sys/kernel/hostname
munged --foreground --force --socket=munge --key-file=key --pid-file=munged.pid --seed-file=seed &
until [ -S munge ]; do sleep 0.05; done
"$1" -D -i &
"$2" -D -N localhost -d "$3" &
wait
"""


class Slurm:
    def __init__(self):
        controller = Path(program("slurmctld")).resolve()
        if os.geteuid() != 0:
            missing("slurmd needs root")
        usr = controller.parent.parent
        folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # pytest's is too long for a socket.
        plugins = next(usr.glob("lib/*/slurm-wlm"))
        libraries = (plugins, plugins.parent, usr.parent / plugins.parent.relative_to(usr))
        self.folder = folder
        self.env = {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": os.pathsep.join([*os.get_exec_path(), str(usr / "bin"), str(usr / "sbin")]),
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        }
        for name in ("state", "spool"):
            (folder / name).mkdir(parents=True)
        (folder / "key").write_bytes(os.urandom(64))
        conf = _CONF.format(
            folder=folder, plugins=plugins, ports=(free_port(), free_port()), cpus=CPUS
        )
        (folder / "slurm.conf").write_text(conf)
        # Debian 12 adds `-wlm` to each name.
        daemons = [str(controller).replace("slurmctld", it) for it in ("slurmd", "slurmstepd")]
        apart = (program("unshare"), "--uts", "--pid", "--mount-proc", "--kill-child")
        with (folder / "log").open("ab") as log:
            self._process = subprocess.Popen(
                [*apart, "sh", "-c", _DAEMONS, "sh", controller, *daemons],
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
            list(map(str, command)),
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

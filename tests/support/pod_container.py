"""Containers under plain runc, laid out as containerd lays out a restricted pod's.

with Pods(tmp_path) as pods:
    pod = pods.run("python3", "-c", ...)
    pod.launcher.start()

The image is a few files, with this machine's /usr bound in. `binds` adds more of the machine's
paths, such as NVIDIA's libraries, and `devices` its devices. A pod's network has no way out.
"""

import contextlib
import functools
import json
import os
import secrets
import shutil
import signal
import subprocess
import threading
import uuid
from pathlib import Path

from decamp.events.kubernetes import names
from decamp.executors.linux import cgroup, processes
from decamp.executors.pods import launcher
from decamp.executors.pods.container import PodContainer, Volume
from support.bench import until
from support.programs import program

USER = 1000
TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount")
SOURCES = Path(launcher.__file__).resolve().with_name("launcher_src")

_DENIED = ["io_uring_setup", "keyctl", "mount", "setns", "unshare"]
_WITH_ADDRESS = (
    'ip link set lo up; ip address add "$0/32" dev lo; '
    'mount -t overlay -o "$1" overlay "$2"; shift 2; exec "$@"'
)


def build_launcher(path):
    if not SOURCES.exists():  # decamp was installed from a wheel, as by `benchmarks/bundle`.
        return Path(shutil.copy(program("decamp-launcher"), path))
    program("gcc")
    subprocess.run([SOURCES / "build", path], check=True)
    return path


class Pods(contextlib.ExitStack):
    def __init__(self, folder, launcher_program=None):
        super().__init__()
        self.folder = folder
        self.image = folder / "image"
        self._launcher = launcher_program
        self._made = 0
        for name in ("etc", "tmp", "run", "var", "home"):
            (self.image / name).mkdir(parents=True)
        (self.image / "tmp").chmod(0o1777)
        (self.image / "var/run").symlink_to("/run")
        for name in ("bin", "lib", "lib64", "sbin"):
            (self.image / name).symlink_to(f"usr/{name}")
        os.chown(self.image / "home", USER, USER)

    @functools.cached_property
    def launcher_program(self):
        return self._launcher or build_launcher(self.folder / "decamp-launcher")

    def run(self, *command, **settings):
        """Start a pod's container, and return once its launcher takes requests."""
        self._made += 1
        pod = Pod(self, self.folder / f"pod-{self._made}", f"10.77.0.{self._made}")
        self.callback(pod.remove)
        pod.create(command, **settings)
        return pod


class Pod:
    def __init__(self, pods, folder, address):
        self._pods, self.folder, self.address = pods, folder, address
        self.uid = str(uuid.uuid4())
        self.scratch = folder / self.uid / "volumes/scratch"
        """The emptyDir that is mounted at /scratch."""
        self.token = secrets.token_hex(int(address.rpartition(".")[2]) + 8)  # Sizes differ too.
        self.cgroup = f"pod{self.uid}"
        self.process = None
        self._runc = [program("runc"), "--root", str(folder / "runc")]
        self._output = []

    def create(
        self,
        command,
        *,
        entrypoint=False,
        cwd="/home",
        start="restore",
        user=USER,
        memory=512 * 2**20,
        image_id="sha256:" + "1" * 64,
        grace=30.0,
        binds=(),
        devices=None,
        libraries=None,
        env=None,
        launcher_program=None,
        tty=False,
    ):
        """With `entrypoint`, the command is only the container's args.

        `devices` has more devices for it, by their paths there. `libraries` likewise has files
        that it is given as by NVIDIA's runtime: each is mounted, and its links lie in the layer.
        """
        folder = self.folder
        for name in ("upper", "work", "rootfs", "decamp", self.scratch, "token", "info"):
            (folder / name).mkdir(parents=True)
        self.scratch.chmod(0o777)
        install = [launcher_program or self._pods.launcher_program, "install", folder / "decamp"]
        subprocess.run(install, check=True)
        _project(folder / "token", "token", self.token)
        self.annotate(start)
        (folder / "hosts").write_text(f"{self.address} {folder.name} {self.token}\n")
        words = [str(names.LAUNCHER), "run", *["--entrypoint"] * entrypoint, "--"]
        config = self._config([*words, *map(str, command)], user, memory, binds, env or {})
        for at, path in (devices or {}).items():
            _add_device(config, at, Path(path))
        _add_libraries(config, libraries or {}, folder / "upper")
        config["process"]["terminal"] = tty
        terminal = os.openpty() if tty else ()
        for each in terminal:
            self._pods.callback(os.close, each)
        config["process"]["cwd"] = cwd
        (folder / "config.json").write_text(json.dumps(config))
        layers = f"lowerdir={self._pods.image},upperdir={folder}/upper,workdir={folder}/work"
        wrapper = ["unshare", "--mount", "--net", "sh", "-ec", _WITH_ADDRESS]
        wrapper += [self.address, layers, folder / "rootfs"]
        self.process = subprocess.Popen(
            [*wrapper, *self._runc, "run", "--bundle", folder, "--pid-file", folder / "pid", "job"],
            stdin=terminal[1] if tty else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.launcher = until(self._find_launcher, self.lines)
        self.container = PodContainer(
            pod=self.uid,
            pid=self.launcher.pid,
            started=self.launcher.started,
            image_id=image_id,
            addresses=(self.address,),
            volumes=(
                Volume(name="scratch", path="/scratch", kind="ephemeral"),
                Volume(name="token", path=TOKEN, kind="projected", read_only=True),
            ),
            grace=grace,
            node_root=Path("/"),
        )

    def annotate(self, start):
        """Set `decamp/start`."""
        _project(self.folder / "info", "start", start)

    def rotate_token(self):
        self.token += "2"
        _project(self.folder / "token", "token", self.token)

    def lines(self):
        """What the container has written to stdout and stderr."""
        return list(self._output)

    def exec(self, *command):
        words = [*self._runc, "exec", "job", *map(str, command)]
        return subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    def has_started(self):
        return self.exec(names.LAUNCHER, "started").returncode == 0

    def stop(self, number=signal.SIGTERM):
        """Send the stop signal, as the kubelet does."""
        os.kill(self.launcher.pid, number)

    def exit_code(self):
        code = self.process.wait(60)
        self._reader.join()
        return code

    def pids(self):
        """The keeper's first."""
        return processes.family(self.launcher.pid)[1:]

    def memory_limit(self):
        both = ("memory.max", "memory.limit_in_bytes")
        files = (it / name for it in cgroup.of(self.launcher.pid) for name in both)
        return int(next(filter(Path.exists, files)).read_text())

    def remove(self):
        if self.process:
            subprocess.run([*self._runc, "kill", "job", "KILL"], capture_output=True)
            self.exit_code()
            subprocess.run([*self._runc, "delete", "--force", "job"], capture_output=True)
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            for mount in {controllers.removeprefix("name="), "unified"}:
                for base in (Path(own[1:]), Path(own[1:]).parent):
                    with contextlib.suppress(OSError):
                        Path("/sys/fs/cgroup", mount, base, self.cgroup).rmdir()

    def _read(self):
        with self.process.stdout as output:
            for line in output:
                self._output.append(line.decode(errors="replace").rstrip("\n"))

    def _find_launcher(self):
        assert self.process.poll() is None, (self.exit_code(), self.lines())
        with contextlib.suppress(FileNotFoundError):
            return launcher.Launcher.at(int((self.folder / "pid").read_text()))

    def _config(self, command, user, memory, binds, env):
        def mount(kind, at, *options):
            return {"type": kind, "source": kind, "destination": at, "options": options}

        def bind(source, at, mode="ro"):
            return mount("bind", str(at), "rbind", "rprivate", mode) | {"source": str(source)}

        folder, paths = self.folder, list(map(Path, binds))
        variables = {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOSTNAME": folder.name} | env
        return {
            "ociVersion": "1.1.0",
            "hostname": folder.name,
            "root": {"path": "rootfs"},
            "process": {
                "args": command,
                "cwd": "/home",
                "env": [f"{name}={value}" for name, value in variables.items()],
                "user": {"uid": user, "gid": user, "additionalGids": [user]},
                "capabilities": {},
                "noNewPrivileges": True,
            },
            "mounts": [
                mount("proc", "/proc", "nosuid", "noexec", "nodev"),
                mount("tmpfs", "/dev", "nosuid", "mode=755", "size=65536k"),
                mount("devpts", "/dev/pts", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"),
                mount("mqueue", "/dev/mqueue", "nosuid", "noexec", "nodev"),
                mount("sysfs", "/sys", "nosuid", "noexec", "nodev", "ro"),
                mount("tmpfs", "/dev/shm", "nosuid", "nodev", "mode=1777", "size=65536k"),
                bind("/usr", "/usr"),
                bind(folder / "decamp", names.HOME),
                bind(folder / "info", names.INFO),
                bind(folder / "token", TOKEN),
                bind(self.scratch, "/scratch", "rw"),
                bind(folder / "hosts", "/etc/hosts", "rw"),
                *(bind(path, path) for path in paths),
            ],
            "linux": {
                "namespaces": [{"type": it} for it in ("pid", "ipc", "uts", "mount", "cgroup")],
                "cgroupsPath": f"{self.cgroup}/job",
                "devices": [],
                "resources": {
                    "memory": {"limit": memory},
                    "devices": [{"allow": False, "access": "rwm"}],
                },
                "seccomp": {
                    "defaultAction": "SCMP_ACT_ALLOW",
                    "syscalls": [{"names": _DENIED, "action": "SCMP_ACT_ERRNO"}],
                },
                "maskedPaths": ["/proc/kcore", "/proc/keys", "/sys/firmware"],
                "readonlyPaths": ["/proc/sys", "/proc/sysrq-trigger"],
            },
        }


def _add_device(config, at, path):
    number = path.stat().st_rdev
    device = {"type": "c", "major": os.major(number), "minor": os.minor(number)}
    config["linux"]["devices"].append(device | {"path": at, "fileMode": 0o666})
    config["linux"]["resources"]["devices"].append(device | {"allow": True, "access": "rw"})


def _add_libraries(config, libraries, layer):
    files = {}
    for at, path in libraries.items():
        at, real = Path(at), path.resolve()
        files[at.with_name(real.name)] = real
        if at.name != real.name:
            (link := layer / at.relative_to("/")).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(real.name)
    config["mounts"] += (
        {"type": "bind", "source": str(real), "destination": str(at), "options": ["bind", "ro"]}
        for at, real in files.items()
    )


def _project(folder, name, text):
    """Write a file as the kubelet does: in a new dated folder, to which `..data` then leads."""
    before = list(folder.glob("..2*"))
    (dated := folder / f"..2027_01_02_03_04_05.{secrets.randbelow(10**9)}").mkdir()
    (dated / name).write_text(text)
    (folder / "..data_tmp").symlink_to(dated.name)
    (folder / "..data_tmp").replace(folder / "..data")
    if not (folder / name).is_symlink():
        (folder / name).symlink_to(f"..data/{name}")
    for each in before:
        shutil.rmtree(each)

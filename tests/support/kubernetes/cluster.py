"""A control plane and nodes with real kubelets, in namespaces that have no route out.

    with Cluster(images=[images.JOB]) as cluster:
        cluster.apply(pod)
        cluster.kill_node("node-1")

Nodes are on 10.200.0.0/24, pods on 10.244.NODE.0/24, and Services on 10.96.0.0/16.
"""

import contextlib
import fcntl
import json
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.fake_driver import FakeDriver
from support.kubernetes import cgroups, contents, keeper, layers, settings, tools
from support.kubernetes import images as catalogue
from support.kubernetes.credentials import CONTROL
from support.kubernetes.tools import HERE, LIBRARIES
from support.programs import missing

SHARED = "/mnt/shared"
"""Where every node has `Cluster.shared`."""

_MOST_NODES = 8
_START_TIMEOUT = 180
_NODE_PATH = f"{settings.PACKAGES}/bin:/opt/kubernetes/servers:{tools.SYSTEM_PATH}"
_SNAPSHOTS = "root/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots"
_CTR = ("ctr", "--namespace=k8s.io")


class Cluster:
    address = CONTROL
    """Where pods reach the servers that `spawn` starts."""

    def __init__(self, nodes=2, images=(catalogue.JOB,), gpus=0, shared=False):
        """`gpus` is the number on each node. With `shared`, the nodes have a folder in common."""
        self._packages, self._servers = tools.find()
        if not cgroups.parent():
            missing("no cgroup here can give cpu, cpuset, memory and pids to a cluster")
        self.nodes = [f"node-{number + 1}" for number in range(nodes)]
        self.folder = self.shared = self.driver = None
        self._images = list(dict.fromkeys([catalogue.PAUSE, *images]))
        self._gpus, self._shares = gpus, shared
        self._children = []

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.close()

    def __getstate__(self):
        return vars(self) | {"_children": []}

    @staticmethod
    def attach(folder):
        """A cluster that another process has started."""
        return pickle.loads((folder / "cluster.pickle").read_bytes())

    def start(self, detached=False):
        """Unless it is detached, it ends with this process at the latest."""
        self._start_keeper(detached)
        try:
            self._start_control()
            built = [catalogue.build(name) for name in self._images]
            with ThreadPoolExecutor() as threads:
                list(threads.map(lambda name: self._boot(name, built), self.nodes))
            self._wait(lambda: self.get("serviceaccount", "default"), "the controllers")
            self._wait(self._reaches_services, "the control plane's kube-proxy")
            self._save()
        except BaseException:
            self.close()
            raise
        return self

    def close(self):
        with contextlib.suppress(FileNotFoundError), (self.folder / "lock").open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # The keeper lives, so the pid is still its own.
                os.kill(int((self.folder / "keeper.pid").read_text()), signal.SIGTERM)
                fcntl.flock(lock, fcntl.LOCK_EX)
        while self._children:
            child = self._children.pop()
            if child.stdin:
                child.stdin.close()
            child.wait(60)

    def kubectl(self, *arguments, **options):
        return self.on("control", "kubectl", *arguments, **options)

    def helm(self, *arguments, **options):
        return self.on("control", "helm", *arguments, **options)

    def apply(self, objects):
        """Takes an object, a list of them, or YAML."""
        if not isinstance(objects, str):
            items = [objects] if isinstance(objects, dict) else list(objects)
            objects = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        return self.kubectl("apply", "--validate=strict", "--filename=-", input=objects)

    def get(self, kind, name=None, namespace="default", selector=""):
        """The object or None, or without a name a list of them."""
        which = [name, "--ignore-not-found"] if name else [f"--selector={selector}"]
        said = self.kubectl("get", kind, *which, "--namespace", namespace, "--output=json")
        found = json.loads(said or "null")
        return found if name else found["items"]

    def logs(self, pod, *flags, namespace="default"):
        """Empty while the container has not started."""
        return self.kubectl("logs", pod, "--namespace", namespace, *flags, check=False)

    def on(self, node, *command, input="", check=True, timeout=120):
        """The output of a command that is run as root on a node, or on "control"."""
        # The limit is kept inside, since a killed nsenter would leave its child running.
        words = [*self.entering(node), "timeout", "--verbose", "--signal=KILL", timeout, *command]
        source = {"input": input} if isinstance(input, str) else {"stdin": input}
        done = subprocess.run(
            list(map(str, words)), env=self.env, capture_output=True, errors="replace", **source
        )
        failure = f"{command} on {node} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
        assert not (check and done.returncode), failure
        return done.stdout

    def entering(self, node):
        """The words that run the command after them on a node, or on "control"."""
        if node == "control":
            return self.launcher
        spaces = {kind: kind for kind in ("net", "pid", "uts", "ipc", "cgroup")}
        return (*_nsenter(self._proc(node), mount="mnt", **spaces), "env", f"PATH={_NODE_PATH}")

    def path(self, node, path):
        """Where the test finds a running node's file."""
        return self._proc(node) / "root" / Path(path).relative_to("/")

    @property
    def kubeconfig(self):
        return self.folder / "keys/admin.conf"

    @property
    def launcher(self):
        """The words that run a command on the control network, with the cluster's DNS.

        It has this machine's files and pids, and is killed when the cluster ends.
        """
        resolver = 'mount --bind "$0" /etc/resolv.conf; exec "$@"'
        return (
            *cgroups.joining(self._group("control")),
            *_nsenter(self._proc("control"), net="net"),
            *("unshare", "--mount", "sh", "-ec", resolver, str(self.folder / "resolv.conf")),
        )

    def spawn(self, *command, **options):
        """Start a command on the control network. Options are those of `Popen`."""
        options.setdefault("env", self.env | {"PATH": f"{self.env['PATH']}:{os.environ['PATH']}"})
        return self._popen(*self.launcher, *command, **options)

    def forward(self, host, port):
        """A port on this process's 127.0.0.1 that leads to an address or a name in the cluster."""
        with socket.create_server(("127.0.0.1", 0)) as listener:
            relay = sys.executable, "-IS", HERE / "relay.py", listener.fileno(), host, port
            self.spawn(*relay, pass_fds=[listener.fileno()])
            return listener.getsockname()[1]

    def load(self, *images):
        """Build images, given by name or as `layers.Image`, and import them on the live nodes."""
        built = [catalogue.build(each) if isinstance(each, str) else each for each in images]
        self._images += [each for each in images if each not in self._images]
        self._save()
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda node: self._import(node, built), self._live_nodes()))

    def kill_node(self, name):
        """Its cable goes first, so that no peer sees a connection close. Its disk is kept."""
        self.on("control", "ip", "link", "delete", f"cable{self._number(name)}")
        pid = self.folder / "logs" / name / "pid"
        self._in_cluster("sh", "-c", f"kill -KILL {pid.read_text()}")
        pid.unlink()
        cgroups.destroy(self._group(name))
        cgroups.destroy(self._group(f"{name}.plugin"))

    def start_node(self, name):
        """Boot a node that was killed, or add a new one, and wait until it is ready."""
        assert name not in self._live_nodes(), f"{name} is running"
        if name not in self.nodes:
            self.nodes.append(name)
            self._save()
        self._boot(name, [catalogue.build(e) if isinstance(e, str) else e for e in self._images])

    def cards(self, node):
        """The UUIDs of a node's GPUs."""
        first = (self._number(node) - 1) * self._gpus
        return self.driver.cards[first : first + self._gpus] if self.driver else []

    def diagnosis(self, lines=25):
        """What to read after a failure."""

        def ask(*arguments):
            return self.kubectl(*arguments, "--request-timeout=5s", check=False)

        events = ask("get", "events", "-A", "--sort-by=.metadata.resourceVersion")
        parts = {
            "nodes": ask("get", "nodes"),
            "pods": ask("get", "pods", "-A", "--output=wide"),
            "events": _tail(events, 2 * lines),
        }
        # The pods' logs are read from the disks, where those of dead nodes are too.
        for node in self.nodes:
            for log in sorted(self._disk(node).glob("root/var/log/pods/*/*/*.log")):
                name = f"{node}: {log.parts[-3].rpartition('_')[0]} {log.parts[-2]}/{log.name}"
                with contextlib.suppress(FileNotFoundError):
                    parts[name] = _tail(log.read_text(errors="replace"), lines)
        return "".join(f"--- {name}\n{text}\n" for name, text in parts.items()) + self._own_logs()

    def _own_logs(self):
        logs = sorted((self.folder / "logs").rglob("*.log"))
        tails = {log: _tail(log.read_text(errors="replace"), 4) for log in logs}
        return "".join(f"--- {log}\n{tail}\n" for log, tail in tails.items() if tail)

    def _start_keeper(self, detached):
        command = [sys.executable, "-m", keeper.__name__, *(["--detached"] if detached else [])]
        # In a session of its own, it outlives whatever kills the test's process group.
        process = self._popen(
            *command,
            cwd=HERE.parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            text=True,
        )
        with process.stdout as output:
            said = output.readline()
            assert said.startswith("/"), said + output.read()
        self.folder = Path(said.rstrip("\n"))

    def _start_control(self):
        for name in ("logs", "disks"):
            (self.folder / name).mkdir()
        if self._shares:
            self.shared = self.folder / "shared"
            self.shared.mkdir()
            self.shared.chmod(0o1777)
        if self._gpus:
            assert self._gpus * _MOST_NODES <= 64, "the fake driver has at most 64 cards"
            folder = self.folder / "driver"
            self.driver = FakeDriver(folder, self._gpus * _MOST_NODES, settings.DRIVER_FOLDER)
            (folder / "calls").touch()
            for each in (folder, folder / "calls"):  # Any user of a pod may call the driver.
                each.chmod(0o777)
        settings.write_control(self.folder)
        own = "--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child"
        with (self.folder / "logs/control.log").open("w") as log:
            self._popen(
                *cgroups.joining(self._group("control")),
                *("unshare", *own, "setsid", "sh", HERE / "control.sh"),
                cwd=self.folder,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._wait(lambda: _read(self.folder / "control.pid"), "the cluster's namespaces", 30)

    def _boot(self, name, built):
        number, disk, logs = self._number(name), self._disk(name), self.folder / "logs" / name
        assert number <= _MOST_NODES, f"a cluster has at most {_MOST_NODES} nodes"
        if not disk.exists():
            self._install(name)
        cgroups.make(group := self._group(name))
        devices = self._devices(name).values()
        variables = {
            "NAME": name,
            "NUMBER": number,
            "CLUSTER": self.folder,
            "PACKAGES": self._packages,
            "SERVERS": self._servers,
            "NODE_PATH": _NODE_PATH,
            "GPU_DEVICES": " ".join(["/dev/nvidiactl", *devices] if devices else []),
            "UNIFIED_CGROUP": group[0] if cgroups.UNIFIED else "",
            "HIERARCHIES": " ".join(f"{top}:{which}" for top, which, _ in cgroups.hierarchies()),
        }
        self._in_background(
            self.folder / "disks" / name,
            logs / "boot.log",
            *("env", *(f"{key}={value}" for key, value in variables.items())),
            *(*cgroups.joining(group), "unshare", "--cgroup", "sh", HERE / "node.sh", "connect"),
        )
        self._wait(lambda: _read(logs / "pid"), f"{name} to boot", 30)
        self._wait(self.path(name, "/run/containerd/containerd.sock").exists, "containerd", 60)
        self._import(name, built)
        self._wait((self.folder / "control.ready").exists, "the API server")
        self.path(name, "/etc/kubernetes/has-images").touch()
        if self._gpus:
            self._start_plugin(name)
        self._wait(lambda: self._is_ready(name), f"{name} to be ready")

    def _install(self, name):
        disk = self._disk(name)
        (disk / "root/var/lib/kubelet/device-plugins").mkdir(parents=True)
        (self.folder / "logs" / name).mkdir()
        # It wants an address that exists, but does not connect.
        spec = json.loads(self.on("control", "ctr", "--address=/dev/null", "oci", "spec"))
        keys, number = self.folder / "keys", self._number(name)
        settings.write_node(disk / "etc", keys, name, number, spec, bool(self._gpus))
        (libraries := disk / LIBRARIES.lstrip("/")).mkdir(parents=True)
        # This runc needs a newer one than Debian's, and looks where it was first unpacked.
        shutil.copy(self._packages / "conda/lib/libseccomp.so.2", libraries)
        if self._gpus:
            for library in ("libcuda.so", "libnvidia-ml.so"):
                shutil.copy(self.driver.library, libraries / f"{library}.580.1.1")
                (libraries / f"{library}.1").symlink_to(f"{library}.580.1.1")

    def _devices(self, node):
        # The fake numbers its devices backwards.
        return {c: f"/dev/nvidia{self.driver.cards[::-1].index(c)}" for c in self.cards(node)}

    def _start_plugin(self, node):
        cgroups.make(group := self._group(f"{node}.plugin"))
        self._in_background(
            self.folder / "disks" / node / "root/var/lib/kubelet/device-plugins",
            self.folder / "logs" / node / "device-plugin.log",
            *(*cgroups.joining(group), sys.executable, "-I", HERE / "device_plugin.py", LIBRARIES),
            *(f"{card}={device}" for card, device in self._devices(node).items()),
        )

    def _import(self, node, built):
        for image in built:
            present = self.on(node, *_CTR, "content", "list", "--quiet").split()
            archive = self.folder / f"{node}.tar"
            with archive.open("w+b") as stream:
                archive.unlink()
                layers.write_archive(image, stream, present)
                stream.seek(0)
                self.on(node, *_CTR, "image", "import", "--local", "-", input=stream)
            for at, source in image.linked.items():
                self._fill(node, at, source)

    def _fill(self, node, at, source):
        for target in self._disk(node).glob(f"{_SNAPSHOTS}/*/fs{at}"):
            is_layer = not any(target.parents[at.count("/")].glob("work/*"))
            if is_layer and not any(target.iterdir()):
                # Hard links cannot be made through another namespace's view of the same disk.
                plain = Path("/", target.relative_to(self._proc("control") / "root"))
                shutil.copytree(
                    source,
                    plain if plain.exists() else target,
                    copy_function=contents.link_or_copy,
                    dirs_exist_ok=True,
                )

    def _is_ready(self, name):
        node = self.get("node", name) or {"status": {}, "spec": {}}
        status, taints = node["status"], [each["key"] for each in node["spec"].get("taints", ())]
        boot = _read(self.path(name, "/run/boot_id"))
        return (
            status.get("nodeInfo", {}).get("bootID") == boot
            and any(c["type"] == "Ready" and c["status"] == "True" for c in status["conditions"])
            and not {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"} & set(taints)
            and int(status["allocatable"].get("nvidia.com/gpu", 0)) == self._gpus
            and self._reaches_services(name)
        )

    def _reaches_services(self, node="control"):
        return "10.96.0.1" in self.on(node, "nft", "list", "ruleset", check=False)

    def _in_cluster(self, *command, **options):
        spaces = _nsenter(self._proc("control"), mount="mnt", net="net", pid="pid")
        words = list(map(str, [*spaces, *command]))
        subprocess.run(words, env=self.env, stdin=subprocess.DEVNULL, check=True, **options)

    def _in_background(self, folder, log, *command):
        """It becomes a child of the cluster's first process."""
        with log.open("a") as output:
            words = "env", f"--chdir={folder}", "setsid", "--fork", *command
            self._in_cluster(*words, stdout=output, stderr=output)

    def _popen(self, *command, **options):
        self._children.append(child := subprocess.Popen(list(map(str, command)), **options))
        return child

    def _wait(self, condition, what, timeout=_START_TIMEOUT):
        """It asks seldom, because a kubectl takes processor time from what is waited for."""
        give_up = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < give_up, f"gave up waiting for {what}\n{self._own_logs()}"
            time.sleep(0.3)

    def _save(self):
        (self.folder / "cluster.pickle").write_bytes(pickle.dumps(self))

    @property
    def env(self):
        """Nothing is inherited, so that no proxy and no other cluster's settings apply."""
        return {
            "PATH": f"{self._packages}/bin:{self._servers}:{tools.SYSTEM_PATH}",
            "HOME": str(self.folder / "home"),
            "KUBECONFIG": str(self.kubeconfig),
            "CONTROL": CONTROL,
            "MOST_NODES": str(_MOST_NODES),
        }

    def _number(self, node):
        return self.nodes.index(node) + 1

    def _live_nodes(self):
        return [node for node in self.nodes if (self.folder / "logs" / node / "pid").exists()]

    def _group(self, name):
        return cgroups.child(keeper.group_of(self.folder), name)

    def _disk(self, node):
        return self._proc("control") / "root" / self.folder.relative_to("/") / "disks" / node

    def _proc(self, node):
        """The folder in /proc of its first process."""
        if node == "control":
            return Path("/proc", _read(self.folder / "control.pid"))
        pid = _read(self.folder / "logs" / node / "pid")
        assert pid, f"{node} is not running"
        return self._proc("control") / "root/proc" / pid


def _nsenter(proc, **kinds):
    return ("nsenter", *(f"--{flag}={proc}/ns/{kind}" for flag, kind in kinds.items()))


def _read(path):
    return path.read_text().strip() if path.exists() else ""


def _tail(text, lines):
    return "\n".join(line[:700] for line in text.splitlines()[-lines:])

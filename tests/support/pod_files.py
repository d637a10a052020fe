"""Pods with more kinds of volumes, and a process that does a shim's work on their files."""

import multiprocessing
from pathlib import Path

from decamp.events.commands import Prepare
from decamp.events.model import Host, JobSpec, MemberId, Owner
from decamp.events.reports import Phase
from decamp.executors.images import transfer
from decamp.executors.images.store import open_store
from decamp.executors.linux import inventory, processes
from decamp.executors.pods.container import Volume
from decamp.executors.protocol.failures import Failed
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.runtimes.pod_files import PodFiles
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import MemberFolder, NodeConfig
from support.images import manifest_of
from support.pod_container import USER, Pod


class PodWithVolumes(Pod):
    """`volumes` has the kind, source and mode of each path. A source may be a relative one."""

    def __init__(self, pods, name, volumes=None, read_only=False):
        super().__init__(pods, pods.folder / name, "10.77.0.1")
        self._volumes, self._read_only = volumes or {}, read_only
        pods.callback(self.remove)

    def run(self, script="exec sleep 600", **settings):
        self.create(["sh", "-ec", script], **settings)
        more = [
            Volume(name="more", path=path, kind=kind, read_only=mode == "ro")
            for path, (kind, _, mode) in self._volumes.items()
            if kind
        ]
        volumes = (*self.container.volumes, *more)
        self.container = self.container.model_copy(update={"volumes": volumes})
        self.root = Path(f"/proc/{self.launcher.pid}/root")
        return self

    def sh(self, script):
        done = self.exec("sh", "-ec", script)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def _config(self, *arguments):
        config = super()._config(*arguments)
        config["root"]["readonly"] = self._read_only
        for path, (_, source, mode) in self._volumes.items():
            if not (source := self.scratch.parent / source).exists():
                source.mkdir(parents=True)
                source.chmod(0o777)
            bind = {"type": "bind", "source": str(source), "options": ["rbind", mode]}
            config["mounts"].append(bind | {"destination": path})
        return config


class Shim:
    """Calls `_Work`'s methods in a process of its own, since a tracker never ends."""

    def __init__(self, pods, pod, epoch=1, image=None, **fields):
        store = open_store(str(pods.folder / "store"), create=True)
        spec = JobSpec(name="job", command=("sh",), cwd="/home", owner=Owner(uid=USER, gid=USER))
        member = MemberId(job="j1", epoch=epoch)
        command = Prepare(
            node="a",
            incarnation="i1",
            expires=4e9,
            member=member,
            serial=100 * epoch,
            spec=spec,
            image=image,
            **fields,
        )
        self.folder = MemberFolder(pods.folder / "state/members" / str(member))
        self.folder.path.mkdir(parents=True)
        node = NodeConfig(
            store=str(pods.folder / "store"),
            host=Host(store=store.id),
            criu=None,
            sandboxed=True,
            hidden=(),
        )
        context = multiprocessing.get_context("fork")
        self._pipe, far = context.Pipe()
        self._process = context.Process(target=_serve, args=(far, self.folder, command, node, pod))
        self._process.start()
        far.close()
        pods.callback(self.kill)

    def __call__(self, name, *arguments):
        self._pipe.send((name, arguments))
        assert self._pipe.poll(60)
        failure, result = self._pipe.recv()
        if failure:
            raise Failed(failure.code, failure.message, failure.kind)
        return result

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


class _Work:
    def __init__(self, folder, command, node, pod):
        record = MemberStatus(phase=Phase.RUNNING, boot_id=inventory.boot_id())
        folder.record.write_text(record.model_dump_json())
        self._job, self._command, self._pod = ProcessTree(folder), command, pod
        self._files = PodFiles(self._job, command, node, pod.container)
        self._store, self._image, self._serial = (
            open_store(node.store),
            command.image,
            command.serial,
        )

    def start(self):
        self._files.watch()
        self._pod.launcher.start()
        self._note_keeper()
        self._files.keep()

    def take_over(self):
        self._note_keeper()
        self._files.take_over()

    def save(self):
        job, self._serial = self._job, self._serial + 1
        self._files.before_dump()
        with transfer.Upload(self._store, "j1", self._serial, 0, self._image) as upload:
            for add in self._files.pack()[0]:
                add(upload)
            if job.files:
                job.files.capture(job.pids(), upload, upload.add_files)
            manifest = manifest_of(upload.finish(), checkpoint=self._serial)
        job.thaw()
        origin = manifest.origin.model_copy(update={"epoch": self._command.member.epoch})
        self._image = transfer.commit(self._store, manifest.model_copy(update={"origin": origin}))
        return self._image

    def restore(self):
        rest = self._files.unpack(self._store, transfer.read_manifest(self._store, self._image))
        assert not rest.streams
        return self._job.watch.remark

    def finish(self):
        self._job.files.finish()

    def measure(self):
        self._files.measure()
        return self._job.folder.read_file_usage()

    def _note_keeper(self):
        self._job.folder.init.write_bytes(processes.read(self._pod.pids()[0], "stat"))


def _serve(pipe, *arguments):
    work = _Work(*arguments)
    while True:
        name, words = pipe.recv()
        try:
            pipe.send((None, getattr(work, name)(*words)))
        except Failed as error:
            pipe.send((error.failure, None))

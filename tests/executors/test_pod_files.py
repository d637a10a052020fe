"""A pod's files, between containers under runc. The job's processes are not saved here."""

import contextlib
import os
import socket
import stat
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from decamp.executors.images import transfer
from decamp.executors.images.store import open_store
from decamp.executors.linux import processes
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes.pod_files.view import ROOT
from support.bench import until
from support.files import contents, network_folder
from support.pod_container import USER
from support.pod_files import PodWithVolumes, Shim
from support.records import await_record

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")

MIB = 2**20
SECRET = b"only the node may know this"


@pytest.fixture
def data(pods):
    """A persistent volume."""
    (folder := pods.folder / "data").mkdir()
    os.chown(folder, USER, USER)
    return folder


@pytest.fixture
def open_folder():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        Path(name).chmod(0o777)
        yield Path(name)


def started(pods, volumes=None, **settings):
    pod = PodWithVolumes(pods, "old", volumes).run(**settings)
    (shim := Shim(pods, pod))("start")
    return pod, shim


def restored(pods, image, volumes=None, **fields):
    pod = PodWithVolumes(pods, "new", volumes).run()
    return pod, Shim(pods, pod, 2, image, **fields)("restore")


def describe(folder):
    def one(path):
        it = path.lstat()
        content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        links = stat.S_ISREG(it.st_mode) and it.st_nlink
        return it.st_mode, it.st_uid, it.st_gid, it.st_mtime_ns, links, content

    return {str(path.relative_to(folder)): one(path) for path in (folder, *folder.rglob("*"))}


def manifest(pods, image):
    return transfer.read_manifest(open_store(str(pods.folder / "store")), image)


def stored(pods, image):
    store, it = open_store(str(pods.folder / "store")), manifest(pods, image)
    return b"".join(transfer.read(store, it, each.name) for each in it.streams)


def test_the_layer_the_volumes_and_shm_travel_as_they_were(pods):
    for path in ("gone", "edited", "anew/old", "kept/old", "was-folder/old"):
        (file := pods.image / "home" / path).parent.mkdir(exist_ok=True)
        file.write_text("from the image")
        for each in (file, file.parent):
            os.chown(each, USER, USER)
    old, shim = started(pods)
    os.chown(old.scratch, 0, 2000)
    old.scratch.chmod(0o2777)
    old.sh(
        "cd /home; rm -r gone anew was-folder; mkdir anew; echo 1 > anew/new; echo 2 >> edited;"
        "echo 3 > was-folder; echo 4 > kept/new; echo 5 > /dev/shm/block;"
        "for at in /home /scratch; do cd $at; mkdir -p a/b; echo 6 > a/b/$(printf '\\377');"
        "echo 7 > one; ln one a/two; ln -s /nowhere link; mkfifo fifo; chmod 500 a/b;"
        "echo 8 > sparse; truncate -s 9M sparse; echo 9 >> sparse; done"
    )
    os.setxattr(old.scratch / "one", "user.note", b"kept")

    new, _ = restored(pods, shim("save"))

    for folder in ("home", "scratch", "dev/shm"):
        assert describe(new.root / folder) == describe(old.root / folder)
    assert (new.scratch / "a").stat().st_mode & stat.S_ISGID
    assert (new.scratch / "sparse").stat().st_blocks * 512 < MIB
    assert os.getxattr(new.scratch / "one", "user.note") == b"kept"
    assert not (new.folder / "upper/home/kept/old").exists()
    assert new.token in new.sh("cat /etc/hosts")
    assert new.sh("cat /var/run/secrets/kubernetes.io/serviceaccount/token") == new.token


def test_a_restore_replaces_what_init_containers_made_and_spares_a_sidecar(pods):
    volumes = {
        "/part": ("ephemeral", "scratch/part", "rw"),
        "/only-part": ("ephemeral", "other/part", "ro"),
        "/scratch/nested": ("projected", "projected", "ro"),
    }
    old, shim = started(pods, volumes)
    old.sh("echo job > /scratch/log; echo job > /part/file")
    (old.scratch.parent / "other/part/seed").write_text("first")
    image = shim("save")
    new = PodWithVolumes(pods, "new", volumes).run()
    for path in ("scratch/log", "scratch/surplus", "other/part/seed", "projected/file"):
        (new.scratch.parent / path).write_text("made again")
    (new.scratch / "run").mkdir()

    with socket.socket(socket.AF_UNIX) as sidecar, (new.scratch / "log").open() as tail:
        with contextlib.chdir(new.scratch):
            sidecar.bind("run/socket")
        Shim(pods, new, 2, image)("restore")
        assert tail.read() == "job\n"

    assert new.sh("ls /scratch /scratch/run").split()[1:] == [
        *("log", "nested", "part", "run"),
        *("/scratch/run:", "socket"),
    ]
    assert new.sh("cat /part/file /only-part/seed /scratch/nested/file") == "job\nfirstmade again"


def test_what_a_sidecar_wrote_stays_unless_the_job_may_have_written_it_or_has_it_open(pods):
    volumes = {"/tokens": ("ephemeral", "tokens", "ro")}
    old = PodWithVolumes(pods, "old", volumes).run("exec sleep 600 < /tokens/open")
    both = ("scratch/jobs", "scratch/roots", "tokens/token", "tokens/open")
    for path in (*both, "tokens/older"):
        (old.scratch.parent / path).write_text("old\n")
        os.chown(old.scratch.parent / path, 0 if "roots" in path else USER, 0)
    (shim := Shim(pods, old))("start")
    until(lambda: any("/tokens/open" in processes.open_files(pid) for pid in old.pids()))
    image = shim("save")

    new = PodWithVolumes(pods, "new", volumes).run()
    (seed := new.scratch / "of-an-init-container").touch()
    since = {"sidecars_since": seed.stat().st_ctime}
    shared = tuple(each.model_copy(update=since) for each in new.container.volumes)
    new.container = new.container.model_copy(update={"volumes": shared})
    time.sleep(0.05)  # A file's times are coarse.
    for path in (*both, "scratch/own"):
        (new.scratch.parent / path).write_text("new\n")
    remark = Shim(pods, new, 2, image)("restore")

    assert new.sh("grep -r . /scratch /tokens | sort").split() == [
        *("/scratch/jobs:old", "/scratch/own:new", "/scratch/roots:new"),
        *("/tokens/older:old", "/tokens/open:old", "/tokens/token:new"),
    ]
    assert not seed.exists()
    assert remark.endswith(": /scratch/jobs, /tokens/open")


def test_a_read_only_root_and_a_gpus_libraries_are_the_new_pods(pods):
    (library := pods.folder / "libcuda.so.1.2").touch()
    old, shim = started(pods, {"/opt/libcuda.so.1.2": (None, library, "ro")})
    (old.root / "opt/libcuda.so.1").symlink_to(library.name)
    (old.root / "opt/libcuda.so").symlink_to("libcuda.so.1")
    (old.root / "opt/libown.so").symlink_to("libown.so.1")
    image = shim("save")

    new, _ = restored(pods, image)
    assert new.sh("ls /opt") == "libown.so\n"

    locked = PodWithVolumes(pods, "locked", read_only=True).run()
    with pytest.raises(Failed, match="files in /, where this pod has no writable root"):
        Shim(pods, locked, 3, image)("restore")
    (shim := Shim(pods, locked, 4))("start")
    assert b'"/":' not in stored(pods, shim("save"))


def test_a_volume_in_memory_and_a_single_file_travel_but_the_nodes_shm_does_not(pods):
    def run(name, shm):
        pod = PodWithVolumes(pods, name, volumes | shm)
        (memory := pod.scratch.with_name("memory")).mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", memory], check=True)
        pods.callback(subprocess.run, ["umount", "--lazy", memory], check=True)
        (file := pod.scratch.with_name("file")).write_text("made by an init container")
        file.chmod(0o666)
        return pod.run()

    volumes = {"/memory": ("ephemeral", "memory", "rw"), "/file": ("ephemeral", "file", "rw")}
    old = run("old", {"/dev/shm": (None, "/dev/shm", "ro")})  # As with `hostIPC`.
    (shim := Shim(pods, old))("start")
    old.sh("echo 1 > /memory/block; echo 2 > /file")
    image = shim("save")
    assert b'"/dev/shm":' not in stored(pods, image)

    Shim(pods, new := run("new", {}), 2, image)("restore")

    assert new.sh("cat /memory/block /file") == "1\n2\n"


def test_only_what_has_changed_counts_and_is_stored_again(pods):
    old, shim = started(pods)
    old.sh("head -c 5M /dev/urandom > /home/large; head -c 1M /dev/urandom > /dev/shm/block")
    assert shim("measure").unsaved_bytes == 6 * MIB
    until(lambda: time.time() > (old.root / "home/large").stat().st_ctime + 1)
    shim("save")
    old.sh("head -c 2M /dev/urandom > /scratch/new")

    assert shim("measure").unsaved_bytes == 3 * MIB  # Shared memory is always read again.
    new = sum(each.size for each in manifest(pods, shim("save")).chunks if not each.shared)
    assert 2 * MIB < new < 2.1 * MIB

    old.sh("printf changed | dd of=/home/large conv=notrunc")
    assert restored(pods, shim("save"))[0].sh("head -c 7 /home/large") == "changed"


def test_no_device_or_foreign_set_id_file_comes_out_of_an_image(pods):
    old, shim = started(pods)
    old.sh("cd /scratch; echo > own; chmod 6755 own")
    for folder in (old.scratch, old.root / "home"):
        os.mknod(folder / "device", stat.S_IFCHR | 0o666, os.makedev(1, 5))
        (folder / "roots").write_text("program")
        (folder / "roots").chmod(0o6755)

    new, _ = restored(pods, shim("save"))

    assert stat.S_IMODE((new.scratch / "own").stat().st_mode) == 0o6755
    for folder in (new.scratch, new.root / "home"):
        assert stat.S_IMODE((folder / "roots").stat().st_mode) == 0o755
        assert not (folder / "device").exists()


@contextlib.contextmanager
def swapping(folders, target):
    """Keep exchanging each folder for a link to the target."""

    def swap():
        while not done.wait(0.0002):
            for folder in folders:
                with contextlib.suppress(OSError):
                    if folder.is_symlink():
                        folder.unlink()
                        folder.with_name("away").rename(folder)
                    else:
                        folder.rename(folder.with_name("away"))
                        folder.symlink_to(target)

    done = threading.Event()
    (thread := threading.Thread(target=swap)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("meanwhile", [False, True], ids=["beforehand", "meanwhile"])
def test_a_link_in_a_pods_files_reaches_nothing_of_the_nodes(pods, data, meanwhile, open_folder):
    """The node's folder is open to the job's user, so that only the links are in the way."""
    for number in range(20):
        (file := open_folder / str(number)).write_bytes(SECRET)
        file.chmod(0o666)
    before, volumes = describe(open_folder), {"/data": ("persistent", data, "rw")}
    places = ("home", "scratch", "dev/shm", "data")
    old, shim = started(pods, volumes)
    for at in places:
        old.sh(f"mkdir /{at}/out; cd /{at}/out; for n in $(seq 0 19); do echo job > $n; done")
        old.sh(f"ln -s {open_folder} /{at}/folder; ln -s {open_folder}/0 /{at}/file")
    image = shim("save")

    def linked(pod):
        folders = [pod.root / at / "out" for at in places]
        if meanwhile:
            return swapping(folders, open_folder)
        for at in places:
            pod.sh(f"rm -rf /{at}/out; ln -s {open_folder} /{at}/out")
        return contextlib.nullcontext()

    with linked(old):
        images = [shim("save") for _ in range(1 + 4 * meanwhile)]
    shim.kill()
    new = PodWithVolumes(pods, "new", volumes).run()
    with linked(new):
        for epoch in range(2, 3 + 4 * meanwhile):
            with contextlib.suppress(*[Failed] * meanwhile):
                Shim(pods, new, epoch, image, accept_files=True)("restore")

    assert not any(SECRET in stored(pods, each) for each in images)
    assert describe(open_folder) == before
    if not meanwhile:
        assert new.sh("cat /home/out/0 /scratch/out/0 /dev/shm/out/0") == "job\n" * 3


def test_a_mount_of_the_nodes_cannot_pass_for_an_ephemeral_volume(pods):
    (nodes := pods.folder / "nodes").mkdir()
    (nodes / "file").write_bytes(SECRET)
    volumes = {"/home/a/x": ("ephemeral", "x", "rw"), "/home/b/x": (None, nodes, "ro")}
    old, shim = started(pods, volumes)
    image = shim("save")
    new = PodWithVolumes(pods, "new", volumes).run()
    for pod in (old, new):
        pod.sh("cd /home; mv a c; ln -s b a")

    with pytest.raises(Failed, match="mounted at /home/a/x is not the volume"):
        shim("save")
    with pytest.raises(Failed, match="mounted at /home/a/x is not the volume"):
        Shim(pods, new, 2, image)("restore")
    assert (nodes / "file").read_bytes() == SECRET


def test_a_persistent_volume_goes_back_to_the_checkpoint_but_for_others_edits(pods, data):
    volumes = {"/data": ("persistent", data, "rw")}
    for name in ("input", "settings"):
        (data / name).write_text("before")
        os.chown(data / name, USER, USER)
    old, shim = started(pods, volumes)
    old.sh("cd /data; mkdir out; echo 1 > out/log; echo 1 > out/model; echo 1 > out/dropped")
    until(lambda: shim("measure").unsaved_bytes == 6)
    image, saved = shim("save"), describe(data / "out")
    old.sh(
        "cd /data; echo 2 >> out/log; echo 2 > out/draft; mv out/draft out/model; rm out/dropped;"
        "mkdir out/later; echo 2 > out/later/file; echo after > input"
    )
    (data / "settings").write_text("edited")
    (data / "notes").write_text("another's")
    shim("finish")
    shim.kill()

    _, remark = restored(pods, image, volumes)

    assert describe(data / "out") | {".": None} == saved | {".": None}
    texts = [(data / name).read_text() for name in ("input", "settings", "notes")]
    assert texts == ["before", "edited", "another's"]
    assert "kept for a week in /data/.decamp-replaced-j1-1-0" in remark
    assert (data / ".decamp-replaced-j1-1-0/out/log").read_text() == "1\n2\n"


@pytest.mark.parametrize("kind", ["local", "network"])
def test_a_restored_job_is_tracked_too_and_goes_back_after_its_shim_is_lost(pods, data, kind):
    if kind == "network":
        data = pods.enter_context(network_folder(pods.folder))
    volumes = {"/data": ("persistent", data, "rw")}
    old, shim = started(pods, volumes)
    old.sh("echo 1 > /data/log")
    image = shim("save")
    shim("finish")
    shim.kill()
    second = PodWithVolumes(pods, "second", volumes).run()
    (shim := Shim(pods, second, 2, image))("restore")
    shim("start")
    second.sh("echo 2 >> /data/log; echo 2 > /data/new")
    job = SimpleNamespace(name="j1", bench=SimpleNamespace(store=pods.folder / "store"))
    await_record(job, f"{ROOT}/data/log", f"{ROOT}/data/new")
    shim.kill()

    Shim(pods, PodWithVolumes(pods, "third", volumes).run(), 3, image)("restore")

    assert contents(data) == {"log": "1\n"}


def test_a_file_that_both_the_job_and_another_changed_refuses_the_restore(pods, data):
    volumes = {"/data": ("persistent", data, "rw")}
    old, shim = started(pods, volumes)
    old.sh("echo 1 > /data/state")
    image = shim("save")
    old.sh("echo 2 > /data/state")
    (data / "state").write_text("another's")
    shim("finish")

    with pytest.raises(Failed, match=r"^/data/state has been changed both by the job and by"):
        restored(pods, image, volumes)
    assert (data / "state").read_text() == "another's"


def test_what_a_job_wrote_before_it_had_a_shim_is_its_own(pods, data):
    volumes = {"/data": ("persistent", data, "rw")}
    script = "exec 3>> /data/log; echo 1 >&3; head -c 2M /dev/urandom > /data/model; sleep 600"
    old = PodWithVolumes(pods, "old", volumes).run(script)
    old.launcher.start()
    until(lambda: (data / "model").exists() and (data / "model").stat().st_size == 2 * MIB)
    (shim := Shim(pods, old))("take_over")
    assert shim("measure").unsaved_bytes == 2 * MIB + 2
    image, model = shim("save"), (data / "model").read_bytes()
    old.sh("echo 2 >> /data/log; echo later > /data/model")
    shim("finish")

    restored(pods, image, volumes)

    assert (data / "log").read_text() == "1\n"
    assert (data / "model").read_bytes() == model

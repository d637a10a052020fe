"""Containers under real runc and real CRIU, with the test playing the engine."""

import json
import secrets
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from decamp.events.commands import Activate, Save, Stop
from decamp.events.model import JobSpec, Owner
from decamp.events.reports import FailureKind, Phase
from decamp.executors.files import kept_layers
from decamp.executors.images import layout
from decamp.executors.isolation import sandbox
from decamp.executors.linux import as_user, processes
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes import runc
from decamp.executors.runtimes.bundle import Bundle
from decamp.executors.runtimes.rootfs import Rootfs
from decamp.executors.state import reserve
from support.bench import ME, until
from support.bundles import bind, configure, install, make_bundle
from support.drills import drill
from support.fake_driver import FakeDriver
from support.jobs import saver
from support.programs import need_criu, program

USER = Owner(uid=4242, gid=4243, groups=(4244,))

_CONFINED = """
exec 2>&1
grep -E '^(Uid|Gid|Groups|CapEff|CapBnd|NoNewPrivs|Seccomp):' /proc/self/status
cat /host/root-only || echo refused
ls /host/store /host/state-a
echo changed > /read-only/file || echo refused
ln -s anywhere /link || echo refused
echo "sysfs: $(ls /sys/firmware 2>/dev/null)"
echo done
until [ -e /host/finish ]; do sleep 0.05; done
grep -E '^(Uid|Groups|CapEff|NoNewPrivs|Seccomp):' /proc/self/status
exit 3
"""


def test_a_users_container_has_only_that_users_rights_before_and_after_a_move(bench):
    node = bench.start("a")
    bundle = make_bundle(bench.folder / "bundle", _CONFINED, USER)
    (bench.folder / "root-only").touch(0o600)
    (bench.folder / "writable").mkdir()
    (bench.folder / "writable").chmod(0o777)
    bench.store.chmod(0o755)
    everything = ["CAP_SYS_ADMIN", "CAP_DAC_OVERRIDE"]
    no_links = {"names": ["symlink", "symlinkat"], "action": "SCMP_ACT_ERRNO"}
    configure(
        bundle,
        process={
            "user": {"uid": 0, "gid": 0, "additionalGids": [6]},
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), everything),
            "noNewPrivileges": False,
            "cwd": "/host",
        },
        mounts=[bind(bench.folder, "/host"), bind(bench.folder / "writable", "/read-only", "ro")],
        linux={
            "seccomp": {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [no_links]},
            "resources": {"pids": {"limit": 77}},
        },
    )
    member = bench.member(node, bench.spec(bundle=str(bundle), owner=USER)).start()
    until(lambda: "done" in bench.lines(), bench.lines)
    before = [" ".join(line.split()) for line in bench.lines()]
    rights = [
        "Uid: 4242 4242 4242 4242",
        "Groups: 4244",
        f"CapEff: {0:016}",
        "NoNewPrivs: 1",
        "Seccomp: 2",
    ]
    assert {*rights, "Gid: 4243 4243 4243 4243", f"CapBnd: {0:016}", "sysfs:"} <= set(before)
    assert before.count("refused") == 3
    assert sum("Permission denied" in line for line in before if line.startswith("ls")) == 2

    moved = member.move(node)
    cgroups = moved.folder.read_record().cgroups
    [limited] = [
        each for each in cgroups if each.name.endswith("runc") and (each / "pids.max").exists()
    ]
    assert (limited / "pids.max").read_text() == "77\n"
    assert str(moved.pids()[0]) in (limited / "cgroup.procs").read_text().split()
    node.restart()
    (bench.folder / "finish").touch()
    assert moved.await_phase(Phase.EXITED).exit_code == 3
    assert [" ".join(line.split()) for line in bench.lines()[len(before) :]] == rights
    until(lambda: not any(each.exists() for each in (*cgroups, moved.folder.container)))


_RESULTS = """
mkdir /out; echo model > /out/model; ln -s model /out/best; rm /etc/deleted
mv /etc/set-id /etc/secret /out
echo ready; until [ -e /host/finish ]; do sleep 0.05; done
"""


def test_kept_layers_make_room_on_a_disk_that_is_nearly_full(tmp_path, monkeypatch):
    (kept := tmp_path / "layers/j1-1-0").mkdir(parents=True)
    kept_layers.sweep(tmp_path, time.time())
    assert kept.exists()
    monkeypatch.setattr(reserve, "FOR_A_SAVE", shutil.disk_usage(tmp_path).total)
    kept_layers.sweep(tmp_path, time.time())
    assert not kept.exists()


def test_what_a_container_wrote_is_its_owners_for_a_week_after_its_last_run(bench):
    node = bench.start("a")
    bundle, layers = make_bundle(bench.folder / "bundle", _RESULTS, USER), node.state_dir / "layers"
    for name, mode in (("deleted", 0o644), ("set-id", 0o4755), ("secret", 0o600)):
        (bundle / "rootfs/etc" / name).write_text("root's")
        (bundle / "rootfs/etc" / name).chmod(mode)
    configure(bundle, mounts=[bind(bench.folder, "/host")])
    spec = bench.spec(bundle=str(bundle), owner=USER)
    idle = bench.member(node, spec.model_copy(update={"command": ("sleep", "0")}), job="j2")
    idle.start().await_phase(Phase.EXITED)
    member = bench.member(node, spec).start()
    until(bench.lines)
    image = member.save(final=True).image
    assert not layers.exists(), "one wrote nothing, and the other has its layer in an image"

    (stopped := bench.member(node, spec)).start(image).stop()
    assert [each.name for each in layers.iterdir()] == [str(stopped.id)]
    (bench.folder / "finish").touch()
    (last := bench.member(node, spec)).start(image).await_phase(Phase.EXITED)
    until(lambda: not last.folder.container.exists())
    [kept] = layers.iterdir()
    assert kept.name == str(last.id) and f" {kept} " in bench.lines()[-1]
    files = {str(it.relative_to(kept)): it.stat() for it in kept.rglob("*") if not it.is_dir()}
    assert sorted(files) == ["out/best", "out/model", "out/set-id"]
    assert (files["out/set-id"].st_uid, files["out/set-id"].st_mode) == (USER.uid, 0o100755)
    with as_user.of(USER):
        assert (kept / "out/best").read_text() == "model\n"
    with as_user.of(Owner(uid=4343, gid=USER.gid)), pytest.raises(PermissionError):
        (kept / "out/model").read_text()

    node.kill()
    bench.start("a", env=bench.patched("files.retention", "it.KEPT_FOR = 0"))
    until(lambda: not kept.exists())


def test_a_bundle_that_is_changed_between_nodes_gains_its_owner_no_file(bench):
    node, script = bench.start("a"), "exec 3<> /mnt/file; echo ready; exec sleep 600"
    bundle = make_bundle(bench.folder / "bundle", script, USER)
    for name, mode in (("open", 0o666), ("closed", 0o644)):
        (bench.folder / name).mkdir()
        (bench.folder / name / "file").touch()
        (bench.folder / name / "file").chmod(mode)
    (source := bench.folder / "source").symlink_to("open")
    (unseen := bundle / "rootfs/roots").mkdir(0o700)
    (unseen / "name").touch()
    configure(bundle, mounts=[bind(source, "/mnt")])
    spec = bench.spec(bundle=str(bundle), owner=USER)
    member = bench.member(node, spec).start()
    until(bench.lines)
    # From another mount namespace, its owner can rename even a mount point.
    inside = Path(f"/proc/{member.pids()[0]}/root")
    (inside / "dev").rename(inside / "was-dev")
    (inside / "dev").symlink_to(bench.folder / "closed")
    (bench.folder / "closed/shm").mkdir(0o700)
    (bench.folder / "closed/shm/secret").touch()
    image = member.save().image
    manifest = bench.store / layout.manifest(image.job, image.checkpoint, 0)
    assert ".decamp-shm" in manifest.read_text() and "secret" not in manifest.read_text()
    (inside / "dev").unlink()
    (inside / "was-dev").rename(inside / "dev")
    image = member.save(final=True).image
    (unseen / "name").unlink()

    source.unlink()
    source.symlink_to("closed")
    failure = (refused := bench.member(node, spec)).prepare(image).failure
    assert failure.code == "paths_redirected"
    assert "/mnt/file" in failure.message
    assert not refused.pids()

    source.unlink()
    source.symlink_to("open")
    bench.member(node, spec).start(image)


def test_an_edit_that_keeps_the_size_of_a_file_that_the_job_holds_is_seen(bench):
    node, script = bench.start("a"), "exec 3< /etc/steps; echo ready; exec sleep 600"
    bundle = make_bundle(bench.folder / "bundle", script, USER)
    (steps := bundle / "rootfs/etc/steps").write_text("1")
    member = bench.member(node, spec := bench.spec(bundle=str(bundle), owner=USER)).start()
    until(bench.lines)
    image = member.save(final=True).image
    steps.write_text("2")
    failure = bench.member(node, spec).prepare(image).failure
    assert failure.message == "its root file system has changed: /etc/steps"
    steps.write_text("1")
    bench.member(node, spec).start(image)


def test_a_container_that_saves_itself_keeps_its_layer_and_directories_over_a_new_rootfs(bench):
    node = bench.start("a")
    bundle, out = make_bundle(bench.folder / "bundle"), bench.folder / "out"
    (bundle / "rootfs/etc/release").write_text("1")
    script = f"echo start >> /starts; cat /starts > {out}/starts; {saver()[2]}"
    hook = ("sh", "-c", "echo hook >> /starts")
    spec = bench.spec(
        "sh", "-c", script, bundle=str(bundle), directories=(str(out),), pre_stop=hook
    )
    member = bench.member(node, spec).start()
    bench.await_progress()
    saved = member.save("application", final=True)
    assert saved.phase is Phase.SAVED, saved.failure
    (bundle / "rootfs/etc/release").write_text("2.0")

    moved = bench.member(node, spec)
    assert moved.prepare(saved.image).phase is Phase.PREPARED
    moved.activate()
    bench.assert_counted()
    assert any("/etc/release" in report.remark for report in moved.reports())
    assert (out / "starts").read_text().split() == ["start", "hook", "start"]
    assert not (bundle / "rootfs/starts").exists()


# Rank 0 logs each step once rank 1 has sent it that step's number.
_GPU_GANG = r"""
#include <arpa/inet.h>
#include <assert.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int main(void) {
    struct sockaddr_in first = {AF_INET, htons(7000), {inet_addr("203.0.113.1")}};
    int rank = atoi(getenv("DECAMP_RANK")), wire = socket(AF_INET, SOCK_STREAM, 0), heard;
    while (rank && connect(wire, (void *)&first, sizeof first)) usleep(10000);
    if (!rank && !bind(wire, (void *)&first, sizeof first) && !listen(wire, 1))
        wire = accept(wire, 0, 0);
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
    ((void (*)(long))dlsym(cuda, "fakeAllocate"))(1 << 20);
    for (int step = 0;; step++, usleep(10000)) {
        int card = ((int (*)(void))dlsym(cuda, "fakeCompute"))();
        assert(write(wire, &step, 4) == 4 && read(wire, &heard, 4) == 4 && heard == step);
        open("/dev/nvidia0", O_RDWR);
        if (!rank) dprintf(1, "%d %d %s\n", step, card, errno == ENXIO ? "allowed" : "barred");
    }
}
"""
# A /dev of the executor's own, with a GPU that has no driver. A barred one would give EPERM.
_WITH_A_CARD = """
mkdir -p "$0"; mount -t tmpfs dev "$0"; cp -ax /dev/. "$0"; mount --bind /dev/pts "$0/pts"
rm -f "$0"/nvidia[0-9]*; mknod "$0/nvidia0" c 60 0
mount --move "$0" /dev; exec "$@"
"""


def test_a_gang_of_gpu_containers_is_drilled_and_moved_but_not_onto_a_changed_rootfs(bench, bridge):
    bundle, driver = make_bundle(bench.folder / "bundle"), FakeDriver(bench.folder / "driver")
    compiler = [program("gcc"), "-xc", "-", "-o", bench.folder / "compute", "-ldl"]
    subprocess.run(compiler, input=_GPU_GANG, text=True, check=True)
    install(bundle / "rootfs", bench.folder / "compute")
    wrapper = ("unshare", "--mount", "sh", "-ec", _WITH_A_CARD, bench.folder / "dev")
    a, b = bench.start("a", "b", env=driver.env, wrapper=wrapper, bridge=bridge)
    addresses = ("203.0.113.1/24", "203.0.113.2/24")
    spec = bench.spec("compute", bundle=str(bundle), gpus=1, members=2, addresses=addresses)

    def order(gang, kind, **fields):
        serial = next(bench.serials)
        sent = [member.send(kind, serial=serial, **fields) for member in gang]
        reports = [member.answer(each) for member, each in zip(gang, sent, strict=True)]
        assert [report.failure for report in reports] == [None, None]
        return [report.image for report in reports]

    def start(nodes, card, images=(None, None)):
        gang = [bench.member(node, spec, [card], rank=rank) for rank, node in enumerate(nodes)]
        for member, image in zip(gang, images, strict=True):
            assert member.prepare(image).failure is None
        order(gang, Activate)
        bench.assert_counted()
        return gang

    gang = start((a, b), driver.cards[0])
    images = order(gang, Save, method="criu", hold=600, final=True)
    order(gang, Stop)
    start((b, a), driver.cards[1], images)
    assert (bench.lines()[0], bench.lines()[-1].split()[1:]) == ("0 0 allowed", ["1", "allowed"])

    calls = driver.calls()
    assert drill(a, spec, *images) == {}
    assert driver.calls() == calls
    bench.assert_counted()

    (bundle / "rootfs/bin/cat").unlink()
    [failure] = drill(a, spec, *images).values()
    assert (failure.code, failure.kind) == ("files_changed", FailureKind.CHANGED)
    assert failure.message == "rank 0: its root file system has changed: /bin/cat"


@pytest.fixture
def bridge():
    need_criu()
    name = f"dt{secrets.token_hex(4)}"
    # With ARP on, the host would answer there for a member's address if it had the same one.
    settings = ("up", "arp", "off", "type", "bridge")
    subprocess.run([program("ip"), "link", "add", name, *settings], check=True)
    yield name
    subprocess.run([program("ip"), "link", "delete", name], check=True)


def test_a_root_that_would_give_its_owner_too_much_is_not_built(bench):
    model = make_bundle(bench.folder / "model", owner=USER)
    (model / "rootfs/link").symlink_to("/dev")
    (closed := bench.folder / "closed/open").mkdir(parents=True)
    closed.parent.chmod(0o700)

    def build(bundle):
        sandbox.enter()
        Rootfs(bundle, bundle.path / "layer").build(bundle.path / "work", (), ())

    def refusal(name, **sections):
        configure(path := shutil.copytree(model, bench.folder / name, symlinks=True), **sections)
        bundle = Bundle(bench.spec(bundle=str(path), owner=USER), [bench.store])
        with ThreadPoolExecutor(1) as thread:  # Its mounts end with it.
            return thread.submit(build, bundle).exception().failure.message

    assert "user 4242 cannot open" in refusal("source", mounts=[bind(closed, "/mnt")])
    assert "private to the executor" in refusal("root", root={"path": str(bench.folder)})
    nested = [bind(bench.folder, "/host"), bind(model, "/host/new")]
    assert "create it there" in refusal("point", mounts=nested)
    assert not (bench.folder / "new").exists()
    assert "mounted at /dev" in refusal("link", mounts=[bind(model, "/link")])


def test_what_runc_would_do_as_root_is_refused_with_the_reason(bench):
    model = make_bundle(bench.folder / "model", owner=USER)
    node = bench.start("a")
    (bench.folder / "roots.log").touch()
    (bench.folder / "roots.log").chmod(0o666)

    def refusal(name, log=f"{bench.log}", **sections):
        configure(bundle := shutil.copytree(model, bench.folder / name), **sections)
        member = bench.member(node, bench.spec(bundle=str(bundle), owner=USER, log=log))
        failure = member.prepare().failure or member.activate().failure
        assert failure.kind is FailureKind.JOB, failure
        assert not member.pids()
        return failure.message

    host = bind(bench.folder, "/host")
    assert "inside a mount" in refusal("cwd", mounts=[host], process={"cwd": "/host/model"})
    assert "a file of its owner's" in refusal("log", log=str(bench.folder / "roots.log"))
    assert "in the bundle's rootfs" in refusal("program", process={"args": ["absent"]})

    # Some versions of runc take a group's number for a name.
    (model / "rootfs/etc/group").write_text("4244:x:0:\n")
    member = bench.member(node, bench.spec("sleep", "600", bundle=str(model), owner=USER))
    if failure := member.prepare().failure or member.activate().failure:
        assert "to group 0" in failure.message
    else:
        assert processes.status(member.pids()[0])["Groups"] == "4244"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"process": {}}, "give a command"),
        ({"process": {"args": "sh"}}, "process.args"),
        ({"process": {"args": ["sh"], "user": {"uid": 1000}}}, "submit it as that user"),
        ({"process": {"rlimits": [{"type": "NOFILE", "soft": 1, "hard": 1}]}}, "not a limit"),
        ({"linux": {"resources": {"memory": {"limit": "1g"}}}}, "memory.limit"),
        ({"hooks": {"prestart": [{"path": "/bin/true"}]}}, "would run as root"),
        ({"linux": {"devices": [{"path": "/dev/sda"}]}}, "/dev/sda"),
        ({"linux": {"sysctl": {"kernel.msgmax": "1"}}}, "linux.sysctl"),
        ({"linux": {"seccomp": {"ListenerPath": "/run/agent"}}}, "listener"),
        ({"mounts": [{"destination": "/mnt", "type": "ext4"}]}, "'ext4'"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(config, words, tmp_path):
    with pytest.raises(Failed, match=words):
        _bundle(tmp_path, config)


def test_runc_is_told_nothing_that_it_was_not_meant_to_be(tmp_path):
    theirs = {
        "process": {"args": ["sh"], "oomScoreAdj": -1000, "apparmorProfile": "unconfined"},
        "mounts": None,
        "annotations": {"org.criu.config": "/tmp/theirs"},
        "linux": {
            "cgroupsPath": "/system.slice",
            "namespaces": [{"type": "network", "path": "/proc/1/ns/net"}],
            "resources": {"devices": [{"allow": True}], "cpu": {"shares": 9999, "quota": 5000}},
        },
    }
    ours = runc.configure(_bundle(tmp_path, theirs), {}, [Path("/dev/zero")])
    for word in ("oomScore", "apparmor", "criu", "slice", "/proc/1", "9999"):
        assert word not in json.dumps(ours)
    assert ours["linux"]["resources"] == {
        "cpu": {"quota": 5000},
        "devices": [
            {"allow": False, "access": "rwm"},
            {"allow": True, "access": "rw", "type": "c", "major": 1, "minor": 5},
        ],
    }


def _bundle(folder, config):
    need_criu()
    (folder / "config.json").write_text(json.dumps({"process": {"args": ["sh"]}} | config))
    return Bundle(JobSpec(name="job", command=(), bundle=str(folder), owner=ME))

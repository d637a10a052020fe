"""A job's files go with it between nodes that do not share /tmp, and other people's stay."""

import os
import struct

import pytest

from decamp.events.commands import Save
from decamp.events.reports import FailureKind, Phase
from decamp.executors.images import transfer
from decamp.executors.images.store import open_store
from support.bench import until
from support.drills import drill
from support.files import Obedient, contents, network_folder
from support.jobs import COUNTER, saver
from support.owners import NOBODY, OWNERS
from support.programs import need_criu, program
from support.unpacked import libnss_sss


def usages(bench):
    return [each.usage for beat in bench.heartbeats[-2:] for each in beat.members]


@pytest.mark.parametrize("owner", OWNERS)
def test_all_that_a_job_made_on_its_nodes_disk_goes_with_it_there_and_back(bench, pair, owner):
    a, b = pair
    job = Obedient(a, owner=owner)
    job.do("""
os.makedirs("/tmp/work/empty"); os.mkdir("/tmp/work/draft", 0o750); os.chdir("/tmp/work")
Path("draft/part").write_text("renamed with its folder"); os.rename("draft", "final")
Path("old").write_text("to be deleted"); Path("results").write_text("1\\n"); Path("nothing").touch()
Path(os.fsdecode(b"caf\\xe9 \\n%41")).write_text("odd name")
Path("large").write_bytes(noise := os.urandom(9 * 2**20)); os.chmod("large", 0o640)
os.system("mkfifo pipe && ln -s final/part link && echo short-lived > by-shell")
held = open("held", "w+"); held.write("kept"); held.flush(); pipe = os.open("pipe", os.O_RDWR)
os.write(pipe, b"unread")
""")
    a.path("/tmp/work/strangers").write_text("not the job's")
    assert job.move(b) == ""
    job.do("""
assert Path("link").read_text() == "renamed with its folder" and not os.listdir("empty")
assert Path("large").read_bytes() == noise and os.stat("large").st_mode & 0o777 == 0o640
assert os.stat("final").st_mode & 0o777 == 0o750 and os.stat("final").st_uid == os.getuid()
assert Path(os.fsdecode(b"caf\\xe9 \\n%41")).read_text() == "odd name" and os.path.exists("nothing")
assert os.pread(held.fileno(), 9, 0) == b"kept" and os.read(pipe, 9) == b"unread"
assert Path("by-shell").read_text() == "short-lived\\n" and not os.path.exists("strangers")
os.unlink("old"); shutil.rmtree("final"); open("results", "a").write("2\\n"); held.write(" on")
held.flush()
""")
    assert job.move(a) == ""
    job.do("""
assert Path("results").read_text() == "1\\n2\\n" and Path("held").read_text() == "kept on"
assert not os.path.exists("old") and not os.path.exists("final")
assert Path("strangers").read_text() == "not the job's"
""")
    assert not [*a.path("/tmp").glob(".decamp*"), *a.path("/tmp/work").rglob(".decamp*")]


def test_only_what_has_changed_is_stored_again_and_small_files_share_chunks(bench, pair):
    job = Obedient(pair[0])
    job.do("""
os.mkdir("/tmp/many")
for number in range(3000): Path(f"/tmp/many/{number}").write_bytes(os.urandom(4000))
""")
    until(lambda: any(each.file_bytes == 12_000_000 for each in usages(bench)))
    first = job.save()
    job.do("Path('/tmp/many/7').write_text('changed'); Path('/tmp/many/new').write_text('new')")
    second = job.member.answer(job.member.send(Save, method="criu", final=True, base=first)).image
    streams = transfer.read_manifest(open_store(str(bench.store)), second).streams
    groups = [each for each in streams if each.name.startswith(".decamp-files/")]
    fresh = [
        it for each in groups for it in each.chunks if not it.shared and "index" not in each.name
    ]
    assert len(groups) < 60 and 1 <= len(fresh) <= 3
    job.restore(pair[1], second)
    job.do(
        "assert len(os.listdir('/tmp/many')) == 3001 and open('/tmp/many/7').read() == 'changed'"
    )


def test_a_library_compiled_by_the_job_or_by_an_earlier_one_is_there_after_a_move(bench, pair):
    a, b = pair
    (bench.folder / "kernel.c").write_text("int answer(void) { return ANSWER; }")
    build = f"{program('gcc')} -shared -fPIC kernel.c -DANSWER=%d -o /tmp/torchinductor_me/%s.so"
    a.run("sh", "-c", "mkdir /tmp/torchinductor_me && " + build % (1, "earlier"))
    b.run("sh", "-c", "mkdir /tmp/torchinductor_me && " + build % (9, "own"))
    theirs = b.path("/tmp/torchinductor_me/own.so").read_bytes()
    job = Obedient(a)
    job.do(f"""
import ctypes; assert not os.system({build % (2, "own")!r})
kernels = [ctypes.CDLL(f"/tmp/torchinductor_me/{{name}}.so") for name in ("earlier", "own")]
""")
    image = job.save()
    assert drill(b, job.spec, image) == {}
    for node in (b, a):
        job.move(node)
        job.do("assert [each.answer() for each in kernels] == [1, 2]")
    assert b.path("/tmp/torchinductor_me/own.so").read_bytes() == theirs
    assert os.listdir(b.path("/tmp/torchinductor_me")) == ["own.so"]  # noqa: PTH208


def sssd_cache(seed, name):
    """A `passwd` cache in SSSD's format, whose one hash slot leads to user 7000."""
    barrier, nothing, text = 0xF0000001, 0xFFFFFFFF, f"{name}\0*\0\0/\0/bin/sh\0".encode()
    record = struct.pack("IIQ6I", barrier, 120, 2**40, nothing, nothing, 0, 0, 0, barrier)
    record += struct.pack("4I", 16, 7000, 7000, len(text)) + text
    header = struct.pack("13I4x", barrier, 1, 1, 1, seed, 400, 8, 4, 56, 456, 464, 0, barrier)
    return (header + record.ljust(408, b"\0") + bytes(4)).ljust(9 * 2**20, b"\xff")


def test_a_job_that_has_looked_up_a_user_through_sssd_moves_and_sees_the_new_cache(bench):
    need_criu()
    script = (
        'mount -t tmpfs x /var/lib && mkdir -p /var/lib/sss/mc && cp "$0" /var/lib/sss/mc/passwd'
    )
    nodes = []
    for seed, name in enumerate(("a", "b")):
        (cache := bench.folder / f"cache-{name}").write_bytes(sssd_cache(seed, f"ada-on-{name}"))
        wrapper = ("unshare", "--mount", "sh", "-c", f'{script} && exec "$@"', str(cache))
        nodes.append(bench.start(name, wrapper=wrapper))
    job = Obedient(nodes[0])
    job.do(f"""
import ctypes; sss = ctypes.CDLL({str(libnss_sss())!r})
def user():
    found, text = (ctypes.c_char_p * 6)(), ctypes.create_string_buffer(999)
    sss._nss_sss_getpwuid_r(7000, found, text, 999, ctypes.byref(ctypes.c_int()))
    return found[0]
assert user() == b"ada-on-a" and "sss/mc/passwd" in open("/proc/self/maps").read()
""")
    job.move(nodes[1])
    job.do("assert b'ada-on-b' in (user(), user())")


def test_a_script_that_is_edited_meanwhile_goes_on_as_it_was_and_the_edit_stays(bench, pair):
    script = bench.folder / "run.sh"
    script.write_text(
        "until [ -e go ]; do echo waiting; sleep 0.01; done\n" + "#\n" * 999 + "echo lr=1\n"
    )
    source = bench.member(pair[0], bench.spec("bash", "run.sh")).start()
    bench.await_progress()
    image = source.save(final=True).image
    script.write_text(edited := script.read_text().replace("lr=1", "lr=0.5"))
    target = bench.member(pair[1], source.spec)
    assert f"{script} differs on this node" in target.prepare(image).remark
    target.activate()
    last = target.move(pair[0])
    (bench.folder / "go").touch()
    assert last.await_phase(Phase.EXITED).exit_code == 0
    assert (bench.lines()[-1], script.read_text()) == ("lr=1", edited)


def test_what_others_did_after_a_final_image_stays_or_is_named(bench, pair):
    a, b = pair
    (work := bench.folder / "work").mkdir()
    (work / "data").write_bytes(data := os.urandom(17 * 2**20))
    job = Obedient(a, cwd=str(work))
    job.do("""
for name in ("edited", "deleted"): Path(name).write_text("the job's")
data, out, log = open("data"), open("out", "w"), open("log", "a")
Path("/tmp/result").write_text("the job's")
""")
    image = job.save(final=True)
    (work / "deleted").unlink()
    for path in (work / "edited", work / "log", work / "out", work / "data", b.path("/tmp/result")):
        path.write_text("another's")
    failure = job.prepare(b, image).failure
    assert (failure.code, failure.kind) == ("files_changed", FailureKind.CHANGED)
    assert f"{work}/data is not as the job had it open" in failure.message
    assert f"{work}/out is open for writing" in failure.message
    assert "/tmp/result is somebody else's" in failure.message
    assert {*contents(work).values(), b.path("/tmp/result").read_text()} == {"another's"}

    (work / "data").write_bytes(data)
    os.utime(work / "data", ns=(0, 0))
    (work / "out").unlink(), b.path("/tmp/result").unlink()
    assert job.restore(b, image) == f"{work}/log has changed, and the job goes on appending to it"
    job.do("""
assert Path("/tmp/result").read_text() == "the job's" and not os.path.exists("deleted")
assert Path("edited").read_text() == "another's" and os.path.samefile(out.fileno(), "out")
""")


def test_a_log_on_a_nodes_own_disk_is_whole_wherever_the_job_goes(bench, pair):
    a, b = pair
    a.path("/tmp/project").mkdir()
    spec = bench.spec(*COUNTER, cwd="/tmp/project", log="/tmp/project/job.log")
    member = bench.member(a, spec).start()
    for node in (b, a):
        bench.log = member.node.path(spec.log)
        bench.assert_counted()
        member = member.move(node)
    bench.log = a.path(spec.log)
    bench.assert_counted()


def test_a_job_that_saves_itself_and_exits_at_once_keeps_its_last_file(bench, pair):
    a, b = pair
    command = saver(before="mkdir -p /tmp/out; echo $i >> /tmp/out/saves", after="exit 0")
    member = bench.member(a, bench.spec(*command, method="application")).start()
    for node in (b, a, b):
        bench.await_progress()
        member = member.move(node, "application")
    assert len(b.path("/tmp/out/saves").read_text().split()) == 3


def test_what_is_excluded_stays_behind(bench, pair):
    job = Obedient(pair[0], exclude=("/tmp/data",))
    job.do(
        "os.mkdir('/tmp/data'); Path('/tmp/data/set').write_text('x'); Path('/tmp/kept').touch()"
    )
    job.move(pair[1])
    job.do("assert os.path.exists('/tmp/kept') and not os.path.exists('/tmp/data')")


def test_a_job_past_a_limit_is_told_at_once_and_goes_only_where_its_files_are(bench):
    need_criu()
    lower = "it.MOST_FILES = 20; it.LOCAL = it.Allowance(2000, 2000)"
    a, b = bench.start("a", "b", env=bench.patched("files.scope", lower))
    job = Obedient(a)

    def warned(words):
        return any(words in warning for usage in usages(bench) for warning in usage.warnings)

    job.do("Path('/tmp/large').write_bytes(b'x' * 3000)")
    until(lambda: warned("on its node's own disk"))
    job.do("[Path(f'/tmp/{n}').touch() for n in range(30)]")
    until(lambda: warned("more than 20 files"))
    image = job.save(final=True)
    message = job.prepare(b, image).failure.message
    assert "/tmp/large was too large to travel" in message and "/tmp holds more" in message
    assert job.restore(a, image) == ""
    job.member.stop()
    assert "so they cannot all go back" in job.prepare(a, image).failure.message


def test_hard_links_acls_and_attributes_travel(bench, pair):
    job = Obedient(pair[0], owner=NOBODY)
    job.do("""
import struct
rules = [(1, 4, -1), (2, 4, 4242), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)
os.mkdir("/tmp/out"); os.chmod("/tmp/out", 0o2770); os.chdir("/tmp/out")
Path("model").write_text("1"); os.link("model", "best"); shutil.copy2("model", "copy")
attributes = {"user.step": b"1", "system.posix_acl_access": acl}
for name, value in attributes.items(): os.setxattr("model", name, value)
""")
    job.move(pair[1])
    job.do("""
assert os.path.samefile("model", "best") and not os.path.samefile("model", "copy")
assert {name: os.getxattr("model", name) for name in attributes} == attributes
assert os.stat("model").st_mode & 0o777 == 0o440 and os.stat(".").st_mode & 0o7777 == 0o2770
""")


def test_a_node_without_fanotify_runs_jobs_and_says_what_will_not_travel(bench):
    need_criu()
    refusing = "it._CLOEXEC_NONBLOCK_UNLIMITED = -1"
    a, b = bench.start("a", "b", env=bench.patched("files.fanotify", refusing))
    job = Obedient(a)
    job.do("held = open('/tmp/held', 'w+'); held.write('kept'); held.flush()")
    until(lambda: any("cannot see what it writes" in str(it.warnings) for it in usages(bench)))
    job.move(b)
    job.do("assert Path('/tmp/held').read_text() == 'kept'")


def test_a_deleted_file_that_its_file_system_only_renamed_travels(bench):
    need_criu()
    with network_folder(bench.folder) as network:
        a, b = bench.start("a", "b")
        job = Obedient(a, owner=NOBODY, cwd=str(network))
        job.do("""
held = [open(name, "w+", 1) for name in ("gone", "/tmp/.nfs00000000000000a700000001")]
os.unlink("gone"); [each.write("kept\\n") for each in held]
""")
        assert [each.name[:12] for each in network.iterdir()] == [".fuse_hidden"]
        image = job.save(final=True)
        job.restore(b, image)
        job.member.stop()
        job.restore(a, image)  # An image serves more than once.
        for node in (b, a):
            job.move(node)
            job.do("assert [os.pread(each.fileno(), 9, 0) for each in held] == [b'kept\\n'] * 2")
        job.member.stop()
        until(lambda: not list(network.iterdir()))


def test_drills_tell_a_large_file_that_the_target_lacks_from_one_that_the_job_changed(bench, pair):
    a, b = pair
    a.path("/tmp/shard").write_bytes(bytes(17 * 2**20))
    job = Obedient(a)
    job.do("shard = open('/tmp/shard')")
    image = job.save()
    job.do("shard.close(); os.unlink('/tmp/shard')")
    at_source, at_target = (drill(node, job.spec, image)[image.checkpoint] for node in (a, b))
    assert at_source != at_target and at_target.message.endswith("copy it to this node")

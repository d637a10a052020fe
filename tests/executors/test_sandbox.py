"""A job has its submitter's umask and limits, and IPC objects and terminals of its own."""

import resource
import stat

from support.bench import until
from support.owners import NOBODY
from support.programs import need_criu

SETTINGS = "echo $(umask) $(ulimit -Sn) $(ulimit -Hn) $(ulimit -Ss)"


def test_the_submitters_umask_and_limits_hold_as_far_as_each_node_allows(bench):
    need_criu()
    a = bench.start("a", wrapper=["prlimit", "--nofile=4000"])
    b = bench.start("b", wrapper=["prlimit", "--nofile=4000"])
    hard_stack = resource.getrlimit(resource.RLIMIT_STACK)[1]
    spec = bench.spec(
        *("sh", "-c", f"touch made; while sleep 0.05; do {SETTINGS}; done"),
        owner=NOBODY,
        umask=0o077,
        limits=(("NOFILE", 777, -1), ("STACK", 2**22, hard_stack), ("UNHEARD_OF", 0, 0)),
        pre_stop=("sh", "-c", f"{SETTINGS} > hook"),
    )
    member = bench.member(a, spec).start()
    bench.await_progress()
    image = member.save(final=True).image
    assert set(bench.lines()) == {"0077 777 4000 4096"}
    assert (bench.folder / "hook").read_text() == "0077 777 4000 4096\n"
    for path in (bench.log, bench.folder / "made", bench.folder / "hook"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    bench.log.unlink()
    bench.member(b, spec).start(image)
    until(bench.lines)
    assert stat.S_IMODE(bench.log.stat().st_mode) == 0o600

"""A copy that is frozen for want of a lease gives way to its successor, and to no other job."""

import time

import pytest

from decamp.events.commands import Activate
from decamp.events.reports import Phase
from decamp.executors.isolation import side_folders
from decamp.executors.shim import lease
from decamp.executors.state.member_dir import replace
from support.bench import ME, until
from support.jobs import saver

SHORT, LONG = 2, 600


def renew(member, extra=0):
    """The engine's word, for the lease's length and `extra` seconds."""
    now = lease.uptime() + member.node.host.extra_uptime
    replace(member.folder.renewed, repr(now + extra).encode())


@pytest.fixture
def frozen(bench, work, pair):
    """The copy, its job's spec without a lease, and its last image."""
    spec = bench.spec(*saver(before=f"echo $i > {work}/step"), directories=(str(work),))
    image = bench.member(pair[0], spec).start().save("application", final=True).image
    member = bench.member(pair[0], spec.model_copy(update={"lease": SHORT}))
    member.prepare(image)
    member.send(Activate)
    until(lambda: renew(member) or member.reports()[-1].phase is Phase.RUNNING)
    time.sleep(SHORT)  # Until the last renewal has run out.
    until(lambda: not side_folders.overlapping(work / "inner", (), ME), "the lock to be loosened")
    until(member.is_frozen)
    return member, spec, image


def test_a_job_is_recovered_in_the_directory_of_its_frozen_copy(bench, work, pair, frozen):
    old, spec, image = frozen
    bench.member(pair[1], spec).start(image)
    bench.await_progress()
    renew(old, LONG)
    until(lambda: "the job stays frozen" in old.folder.log.read_text())
    assert old.is_frozen()
    assert old.stop().phase is Phase.STOPPED
    assert bench.member(pair[0], spec).prepare(image).failure.code == "directory_busy"
    bench.await_progress()


def test_a_frozen_copy_keeps_other_jobs_out_and_has_its_directory_again_when_it_thaws(
    bench, work, pair, frozen
):
    old, spec, image = frozen
    (other := bench.member(pair[1], spec, job="j2")).prepare()
    assert other.activate().failure.code == "directory_busy"
    renew(old, LONG)
    bench.assert_counted()
    assert bench.member(pair[1], spec).prepare(image).failure.code == "directory_busy"
    old.stop()
    assert not (work.parent / ".work.decamp").exists()

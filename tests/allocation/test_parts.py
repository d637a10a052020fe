from pathlib import Path

import pytest

from decamp.allocation import embedded_engine
from decamp.allocation.exec_options import ExecOptions
from decamp.allocation.gpus import allotted
from decamp.allocation.job_lock import FileLock, StoreLease, share
from decamp.allocation.schedulers import Term, read_term
from decamp.errors import DecampError
from decamp.events.model import Gpu
from decamp.executors.images.store import open_store
from decamp.jobfile import JobFile
from decamp.rules import load_rules

JOURNALS = sorted(Path(__file__).parent.glob("fixtures/journal-*.json"))
CARDS = [Gpu(uuid=f"GPU-{name}", chip="H100", memory=1) for name in ("aa", "ab", "c")]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, ("GPU-aa", "GPU-ab", "GPU-c")),
        ("", ()),
        ("2, 0", ("GPU-c", "GPU-aa")),
        ("GPU-ab", ("GPU-ab",)),
        ("GPU-a", None),
        ("3", None),
        ("NoDevFiles", None),
    ],
)
def test_only_gpus_that_are_certainly_the_allocations_are_used(visible, expected):
    assert allotted(visible, CARDS) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("JobState=RUNNING Restarts=1 SubmitTime=5 EndTime=90", Term("running", 90)),
        ("JobState=RUNNING Restarts=1 EndTime=Unknown PreemptTime=None", Term()),
        ("JobState=RUNNING Restarts=1 EndTime=90 PreemptTime=80", Term("preempted", 90)),
        ("JobState=STOPPED Restarts=1 EndTime=90", Term("running", 90)),
        ("JobState=SUSPENDED Restarts=1 EndTime=90", Term("running", 90)),
        ("JobState=COMPLETING Restarts=2", Term("preempted", requeued=True)),
        ("JobState=COMPLETING Reason=TimeLimit Restarts=1", Term("timed_out")),
        ("JobState=COMPLETING Restarts=1 PreemptTime=80", Term("dismissed")),
        ("JobState=COMPLETING Restarts=1 Comment= JobState=RUNNING", Term("dismissed")),
        ("", None),
    ],
)
def test_what_scontrol_shows_is_read_for_this_task_alone(fields, expected):
    other = "JobId=70 JobName=x UserId=u JobState=PENDING Restarts=9"
    shown = f"{other}\nJobId=7 JobName=a JobState=RUNNING UserId=u {fields}"
    assert read_term(shown, "7", restarts=1) == expected


def test_a_claim_is_taken_over_only_when_it_has_lapsed_and_then_for_good(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("decamp.allocation.job_lock.monotonic", lambda: now[0])
    store = open_store(str(tmp_path), create=True)
    holder, rival, third = (StoreLease(store, "job") for _ in range(3))
    assert holder.take()
    for _ in range(3):
        assert holder.renew(store) and not rival.take()
        now[0] += holder.lease
        assert not rival.take()
    now[0] += holder.lease
    assert rival.take() and rival.holds() and not holder.holds()
    with pytest.raises(DecampError, match="taken the job over"):
        holder.renew(store)
    holder.release()
    assert rival.renew(store) and not third.take()
    rival.release()
    assert third.take()


def test_the_lock_is_not_free_while_another_task_of_its_last_holder_lives(tmp_path):
    store = open_store(str(tmp_path), create=True)
    holder, successor = (FileLock(tmp_path / "job/lock") for _ in range(2))
    assert holder.take()
    with share(store, "job", leased=False):
        holder.release()
        assert not successor.take()
    assert successor.take()
    successor.release()


def options_for(folder, *command, submission="1", members=1):
    spec = JobFile(name="job", command=list(command), members=members).spec("")
    return ExecOptions(spec, True, "n", (), str(folder), None, 1.0, submission, False, load_rules())


def test_where_its_ranks_meet_is_no_part_of_a_gangs_command(tmp_path):
    def marks(*words):
        return options_for(tmp_path, "torchrun", *words, members=2).marks()

    first = marks("--master-addr", "a", "--rdzv_id=1", "train.py")
    assert first == marks("--master-addr", "b", "--rdzv_id=2", "train.py")
    assert first != marks("--master-addr", "a", "--rdzv_id=1", "other.py")


@pytest.mark.anyio
@pytest.mark.parametrize("journal", JOURNALS, ids=lambda path: path.stem)
async def test_old_journals_open_and_others_are_refused_by_name(tmp_path, journal):
    rules, spec = load_rules(), JobFile(name="job", command="true", gpus=2).spec("")
    options = ExecOptions(spec, True, "node", (), str(tmp_path), None, 1.0, "1", False, rules)
    store, key = options.open_store(create=True), f"{options.folder}/journal.json"
    lock = StoreLease(store, options.folder)
    assert lock.take()
    store.put(key, journal.read_bytes())
    async with embedded_engine.start(options, rules, lock, print) as engine:
        job = await engine.job()
    assert (job.state, job.gpus, bool(job.last_checkpoint)) == ("waiting", 2, True)

    for text, complaint in [(b'{"format": 99}', "has format 99"), (b"{", "is damaged")]:
        store.put(key, text)
        with pytest.raises(DecampError, match=complaint):
            async with embedded_engine.start(options, rules, lock, print):
                pass

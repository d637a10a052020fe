import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decamp.events.commands import Activate, Prepare, Save, Stop
from decamp.events.model import JobSpec, MemberId, Owner
from decamp.executors.protocol.command_log import GRACE, CommandLog, Verdict

HERE = "boot/state"
FIELDS = {
    Prepare: {"spec": JobSpec(name="train", command=["true"], owner=Owner(uid=1, gid=1))},
    Save: {"method": "criu", "final": False},
}


def command(kind, serial, *, job="a", epoch=1, rank=0, expires=100.0, incarnation=HERE):
    return kind(
        node="n",
        incarnation=incarnation,
        expires=expires,
        member=MemberId(job=job, epoch=epoch, rank=rank),
        serial=serial,
        **FIELDS.get(kind, {}),
    )


def deliver(command_log, command, now=0.0):
    verdict = command_log.judge(command, HERE, now)
    if verdict is Verdict.NEW:
        command_log.admit(command)
    return verdict


@pytest.fixture
def command_log():
    """With the second run of job `a` under way."""
    command_log = CommandLog()
    command_log.admit(command(Prepare, 4, epoch=2))
    command_log.admit(command(Activate, 5, epoch=2))
    return command_log


@pytest.mark.parametrize(
    ("arriving", "now", "verdict"),
    [
        (command(Save, 6, epoch=2), 100, Verdict.NEW),
        (command(Save, 6, epoch=2), 101, Verdict.EXPIRED),
        (command(Activate, 5, epoch=2), 0, Verdict.REPEAT),
        (command(Activate, 5, epoch=2), 101, Verdict.REPEAT),
        (command(Prepare, 4, epoch=2), 0, Verdict.STALE),
        (command(Prepare, 4, epoch=2, rank=1), 0, Verdict.NEW),
        (command(Prepare, 1, epoch=1), 0, Verdict.STALE),
        (command(Save, 9, epoch=1), 0, Verdict.STALE),
        (command(Prepare, 1, job="b"), 0, Verdict.NEW),
        (command(Stop, 3, epoch=1), 101, Verdict.NEW),
        (command(Stop, 6, epoch=2), 101, Verdict.NEW),
        (command(Stop, 6, epoch=2, incarnation="other"), 0, Verdict.MISDIRECTED),
        (command(Activate, 5, epoch=2, incarnation="other"), 0, Verdict.MISDIRECTED),
    ],
)
def test_each_command_gets_its_verdict_also_after_a_restart(command_log, arriving, now, verdict):
    assert CommandLog.load(command_log.dump()).judge(arriving, HERE, now) is verdict
    assert command_log.judge(arriving, HERE, now) is verdict


def test_a_stop_that_overtakes_its_prepare_blocks_it():
    command_log = CommandLog()
    assert deliver(command_log, command(Stop, 2)) is Verdict.NEW
    assert deliver(command_log, command(Prepare, 1)) is Verdict.STALE
    assert deliver(command_log, command(Prepare, 3)) is Verdict.STALE
    assert deliver(command_log, command(Stop, 2)) is Verdict.REPEAT


def test_stopping_an_old_run_leaves_the_new_one_in_charge(command_log):
    deliver(command_log, command(Stop, 6, epoch=1))
    assert deliver(command_log, command(Prepare, 1, epoch=1, rank=1)) is Verdict.STALE
    assert deliver(command_log, command(Save, 7, epoch=2)) is Verdict.NEW


def test_an_expired_command_is_obeyed_when_it_is_sent_afresh():
    command_log = CommandLog()
    assert deliver(command_log, command(Prepare, 1), now=200) is Verdict.EXPIRED
    assert deliver(command_log, command(Prepare, 1, expires=300), now=200) is Verdict.NEW


def test_a_member_is_forgotten_only_once_it_is_gone_and_its_commands_have_expired(command_log):
    member = MemberId(job="a", epoch=2)
    assert command_log.forget(100 + GRACE, []) == []
    assert command_log.forget(101 + GRACE, [member]) == []
    assert command_log.forget(101 + GRACE, []) == [member]
    assert (len(command_log), command_log.dump()) == (0, CommandLog().dump())


def test_a_member_is_remembered_while_the_engine_keeps_resending():
    command_log = CommandLog()
    deliver(command_log, command(Prepare, 1))
    for now in range(0, int(3 * GRACE), 60):
        command_log.forget(now, [])
        assert deliver(command_log, command(Prepare, 1, expires=now + 30), now) is Verdict.REPEAT


def test_an_old_copy_stays_fenced_after_its_successor_is_forgotten():
    command_log = CommandLog()
    deliver(command_log, command(Prepare, 1))
    deliver(command_log, command(Prepare, 2, epoch=2))
    command_log.forget(2 * GRACE, [MemberId(job="a", epoch=1)])
    assert deliver(CommandLog.load(command_log.dump()), command(Save, 3)) is Verdict.STALE


@pytest.mark.parametrize(
    ("dumped", "cause"), [('{"v": 2}', "version 2"), ("", "damaged"), ('{"v": 1}', "damaged")]
)
def test_a_newer_or_damaged_command_log_is_refused(dumped, cause):
    with pytest.raises(ValueError, match=cause):
        CommandLog.load(dumped)


@st.composite
def deliveries(draw):
    """What an engine sends over a few runs, each delayed by up to days, repeated or lost."""
    serial, sent = 0, []
    for job in "ab":
        for epoch in range(1, draw(st.integers(1, 3)) + 1):
            life = [Prepare, Activate, Save, Save][: draw(st.integers(1, 4))]
            for kind in life + [Stop] * draw(st.booleans()):
                serial += 1
                for rank in range(2):
                    where = {"job": job, "epoch": epoch, "rank": rank}
                    sent.append(command(kind, serial, **where, expires=serial + 30))
    delays = st.integers(0, 40) | st.integers(0, 200_000)
    copies = draw(st.lists(st.tuples(st.sampled_from(sent), delays), min_size=20, max_size=80))
    return sorted(((each.serial + delay, each) for each, delay in copies), key=lambda at: at[0])


@settings(max_examples=150)
@given(deliveries())
def test_however_commands_arrive_each_acts_once_in_order_and_never_after_a_stop(deliveries):
    command_log, obeyed = CommandLog(), []
    for now, arriving in deliveries:
        command_log = CommandLog.load(command_log.dump())
        own = [each for each in obeyed if each.member == arriving.member]
        later_run = any(
            each.member.job == arriving.member.job and each.member.epoch > arriving.member.epoch
            for each in obeyed
        )
        in_order = all(each.serial < arriving.serial for each in own)
        due = isinstance(arriving, Stop) or (now <= arriving.expires and not later_run)
        verdict = deliver(command_log, arriving, now)
        assert (verdict is Verdict.NEW) == (in_order and due)
        assert (verdict is Verdict.REPEAT) == (own[-1:] == [arriving])
        if verdict is Verdict.NEW:
            obeyed.append(arriving)


@settings(max_examples=150)
@given(deliveries())
def test_forgetting_lets_nothing_through_but_a_stop_for_a_member_that_is_gone(deliveries):
    forgetful, perfect = CommandLog(), CommandLog()
    for now, arriving in deliveries:
        forgetful.forget(now, [])
        new, should_be = (deliver(each, arriving, now) == "new" for each in (forgetful, perfect))
        assert new == should_be or (new and isinstance(arriving, Stop))

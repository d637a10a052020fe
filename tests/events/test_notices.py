import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decamp.events.kinds import KINDS
from decamp.events.notices import MalformedNotice, Notice, read_notice

RECLAIM = {"kind": "spot.reclaim", "node": "gpu-7"}
ENVELOPE = {"specversion": "1.0", "source": "/hook", "id": "42", "type": "any"}


def read(body):
    return read_notice(body if isinstance(body, bytes) else json.dumps(body).encode())


def test_a_notice_is_read_with_its_deadline_in_any_zone_and_unknown_fields_dropped():
    notice = read(RECLAIM | {"deadline": "2027-01-05T12:02:00+02:00", "id": "i-0/x", "extra": 1})
    deadline = datetime(2027, 1, 5, 10, 2, tzinfo=UTC)
    assert notice == Notice(kind="spot.reclaim", node="gpu-7", deadline=deadline, id="i-0/x")


@pytest.mark.parametrize("kind", [*KINDS, "custom.power", "custom.site-1.cooling"])
def test_a_kind_and_a_target_are_enough(kind):
    assert read({"kind": kind, "node": "gpu-7"}).kind == kind


def test_a_schedulers_job_number_needs_no_quotes():
    assert read({"kind": "job.preempt", "job": 4711}).job == "4711"


def test_a_cloudevent_lends_its_id_to_a_notice_that_has_none():
    assert read(ENVELOPE | {"data": RECLAIM}).id == "/hook#42"
    assert read(ENVELOPE | {"data": RECLAIM | {"id": "own"}}).id == "own"
    assert read(ENVELOPE | {"data": RECLAIM | {"kind": "notice.cancel"}}).id is None


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (b'"\xff"', "not JSON"),
        (b"[" * 50_000, "not JSON"),
        (b" " * 70_000, "over the limit"),
        ([RECLAIM], "not a JSON object"),
        ({"node": "gpu-7"}, "kind: Field required"),
        ({"kind": "spot.reclaim"}, "no target"),
        ({"kind": "node.lost", "job": "train"}, "needs a 'node'"),
        (RECLAIM | {"kind": "spot.reclam"}, "did you mean 'spot.reclaim'"),
        (RECLAIM | {"kind": "custom."}, "unknown kind"),
        (RECLAIM | {"deadline": "2027-01-05T10:02:00"}, "deadline: .*timezone"),
        (RECLAIM | {"deadline": "0001-01-01T00:00:00Z"}, "deadline: .*leave it out"),
        (RECLAIM | {"node": "a\nb"}, "node: .*line breaks"),
        (RECLAIM | {"labels": {"a\nb": ""}}, r"^'labels.a\\nb.*line breaks"),
        (RECLAIM | {"xid": -1}, "xid"),
        (RECLAIM | {"v": 2}, "version 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_notice_is_refused_with_its_cause(body, cause):
    with pytest.raises(MalformedNotice, match=cause):
        read(body)


TEXT = st.text(st.characters() | st.sampled_from("\ud800\n\x1b"), max_size=8)
VALUES = st.none() | st.booleans() | st.integers() | st.floats() | TEXT


@given(
    st.dictionaries(
        st.sampled_from(sorted(Notice.model_fields)),
        VALUES | st.lists(VALUES, max_size=2) | st.dictionaries(TEXT, VALUES, max_size=2),
        max_size=2,
    )
)
def test_any_payload_gives_a_notice_that_can_be_journalled_or_a_cause_that_can_be_printed(fields):
    try:
        notice = read(RECLAIM | fields)
    except MalformedNotice as error:
        assert str(error).isprintable()
    else:
        assert read_notice(notice.model_dump_json().encode()) == notice


@pytest.mark.parametrize("field", sorted(Notice.model_fields.keys() - {"kind", "node"}))
def test_an_optional_field_that_is_null_is_absent(field):
    assert read(RECLAIM | {field: None}) == read({k: v for k, v in RECLAIM.items() if k != field})


def test_a_label_that_is_null_is_absent():
    assert read(RECLAIM | {"labels": {"zone": None, "rack": "7"}}).labels == {"rack": "7"}


@pytest.mark.parametrize("name", ["\U0001f469\u200d\U0001f52c", "\u2764\ufe0f", "\U0001fae9"])
def test_a_name_may_hold_emoji_that_are_joined_or_new(name):
    assert read(RECLAIM | {"node": name}).node == name

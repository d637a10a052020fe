"""Trace files: the public formats, our own, and all the ways a spreadsheet saves them."""

import json

import pytest

from decamp.rules import DocumentError
from decamp.simulator.traces import Life, read_trace
from support.spot import public_trace

EVENTS = "0,add,a\n60000,add,b\n3600000,remove,a\n7200000,add,c\n"
EVENT_LIVES = [
    Life("a", 0, 3600, "lost"),
    Life("b", 60, 7200, "survived"),
    Life("c", 7200, 7200, "survived"),
]
OWN = (
    "node,start,end,reason\n"
    "a,2027-01-13 08:00,2027-01-13 14:30,lost\n"
    "b,2027-01-13 09:00,,\n"
    "c,2027-01-13 10:00,2027-01-14 08:00,stopped\n"
)
OWN_LIVES = [
    Life("a", 0, 23400, "lost"),
    Life("b", 3600, 86400, "survived"),
    Life("c", 7200, 86400, "stopped"),
]
COUNTS = "2021-12-10, 13:00:00, 3\n2021-12-10, 13:10:00, 1\n2021-12-10, 13:20:00, 2\n"
LIFETIMES = (
    "vm,zone,created_utc,lifetime_s,end\n"
    "a,f,2019-02-18T16:00:00.500+00:00,4000.25,preempted\n"
    "b,f,2019-02-18T17:00:00.500+00:00,100,stopped\n"
)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, **options)

    return read


def faults(*events):
    keys = ("node_id", "event_time", "event_type", "fault_type")
    return json.dumps([dict(zip(keys, each, strict=True)) for each in events], indent=1)


@pytest.mark.parametrize(
    ("name", "hours", "losses", "node_hours"),
    [
        ("bamboo/p3-trace.csv", 11.4, 167, 273.1),
        ("bamboo/v100x1-east1c.txt", 24.2, 518, 1844.9),
        ("gcp-preemptible/lifetimes_us-central1.csv", 1157.4, 362, 5094.0),
        ("infinitehbd/fault_trace_before_day174.json", 174 * 24, 312, 1621671.9),
    ],
)
def test_a_public_trace_has_its_published_figures(name, hours, losses, node_hours):
    trace = public_trace(name)
    lives = trace.lives(0)
    assert round(trace.seconds / 3600, 1) == hours
    assert sum(life.ending == "lost" for life in lives) == losses
    assert round(sum(life.end - life.start for life in lives) / 3600, 1) == node_hours


def test_each_table_is_told_by_its_content(read):
    assert read(EVENTS).lives(0) == EVENT_LIVES
    assert read(OWN).lives(0) == OWN_LIVES
    assert read(COUNTS).counts == [(0, 3), (600, 1), (1200, 2)]
    assert read(LIFETIMES).lives(0) == [
        Life("a", 0, 4000.25, "lost"),
        Life("b", 3600, 3700, "stopped"),
    ]


SAVED_AS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs in UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "a byte order mark": lambda text: text.encode("utf-8-sig"),
    "a title": lambda text: "Spot history, für Januar\n\n".encode("cp1252") + text.encode(),
    "a padded title": lambda text: "Spot history,,,\n,,,\n" + text,
    "a separator hint": lambda text: "sep=;\n" + text.replace(",", ";"),
    "blank rows": lambda text: text.replace("\n", "\n\n,,\n"),
    "empty columns": lambda text: "".join(f",{line},,\n" for line in text.splitlines()),
    "quotes": lambda text: "".join(
        '"' + line.replace(",", '","') + '"\n' for line in text.splitlines()
    ),
    "no header": lambda text: text.partition("\n")[2] if text[0].isalpha() else text,
}


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("text", [EVENTS, OWN, COUNTS, LIFETIMES], ids=lambda text: text[:4])
def test_however_a_sheet_is_saved_it_reads_the_same(read, text, way):
    assert read(SAVED_AS[way](text)).lives(0) == read(text).lives(0)


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *(("Łódź", utf) for utf in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")),
        ("ÀÉÎ", "utf-8"),
        ("ÀÉÎ", "cp1252"),
        ("nœud", "cp1252"),
    ],
)
def test_names_keep_their_letters(read, name, encoding, rows):
    names = [f"{name}{number}" for number in range(rows)]
    text = "node,start,end\n" + "".join(f"{each},0,100\n" for each in names)
    assert {life.node for life in read(text.encode(encoding)).lives(0)} == set(names)


@pytest.mark.parametrize(
    "text",
    [
        "time,event,node\n" + EVENTS,
        "Zeit,Ereignis,Knoten\n" + EVENTS,
        "node,action,seconds\na,ADD,0\nb,Add,60\na,remove,3600\nc,add,7200\n",
        '0,add,a\n"60,000",add,b\n"3,600,000",remove,a\n7.2E+06,add,c\n',
        "0s,add,a\n1m,add,b\n1h,remove,a\n2h,add,c\n",
        "1798761600,add,a\n1798761660,add,b\n1798765200,remove,a\n1798768800,add,c\n",
        "".join(reversed(EVENTS.splitlines(keepends=True))),
    ],
)
def test_events_may_have_a_header_other_units_and_any_order(read, text):
    assert read(text).lives(0) == EVENT_LIVES


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("2027-01-05T08:00:00Z", "2027-01-13T15:30:00+01:00"),
        ("2027/01/05 08:00", "2027/01/13 14:30"),
        ("05/01/2027 08:00", "13/01/2027 14:30"),
        ("1/5/27 8:00 AM", "1/13/27 2:30 PM"),
        ("05.01.2027 08:00", "13.01.2027 14:30"),
        ("5-Jan-2027 08:00", "13-Jan-2027 14:30"),
        ("Tue, January 5th, 2027 8:00 am", "Wed, January 13th, 2027 2:30 pm"),
        ("Tues, 5 Jan 2027 8:00 A.M.", "Wed, 13 Jan 2027 2:30 P.M."),
        ("2027-01-05 08:00 utc", "2027-01-13 16:30 gmt+2"),
        ("1. 2. 2027 08:00", "9. 2. 2027 14:30"),
    ],
)
def test_dates_are_read_however_they_are_spelt(read, start, end):
    trace = read(f'node,start,end\na,"{start}","{end}"\n')
    assert trace.lives(0) == [Life("a", 0, 8 * 86400 + 23400, "lost")]


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "no rows"),
        ("node,start,end,reason\n", 1, "a header, but no rows"),
        ("hello\nworld\n", 1, "node,start,end,reason"),
        (b"PK\x03\x04", 1, "save the sheet as CSV"),
        (EVENTS.replace("remove", "remov"), 3, "expected add or remove, not 'remov'"),
        (EVENTS.replace("0,add,a", "0,ad,a"), 1, "looks like data"),
        (EVENTS.replace("3600000", "#REF!"), 3, "not '#REF!'"),
        (EVENTS.replace("3600000", "-5"), 3, "zero or more"),
        (EVENTS.replace("remove,a", "remove,x"), 3, "'x' is removed while it is not up"),
        (EVENTS + "7200000,add,b\n", 5, "'b' is added while it is up"),
        ("0;add;a\n120.000;remove;a\n", 2, "decimals or thousands"),
        ("0,add,a\n1e30,remove,a\n", 2, "check its dates and units"),
        ("0,add,a\n", 1, "no node is up"),
        ("a,01/02/2027 08:00,02/02/2027 08:00\n", 1, "day or the month first"),
        ('a,"1,2,2027 08:00","2,2,2027 08:00"\n', 1, "day or the month first"),
        (OWN.replace("14:30", "14:30+9900"), 2, "expected a date"),
        ("node,start,end\na,46392.33,46392.41\n", 2, "format the column as dates"),
        (OWN.replace("14:30", "07:00"), 2, "ends before it starts"),
        (OWN.replace("01-14", "02-30"), 4, "'2027-02-30 08:00'"),
        (OWN.replace("stopped", "eaten"), 4, "not 'eaten'"),
        (OWN.replace(",,", ",,lost"), 3, "has no end"),
        (OWN + "Total,,,3\n", 5, "an empty cell"),
        (COUNTS.replace("13:20", "12:20"), 3, "oldest row first"),
        (COUNTS.replace(", 1\n", ", 1.5\n"), 2, "whole number"),
        (COUNTS.replace(", 1\n", ", 99999999999\n"), 2, "too many"),
        (faults(("a", 1, "fault_start", "x"), ("a", "soon", "fault_end", "x")), 8, "event_time"),
        (faults(("a", 1, "fault_start", "x"), ("a", 2, "fault_end", "y")), 8, "has not started"),
        (faults(("a", 1, "fault_start", "x"))[:-2], 7, "not JSON"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, text, line, cause):
    with pytest.raises(DocumentError) as caught:
        read(text)
    (problem,) = caught.value.problems
    assert (problem.line, cause in problem.message) == (line, True), problem


def test_a_clock_that_steps_back_invents_no_losses(read):
    trace = read(COUNTS + "2021-12-10, 13:19:30, 3\n2021-12-10, 13:21:00, 3\n")
    assert sum(life.ending == "lost" for life in trace.lives(0)) == 2


def test_the_seed_chooses_which_unnamed_nodes_go(read):
    trace = read(COUNTS)
    assert trace.lives(1) == trace.lives(1)
    assert len({tuple(trace.lives(seed)) for seed in range(10)}) > 1


def test_a_node_is_out_until_its_last_fault_ends_and_the_healthy_are_added(read):
    text = faults(
        ("a", 1, "fault_start", "x"),
        ("a", 2, "fault_start", "y"),
        ("a", 3, "fault_end", "x"),
        ("a", 4, "fault_end", "y"),
        ("b", 4.5, "fault_start", "x"),
        ("b", 90, "fault_end", "x"),
    )
    lives = read(text, fleet_size=3).lives(0)
    assert [(it.node, it.start / 86400, it.end / 86400, it.ending) for it in lives] == [
        ("a", 0, 1, "lost"),
        ("b", 0, 4.5, "lost"),
        ("healthy-1", 0, 5, "survived"),
        ("a", 4, 5, "survived"),
    ]

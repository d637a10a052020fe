"""A server's readiness check and hooks."""

import pytest

from decamp.events.commands import Activate, Save
from decamp.events.model import JobSpec, Owner, Server
from decamp.events.reports import FailureKind, Phase
from decamp.executors.linux import processes
from decamp.executors.protocol.failures import Failed
from decamp.executors.shim.readiness import Check
from support.bench import ME, until
from support.jobs import python, saver
from support.programs import need_criu
from support.secured import free_ports

ANSWERS_AS_TOLD = """
import http.server, os, pathlib
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200 if self.path == "/fine" else int(pathlib.Path("status").read_text()))
        self.send_header("Location", "/fine")
        self.end_headers()
http.server.HTTPServer(("127.0.0.1", int(os.environ["DECAMP_PORT"])), Handler).serve_forever()
"""


def check_of(url):
    fields = {"addresses": ("10.8.0.2/24",), "server": Server(ready=url)}
    return Check.of(JobSpec(name="job", command=("true",), owner=ME, log="/log", **fields))


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("http://localhost:81/a b?é=%41#c", ("127.0.0.1", 81, "/a%20b?%C3%A9=%41")),
        ("http://[::1]", ("::1", 80, "/")),
        ("http://10.8.0.2:81/", ("10.8.0.2", 81, "/")),
    ],
)
def test_a_readiness_url_names_the_job_itself(url, expected):
    check = check_of(url)
    assert (check.host, check.port, check.target) == expected


@pytest.mark.parametrize(
    "url",
    [
        "http://10.8.0.3/",
        "http://localhost.example/",
        "http://me@127.0.0.1/",
        "https://127.0.0.1/",
        "http://127.0.0.1:99999/",
        "http://[/",
    ],
)
def test_any_other_url_is_refused(url):
    with pytest.raises(Failed, match="must name loopback or the job's own address"):
        check_of(url)


def test_a_server_is_running_only_once_it_answers_with_success(bench):
    need_criu()
    (port,), status = free_ports(1), bench.folder / "status"
    node = bench.start("a")

    def member(*command, patience=600):
        server = Server(port=port, ready=f"http://127.0.0.1:{port}/", patience=patience)
        return bench.member(node, bench.spec(*command or python(ANSWERS_AS_TOLD), server=server))

    def not_ready(member, image=None):
        member.prepare(image)
        report = member.activate()
        assert (report.phase, report.failure.code, member.pids()) == (Phase.BROKEN, "not_ready", [])
        return report.failure

    def kept_waiting(member, image=None):
        member.prepare(image)
        asked, activate = len(bench.lines()), member.send(Activate)
        until(lambda: len(bench.lines()) > asked + 2)
        assert member.reports()[-1].phase is Phase.PREPARED
        return activate

    crash = not_ready(member("sh", "-c", "exit 3"))
    assert (crash.kind, "exited with 3" in crash.message) == (FailureKind.JOB, True)

    status.write_text("302")
    activate = kept_waiting(server := member())
    (bench.folder / "next").write_text("204")
    (bench.folder / "next").replace(status)
    assert server.answer(activate).phase is Phase.RUNNING
    image = server.save(final=True).image

    status.write_text("503")
    kept_waiting(server := member(), image)
    assert server.stop().phase is Phase.STOPPED
    assert not_ready(member(patience=0.2), image).kind is FailureKind.NODE


def test_hooks_run_beside_the_job_as_its_owner_around_every_save(bench):
    need_criu()
    node = bench.start("a", address="here")
    say = "echo $0 $DECAMP_CAUSE $DECAMP_ADDRESS $(id -u) $(cat /proc/$DECAMP_PID/comm)"
    hooks = {name: ("sh", "-c", f"{say}; . ./{name}", name) for name in ("pre_stop", "post_ready")}
    pre_stop, post_ready = (bench.folder / name for name in hooks)
    pre_stop.write_text("sleep 600 & setsid sh -c 'sleep 600 &'")
    post_ready.write_text("exit 4")
    spec = bench.spec("sleep", 600, owner=Owner(uid=65534, gid=65534), **hooks)

    def causes():
        said = [line.split() for line in bench.lines() if line.startswith("p")]
        assert {tuple(words[2:]) for words in said} == {("here", "65534", "sleep")}
        return [words[1] for words in said]

    member = bench.member(node, spec).start()
    assert "post_ready hook exited with 4" in member.reports()[-1].remark
    assert member.save().image
    assert len(member.pids()) == 2
    member = member.move(node)
    assert causes() == ["start", "checkpoint", "resume", "final", "restore"]

    pre_stop.write_text("exit 3")
    report = member.save(final=True)
    assert (report.phase, report.failure.code) == (Phase.RUNNING, "hook_failed")
    assert causes()[-2:] == ["final", "resume"]

    pre_stop.write_text("sleep 600")
    said, pids = len(causes()), member.pids()
    member.send(Save, method="criu", final=True)
    until(lambda: len(causes()) > said)
    assert member.stop().phase is Phase.STOPPED
    assert not any(map(processes.alive, pids))


def test_a_hook_that_hangs_or_cannot_start_fails_only_the_save(bench):
    node = bench.start("a", env=bench.patched("shim.hooks", "it.TIMEOUT = 0.1"))
    spec = bench.spec(*saver(), pre_stop=("sleep", "600"), post_ready=("no-such-program",))
    report = bench.member(node, spec).start().save("application")
    assert "pre_stop hook did not end within" in report.failure.message
    assert "post_ready hook could not run 'no-such-program'" in report.remark
    bench.assert_counted()

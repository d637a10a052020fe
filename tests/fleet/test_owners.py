"""Two ordinary users on one fleet, with real NATS and CRIU."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import anyio
import pytest

from decamp.client import Client, stamp
from decamp.events.api import JobRequest, NodeRequest, Pin, Submit
from decamp.events.model import JobSpec, Owner
from decamp.executors.linux import processes
from support import jobs
from support.fleet import wait_for
from support.programs import need_criu, program
from support.secured import SecuredFleet, Servers, access

USERS = {
    "alice": Owner(uid=61001, gid=61001, groups=(61100,)),
    "bob": Owner(uid=61002, gid=61002),
}
SECRET = "hunter2-in-the-environment"


@pytest.fixture(scope="module")
def fleet():
    need_criu()
    folder = Path(tempfile.mkdtemp())  # Other users cannot enter pytest's own.
    folder.chmod(0o755)
    servers = Servers(folder / "access")
    access("add", servers.folder, "node", "a", "b")
    for name, owner in USERS.items():
        ids = ":".join(map(str, (owner.uid, owner.gid, *owner.groups)))
        access("add", servers.folder, "operator", name, "--owner", ids)
        (folder / name).mkdir(mode=0o700)
        shutil.chown(folder / name, owner.uid, owner.gid)
    with SecuredFleet(folder, servers) as fleet:
        fleet.env["DECAMP_LOG_LEVEL"] = "debug"
        yield fleet.start("a", "b")
    shutil.rmtree(folder)


def ask(fleet, party, kind, **fields):
    async def request():
        async with fleet.nats.connect(party) as bus:
            client, request = Client(bus, print), kind(**fields, **stamp(60))
            await client.send(request)
            with anyio.fail_after(60):
                return await client.outcome(request.ticket)

    return anyio.run(request)


def submit(fleet, user, name, command=jobs.COUNTER, log="log", **fields):
    home = fleet.folder / user
    usual = {"owner": USERS[user], "env": {"PATH": "/usr/bin:/bin", "TOKEN": SECRET}, "node": "a"}
    spec = JobSpec(name=name, command=command, cwd=str(home), log=str(home / log), **usual | fields)
    return ask(fleet, user, Submit, spec=spec)


def counts_on(log):
    before = len(log.read_text().split())
    wait_for(lambda: len(log.read_text().split()) > before + 3, f"{log} to grow")
    steps = log.read_text().split()
    return steps == list(map(str, range(len(steps))))


def run_as(user, *command):
    owner = USERS[user]
    ids = {"user": owner.uid, "group": owner.gid, "extra_groups": owner.groups}
    return subprocess.run(command, capture_output=True, text=True, cwd="/", **ids)


def shell_of(fleet, user):
    """The /proc folder of the shell that runs a user's counter. Its child's pid may be lower."""
    parents = {}
    for process in processes.stats():
        with contextlib.suppress(OSError):
            output = Path(f"/proc/{process.pid}/fd/1").readlink()
            if output.parts[-3:] == (fleet.folder.name, user, "log"):
                parents[process.pid] = process.parent
    assert parents, f"{user} has no job"
    return next(Path(f"/proc/{pid}") for pid in parents if parents[pid] not in parents)


def paths_below(folder):
    """`rglob` would raise if an executor removed a folder meanwhile."""
    return [Path(top, it) for top, folders, files in os.walk(folder) for it in (*folders, *files)]


@pytest.fixture(scope="module")
def moved(fleet):
    """Alice's job has moved by CRIU, and Bob's by saving itself."""
    assert submit(fleet, "alice", "alices").ok
    assert submit(fleet, "bob", "bobs", jobs.saver(), method="application").ok
    for user in USERS:
        assert counts_on(fleet.folder / user / "log")
        outcome = ask(fleet, user, JobRequest, verb="move", job=f"{user}s", to="b")
        assert outcome.ok, outcome.message


@pytest.mark.parametrize("user", USERS)
def test_each_users_job_moves_and_is_still_that_users(fleet, moved, user):
    assert counts_on(fleet.folder / user / "log")
    owner, status = USERS[user], (shell_of(fleet, user) / "status").read_text().splitlines()
    ids = {line.split(":")[0]: line.split()[1:] for line in status}
    assert ids["Uid"] == [str(owner.uid)] * 4 and ids["Gid"] == [str(owner.gid)] * 4
    assert ids["Groups"] == list(map(str, owner.groups)) and int(*ids["CapEff"], 16) == 0


def test_neither_can_read_the_others_image_save_folder_or_environment(fleet, moved):
    kept = [*paths_below(fleet.store), *paths_below(fleet.folder / "nodes")]
    files = [str(path) for path in kept if path.is_file()]
    assert any("manifest" in each for each in files) and any("save/step" in each for each in files)
    readable = 'for f; do if [ -r "$f" ]; then echo "$f"; fi; done'
    for user, other in ("alice", "bob"), ("bob", "alice"):
        theirs = shell_of(fleet, other)
        paths = [*files, theirs / "environ", theirs / "root/run/decamp-sandbox/save"]
        assert run_as(user, "sh", "-c", readable, "sh", *paths).stdout == ""


def test_a_job_sees_no_store_no_state_and_no_password_even_if_their_modes_slip(fleet, moved):
    password = fleet.nats.home("a") / "password"
    for path in (fleet.nats.folder, password.parent.parent, password.parent, password):
        path.chmod(0o755)
    assert run_as("alice", "cat", password).stdout
    script = f"cat {password}; ls {fleet.store} {fleet.state_dir('a')}; echo done; sleep 600"
    assert submit(fleet, "alice", "pry", ("sh", "-c", script), "pry").ok
    log = fleet.folder / "alice/pry"
    wait_for(lambda: "done" in log.read_text())
    assert password.read_text().strip() not in log.read_text()
    assert log.read_text().count("Permission denied") == 2


def test_a_bound_operator_is_only_that_user(fleet, moved):
    for owner, complaint in [
        (USERS["alice"], "only as user 61002, not as user 61001"),
        (Owner(uid=0, gid=0), "not as user 0"),
        (Owner(uid=61002, gid=0), "do not include group 0"),
        (Owner(uid=61002, gid=61002, groups=(61100,)), "do not include group 61100"),
    ]:
        outcome = submit(fleet, "bob", "forged", owner=owner)
        assert complaint in outcome.message and not outcome.ok
    for kind, fields in [(JobRequest, {"verb": "cancel"}), (Pin, {})]:
        assert "belongs to user 61001" in ask(fleet, "bob", kind, job="alices", **fields).message
    assert "ask an administrator" in ask(fleet, "bob", NodeRequest, verb="fence", node="b").message
    assert counts_on(fleet.folder / "alice/log")
    assert ask(fleet, "admin", Pin, job="alices").ok


def test_a_log_is_opened_with_its_owners_rights(fleet, moved):
    outcome = submit(fleet, "bob", "scribble", log="../alice/log")
    assert "user 61002 cannot append" in outcome.message and not outcome.ok


def test_a_name_or_label_is_only_text_to_the_store_the_state_folder_and_the_subjects(fleet, moved):
    name = "../../../escaped/*.> $(id)"
    assert submit(fleet, "alice", name, log="odd", labels={"../escaped": "/escaped"}).ok
    assert ask(fleet, "alice", JobRequest, verb="move", job=name).ok
    assert not [path for path in paths_below(fleet.folder) if "escaped" in path.name]
    assert not (fleet.folder.parent / "escaped").exists()
    assert {decision["job"] for decision in fleet.story(name)} == {name}


def test_a_secret_in_the_environment_is_in_no_log_status_history_or_error(fleet, moved):
    # CRIU refuses half of a datagram, and its log is then kept.
    cork = """
        socket S, AF_INET, SOCK_DGRAM, 0; setsockopt S, 17, 1, 1;
        send S, "x", 0, pack_sockaddr_in(9, INADDR_LOOPBACK);
        open F, ">../out"; syswrite F, "corked"; close F; sleep
    """
    (out := fleet.folder / "out").touch()
    out.chmod(0o666)
    assert submit(fleet, "alice", "tied", (program("perl"), "-MSocket", "-e", cork), "t").ok
    wait_for(out.read_text)
    undumped = ask(fleet, "alice", JobRequest, verb="checkpoint", job="tied")
    failures = [
        undumped,
        submit(fleet, "alice", "missing", ("no-such-program",)),
        submit(fleet, "alice", "nul", env={"TOKEN": f"{SECRET}\0"}),
        submit(fleet, "alice", "huge", env={"TOKEN": SECRET * 7000}),
    ]
    assert not any(outcome.ok for outcome in failures)

    async def story():
        async with fleet.nats.connect("bob") as bus:
            malformed = {"type": "submit", "ticket": "t", "spec": {"env": {"TOKEN": [SECRET]}}}
            headers = {"Decamp-Ticket": "t"}
            await bus.store("decamp.default.request.bob", json.dumps(malformed).encode(), headers)
            assert "malformed" in (await Client(bus, print).outcome("t")).message
            return [line.data.decode() async for line in bus.read("story", ">")]

    logs = [path for path in paths_below(fleet.folder / "nodes") if path.suffix == ".log"]
    logs += fleet.folder.glob("*.out")
    assert {"engine.out", "shim.log", "dump.log"} <= {log.name for log in logs}
    texts = [*anyio.run(story), json.dumps(fleet.status()), fleet.nats.logs()]
    assert not any(SECRET in text for text in texts + [log.read_text() for log in logs])

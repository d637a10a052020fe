"""`decamp logs` between nodes that each have their own /tmp, with real access control."""

import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path

import anyio
import pytest

import decamp
from decamp.client import Client, stamp
from decamp.events.api import Submit
from decamp.events.bus import Forbidden
from decamp.events.model import JobSpec, Owner
from support import hosts
from support.fleet import TIMEOUT, wait_for
from support.secured import SecuredFleet, Servers, access

pytestmark = pytest.mark.skipif(not hosts.can_differ(), reason="nodes' own disks need root")

ALICE = Owner(uid=61001, gid=61001)
COUNT = 'i=0; while [ ! -e "$0.end" ]; do echo $i; i=$((i+1)); sleep 0.02; done; echo end'
_NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def site():
    folder = Path(tempfile.mkdtemp())  # Other users cannot enter pytest's own.
    folder.chmod(0o755)
    servers = Servers(folder / "access")
    access("add", servers.folder, "node", "a", "b.2", "c")
    access("add", servers.folder, "sender", "hook")
    access("add", servers.folder, "operator", "alice", "--owner", "61001:61001")
    access("add", servers.folder, "allocation", "bob", "--owner", "61002:61002")
    with SecuredFleet(folder, servers) as site:
        yield site.start("a", "b.2", "c")
    shutil.rmtree(folder)


def own_disk():
    return f"/tmp/decamp-test-{os.getpid()}-{next(_NUMBERS)}.log"


def run(site, name, script, *flags, log=None):
    log = log or own_disk()
    site.decamp("run", "--name", name, "--log", log, *flags, "--", "sh", "-c", script, name)
    return log


def counted(text):
    """How many lines it has, once they are seen to count from zero."""
    lines = text.removesuffix("end\n").split()
    assert lines == list(map(str, range(len(lines))))
    return len(lines)


def test_a_long_log_of_any_bytes_comes_from_the_node_where_its_job_ended(site):
    log = run(site, "long", "head -c 5000000 /dev/urandom", "--node", "b.2")
    site.wait_for_job("long", state="succeeded")
    with decamp.connect(config=site.role("admin")["DECAMP_CONFIG"]) as fleet:
        whole = b"".join(fleet.logs("long"))
    assert len(whole) == 5000000 and whole == site.hosts["b.2"].path(log).read_bytes()
    assert not Path(log).exists()


def test_each_role_reads_only_what_is_its_own(site):
    async def submit():
        command, log = ("/bin/sh", "-c", "echo private"), own_disk()
        spec = JobSpec(name="hers", command=command, owner=ALICE, log=log, umask=0o077, node="a")
        async with site.nats.connect("alice") as bus:
            await Client(bus).send(Submit(spec=spec, **stamp(TIMEOUT)))

    async def on_notice():
        async with site.nats.connect("bob") as bob, site.nats.connect("a") as node:
            for bus, subject in [(bob, "output.alice.*"), (node, "output.*.*"), (bob, "log.>")]:
                with anyio.fail_after(TIMEOUT), pytest.raises(Forbidden):
                    async with bus.subscribe(f"decamp.default.{subject}") as messages:
                        await anext(messages)
            for bus, subject in [
                *((bob, each) for each in ("log.alice", "log.bob.all", "output.alice.t")),
                (node, "log.a"),
            ]:
                with pytest.raises(Forbidden):
                    await bus.store(f"decamp.default.{subject}", b"{}")

    anyio.run(submit)
    site.wait_for_job("hers", state="succeeded")
    for party in ("alice", "admin"):
        assert site.decamp("logs", "hers", env=site.role(party)).text == "private\n"
    for party, why in [("bob", "belongs to user 61001"), ("hook", "not let"), ("a", "not let")]:
        ran = site.decamp("logs", "hers", env=site.role(party), code=1)
        assert why in ran.err and not ran.out
    anyio.run(on_notice)


def test_a_link_in_place_of_the_log_shows_no_secret_of_the_node(site):
    secret = site.nats.home("a") / "password"
    run(site, "link", f"ln -sf {secret} {(log := own_disk())}", "--node", "a", log=log)
    site.wait_for_job("link", state="succeeded")
    ran = site.decamp("logs", "link", code=1)
    assert "a hides from jobs" in ran.err and secret.read_text().strip() not in ran.text


@pytest.mark.parametrize("shared", [False, True])
def test_a_gangs_files_are_each_printed_once(site, shared):
    name, script = f"gang-{shared}", 'echo "rank $DECAMP_RANK"; sleep 600'
    run(
        site,
        name,
        script,
        "--members",
        "2",
        "--signal=USR1",
        log=shared and site.folder / "gang.log",
    )
    wait_for(lambda: site.decamp("logs", name).text.count("rank") >= 2)
    assert sorted(site.decamp("logs", name).text.splitlines()) == ["rank 0", "rank 1"]
    site.decamp("cancel", name)


def test_the_released_roles_name_their_upgrade_and_leave_the_local_file_readable(site):
    [config] = site.nats.configs
    settings = json.loads(config.read_text())

    def is_old(entry):
        return not any(topic in json.dumps(entry) for topic in ("default.log.", "default.output."))

    for account in settings["accounts"].values():
        allowed = (side["allow"] for side in account["users"][0].get("permissions", {}).values())
        for entries in (account.get("imports", []), account.get("exports", []), *allowed):
            entries[:] = filter(is_old, entries)
    config.write_text(json.dumps(settings, indent=1))
    site.nats.reload()
    for name, log in [("near", site.folder / "near.log"), ("far", None)]:
        run(site, name, "echo words", log=log)
        site.wait_for_job(name, state="succeeded")
    near, far = site.decamp("logs", "near"), site.decamp("logs", "far", code=1)
    assert near.out == "words\n" and "may be incomplete" in near.err
    assert all("decamp access add DIR engine engine" in each.err for each in (near, far))

    access("add", site.nats.folder, "engine", "engine")
    site.nats.reload()
    assert site.decamp("logs", "far").text == "words\n"

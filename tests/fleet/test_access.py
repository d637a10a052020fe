"""Each role does its work, and a real server refuses it the rest."""

import base64
import dataclasses
import json
import subprocess

import anyio
import nkeys
import pytest
from nacl.signing import SigningKey

from decamp.access.certificates import Authority
from decamp.client import Client, stamp
from decamp.errors import DecampError
from decamp.events.api import Pause, Query
from decamp.events.bus import Address, BusError, Forbidden
from decamp.events.connection import connect
from decamp.events.credentials import Credentials
from decamp.events.notices import Notice
from decamp.events.reports import Heartbeat
from decamp.events.sources import delivery
from support.chain import Chain
from support.fleet import wait_for
from support.programs import need_criu, program
from support.secured import SecuredFleet, Servers, access, free_ports

pytestmark = pytest.mark.anyio

F = "decamp.default"
GET = "$JS.API.STREAM.MSG.GET"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    servers = Servers(folder / "access")
    access("add", servers.folder, "node", "a", "b.rack-1", "unborn")
    access("add", servers.folder, "sender", "hook")
    access("add", servers.folder, "agent", "agents")
    access("add", servers.folder, "operator", "alice", "--owner", "1001:1001")
    with SecuredFleet(folder, servers) as fleet:
        yield fleet.start("a", "b.rack-1")


async def tell(fleet, party, **fields):
    """Send a notice as an account, and read its outcome as the administrator."""
    async with fleet.nats.connect(party) as bus, fleet.nats.connect("admin") as admin:
        ticket = await Client(bus, print).notify(Notice(**fields))
        with anyio.fail_after(60):
            return await Client(admin, print).outcome(ticket)


def test_a_whole_rescue_needs_no_more_than_each_role_has(fleet):
    need_criu()
    chain = Chain(fleet).run("--node", "a")
    ran = fleet.decamp("notify", "spot.reclaim", "--node", "a", "--wait", env=fleet.role("hook"))
    assert set(ran.err.splitlines()) <= {"waiting: there is no outcome yet"}
    assert chain.is_unbroken()
    assert "b.rack-1" in fleet.decamp("explain", "chain", env=fleet.role("alice")).out
    assert "does not let" not in fleet.output("engine") and "violation" not in fleet.output("a")

    outcome = anyio.run(lambda: tell(fleet, "a", kind="job.preempt", node="a", job="chain"))
    assert "only of itself and the jobs on it" in outcome.message and not outcome.ok


NOBODYS = [
    f"{F}.command.a",
    f"{F}.journal",
    f"{F}.leader",
    f"{F}.outcome.t",
    f"{F}.decision.fleet",
    f"{F}.report.unborn",
    f"{F}.heartbeat.unborn",
    f"{F}.notice.unborn",
    f"{F}.source.unborn",
    f"{F}.request.other",
    f"{GET}.decamp_journal_default",
    f"{GET}.decamp_inbox_default",
    "$JS.API.STREAM.PURGE.decamp_story_default",
    "$JS.API.CONSUMER.CREATE.decamp_inbox_default",
    "$JS.ACK.decamp_inbox_default.engine.1.1.1.1.1",
    "_INBOX.other",
]
OPERATORS = [f"{F}.query", f"{GET}.decamp_story_default", f"{F}.request.admin"]
REFUSED = {
    "a": [*OPERATORS, f"{F}.request.a", f"$JS.API.DIRECT.GET.decamp_story_default.{F}.outcome.t"],
    "hook": [
        *OPERATORS,
        f"{F}.request.hook",
        f"{F}.report.hook",
        f"$JS.API.DIRECT.GET.decamp_story_default.{F}.decision.fleet",
        "$JS.API.DIRECT.GET.decamp_story_default",
    ],
    "alice": [f"{F}.request.admin", f"{F}.request.alice.0.0", f"{F}.notice.alice"],
    "admin": [f"{F}.report.admin"],
}


@pytest.mark.parametrize("party", REFUSED)
async def test_a_role_is_refused_what_is_not_its_own_with_the_subject_and_the_fix(fleet, party):
    async with fleet.nats.connect(party) as bus:
        for subject in NOBODYS + REFUSED[party]:
            with pytest.raises(Forbidden, match="--config of a role that may") as refusal:
                await bus.store(subject, b"{}")
            assert f"user {party!r} publish on {subject};" in str(refusal.value)
        for topic in ("command.unborn", "command.*", "journal", "request.>", "query", ">"):
            with anyio.fail_after(60), pytest.raises(Forbidden, match="listen on"):
                async with bus.subscribe(f"{F}.{topic}") as messages:
                    await anext(messages)


async def test_nobody_overhears_another_partys_replies(fleet):
    async with fleet.nats.connect("a") as node, fleet.nats.connect("admin") as admin:
        overheard = await node.client.subscribe("_INBOX.>")
        await node.client.flush()
        assert (await Client(admin, print).status()).nodes
        await node.client.flush()
        assert overheard.pending_msgs == 0


async def test_a_reply_subject_reaches_no_journal_inbox_or_node(fleet):
    targets = [f"{F}.{topic}" for topic in ("journal", "command.unborn", "report.unborn")]
    async with fleet.nats.connect("admin") as admin, fleet.nats.connect("engine") as engine:
        seen = await engine.client.subscribe(f"{F}.*.unborn")
        await engine.client.flush()
        for target in targets:
            await admin.client.publish(f"{F}.notice.admin", b"{}", reply=target)
            await admin.client.publish(f"{F}.query", b"{}", reply=target)
            await admin.client.publish(f"{GET}.decamp_story_default", b'{"seq":1}', reply=target)
        await tell(fleet, "admin", kind="custom.last", node="a")
        await engine.client.flush()
        assert seen.pending_msgs == 0
        assert all([entry.headers async for entry in engine.read("journal", f"{F}.journal")])


async def test_without_accounts_the_engine_still_answers_only_into_inboxes(fleet):
    async with fleet.nats.connect("engine") as bus:
        seen = await bus.client.subscribe(f"{F}.command.unborn")
        for topic in ("query", "leader"):
            await bus.client.publish(f"{F}.{topic}", b"{}", reply=f"{F}.command.unborn")
        await bus.client.request(f"{F}.leader", timeout=60)
        await bus.ask(f"{F}.query", Query(about="status"))
        assert seen.pending_msgs == 0


@pytest.mark.parametrize("party", ["b.rack-1", "unborn"])
async def test_a_node_tells_of_no_other_even_before_it_has_said_registration(fleet, party):
    outcome = await tell(fleet, party, kind="node.lost", node="a")
    assert "is a node, which may tell only of itself" in outcome.message and not outcome.ok


async def test_a_node_may_tell_of_itself(fleet):
    assert (await tell(fleet, "b.rack-1", kind="custom.hot", node="b.rack-1")).ok


@pytest.mark.parametrize("party", ["b.rack-1", "hook", "admin"])
async def test_a_watcher_reads_the_outcomes_of_its_own_notices_and_no_other_node_does(fleet, party):
    with anyio.fail_after(60):
        async with fleet.nats.connect(party) as bus, fleet.nats.connect("a") as other:
            ticket = await delivery.deliver(bus, party, Notice(kind="custom.own", node="b.rack-1"))
            assert (await delivery.outcome(bus, ticket)).ok
            assert (await Client(bus).outcome(ticket)).ok
            with pytest.raises(Forbidden):
                await delivery.outcome(other, ticket)


async def test_the_agents_account_is_refused_all_but_a_nodes_subjects_under_a_free_name(fleet):
    others = [f"{F}.{topic}.hook" for topic in ("notice", "source")]
    others += [f"{F}.report.b%2Erack-1", f"{F}.notice.new.other", f"{F}.command.new"]
    async with fleet.nats.connect("agents") as bus:
        for subject in NOBODYS + REFUSED["a"] + others:
            with pytest.raises(Forbidden):
                await bus.store(subject, b"{}")
        for topic in ("command.unborn", "journal", "request.>", "outcome.>", "query", ">"):
            with anyio.fail_after(60), pytest.raises(Forbidden, match="listen on"):
                async with bus.subscribe(f"{F}.{topic}") as messages:
                    await anext(messages)


async def test_the_agents_account_neither_hears_nor_answers_into_other_accounts(fleet):
    connect = fleet.nats.connect
    async with connect("agents") as agent, connect("engine") as engine, connect("admin") as admin:
        commands = await agent.client.subscribe(f"{F}.command.*")
        replies = await agent.client.subscribe("_INBOX.>")
        await agent.client.flush()
        assert (await Client(admin, print).status()).nodes
        for node in ("unborn", "new"):
            await engine.send(f"{F}.command.{node}", b"")
        assert (await commands.next_msg(60)).subject == f"{F}.command.new"
        assert replies.pending_msgs == 0

        seen = await engine.client.subscribe(f"{F}.*.unborn")
        await engine.client.flush()
        for topic in ("journal", "command.unborn", "report.unborn"):
            await agent.client.publish(f"{F}.notice.new", b"{}", reply=f"{F}.{topic}")
        ticket = await delivery.deliver(agent, "new", Notice(kind="custom.last", node="a"))
        await delivery.outcome(agent, ticket)
        await engine.client.flush()
        assert seen.pending_msgs == 0
        assert all([entry.headers async for entry in engine.read("journal", f"{F}.journal")])


async def test_a_node_of_any_name_joins_with_the_agents_account_and_is_stamped_as_a_node(fleet):
    name = "ip-10-0-0-7.ec2.internal"

    async def say(sender, **fields):
        with anyio.fail_after(60):
            async with fleet.nats.connect("agents") as bus:
                ticket = await delivery.deliver(bus, sender, Notice(**fields))
                return await delivery.outcome(bus, ticket)

    for sender in (name, "admin"):
        outcome = await say(sender, kind="node.lost", node="a")
        assert "is a node, which may tell only of itself" in outcome.message and not outcome.ok
    fleet.start_executor(name, env=fleet.role("agents"))
    assert (await say(name, kind="custom.hot", node=name)).ok
    assert "does not let" not in fleet.output(name)
    fleet.kill(name)


async def test_a_ticket_under_anothers_name_is_not_taken(fleet):
    async with fleet.nats.connect("hook") as bus, fleet.nats.connect("engine") as engine:
        outcomes = await engine.client.subscribe(f"{F}.outcome.>")
        await engine.client.flush()
        await delivery.store(bus, "hook", Notice(kind="custom.own", node="a"), "a.t")
        assert not (await outcomes.next_msg(60)).subject.startswith(f"{F}.outcome.a.")


async def test_the_server_binds_an_operator_whatever_its_client_says(fleet):
    async def pause(party):
        async with fleet.nats.connect(party) as bus:
            client, request = Client(bus, print), Pause(paused=False, **stamp(60))
            await client.send(request)
            return await client.outcome(request.ticket)

    assert "act only on user 1001's jobs" in (await pause("alice")).message
    assert (await pause("admin")).ok


@pytest.mark.parametrize(
    ("party", "words", "subject"),
    [
        ("hook", "cancel chain", f"{F}.query"),
        ("admin", "engine", f" on {F}."),
        ("a", "executor --node unborn --store store --state-dir state", f"{F}.command.unborn"),
    ],
)
def test_a_command_under_the_wrong_role_says_so(fleet, party, words, subject):
    said = fleet.decamp(*words.split(), env=fleet.role(party), code=1).err.splitlines()[-1]
    assert f"does not let user {party!r}" in said and subject in said


async def test_parties_come_and_go_by_a_reload_and_nobody_elses_secret_changes(fleet):
    servers = fleet.nats
    before = {path: path.read_text() for path in servers.folder.glob("parties/*/*")}
    access("add", servers.folder, "node", "a", "late")
    servers.reload()
    assert (await tell(fleet, "hook", kind="custom.still", node="a")).ok
    assert (
        "there is no node named 'late'"
        in (await tell(fleet, "late", kind="custom.new", node="late")).message
    )
    assert before == {path: path.read_text() for path in before}
    async with servers.connect("admin") as bus:
        assert await Client(bus, print).history("node", "a")

    stolen = servers.folder.parent / "stolen"
    stolen.write_text((servers.home("late") / "password").read_text())
    access("remove", servers.folder, "late")
    servers.reload()
    credentials = Credentials("late", stolen, ca=servers.home("a") / "ca.pem")
    assert "Authorization" in await refusal(Address(servers.url, credentials=credentials))


async def is_asked_to_introduce_itself(address, url):
    async with (
        connect(dataclasses.replace(address, url=url), "test") as bus,
        bus.subscribe(f"{F}.command.late") as commands,
    ):
        while True:
            await bus.send(f"{F}.heartbeat.late", Heartbeat(node="late", incarnation="", at=0))
            with anyio.move_on_after(1):
                return await anext(commands)


async def hears_from_node(servers, reader_port, node_port):
    def at(party, port):
        return connect(dataclasses.replace(servers.address(party), url=f"127.0.0.1:{port}"), "test")

    async with at("reader", reader_port) as reader, at("late", node_port) as node:
        output = await reader.client.subscribe(f"{F}.output.reader.t")
        while not output.pending_msgs:
            await node.send(f"{F}.output.reader.t", b"words")
            await anyio.sleep(0.05)


async def test_three_servers_form_a_cluster_over_tls_and_each_serves_parties_added_later(tmp_path):
    servers = Servers(tmp_path / "access", 3)
    assert all('"sync_interval": "always"' in each.read_text() for each in servers.configs)
    with SecuredFleet(tmp_path, servers) as fleet:
        fleet.start()
        access("add", servers.folder, "sender", "hook")
        access("add", servers.folder, "node", "late")
        access("add", servers.folder, "operator", "reader")
        servers.reload()
        for port in servers.ports:
            address = dataclasses.replace(servers.address("hook"), url=f"127.0.0.1:{port}")
            with anyio.fail_after(60):
                async with connect(address, "test") as bus:
                    client = Client(bus, print)
                    ticket = await client.notify(Notice(kind="spot.reclaim", node="x"))
                    assert "no node named 'x'" in (await client.outcome(ticket)).message
                await is_asked_to_introduce_itself(servers.address("late"), address.url)
                await hears_from_node(servers, port, servers.ports[0])
        async with servers.connect("engine") as bus:
            journal = await bus.jetstream.stream_info(bus.subjects.stream("journal"))
            assert len(journal.cluster.replicas) == 2


def test_the_folder_is_private_and_a_slip_changes_nothing(tmp_path):
    folder = Servers(tmp_path / "access").folder
    access("add", folder, "operator", "alice", "--owner", "root")
    before = access("list", folder, "--json")
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*")])
    assert (folder / "parties/alice/password").read_text().strip() not in before
    for words, complaint in [
        ("add node ok ../up", "cannot name an account"),
        ("add node admin", "has the role operator"),
        ("add operator alice", "is bound to a user"),
        ("remove alice admni", "did you mean 'admin'"),
        ("init --server n1", "is not empty"),
    ]:
        verb, *rest = words.split()
        with pytest.raises(DecampError, match=complaint):
            access(verb, folder, *rest)
    assert "three different" in access("init", folder, "--server=a", "--server=b", code=2)
    assert access("list", folder, "--json") == before


async def refusal(address):
    with anyio.fail_after(60), pytest.raises(BusError) as caught:
        async with connect(address, "test", patient=True):
            pass
    return str(caught.value)


@pytest.fixture
def serve(tmp_path):
    """Starts a server with these settings, and gives its URL."""
    processes = []

    def start(settings):
        (port,) = free_ports(1)
        config, log = tmp_path / "nats.conf", tmp_path / "nats.log"
        config.write_text(json.dumps({"listen": f"127.0.0.1:{port}", **settings}, indent=1))
        log.touch()
        processes.append(subprocess.Popen([program("nats-server"), "-c", config, "-l", log]))
        wait_for(lambda: "Server is ready" in log.read_text(), log.read_text)
        return f"127.0.0.1:{port}"

    yield start
    for process in processes:
        process.kill()
        process.wait()


async def test_a_token_a_ca_and_a_client_certificate_come_from_files(tmp_path, serve):
    authority = Authority()
    issued = authority.issue("127.0.0.1")
    texts = {"ca": authority.certificate, "cert": issued.certificate, "key": issued.key}
    files = {name: tmp_path / name for name in [*texts, "token_file"]}
    for name, text in (texts | {"token_file": "hunter2\n"}).items():
        files[name].write_text(text)
    tls = {f"{name}_file": str(files[name]) for name in texts} | {"verify": True}
    url = serve({"tls": tls, "authorization": {"token": "hunter2"}})
    async with connect(Address(url, credentials=Credentials(**files)), "test") as bus:
        assert bus.authenticated
    for changes, fix in [
        ({"ca": None}, "give its CA with --nats-ca"),
        ({"cert": None, "key": None}, "--nats-cert"),
        ({"key": files["ca"]}, "belong together"),
        ({"token_file": tmp_path / "none"}, "--nats-token-file: cannot read"),
    ]:
        said = await refusal(Address(url, credentials=Credentials(**files | changes)))
        assert fix in said and "hunter2" not in said


class Key:
    """An NKey, and the JWTs that `nsc` would sign with it."""

    def __init__(self, prefix):
        self.seed = nkeys.encode_seed(bytes(SigningKey.generate()), prefix).decode()
        self.pair = nkeys.from_seed(bytearray(self.seed.encode()))
        self.public = self.pair.public_key.decode()

    def vouch(self, key, kind, **claims):
        def encode(raw):
            return base64.urlsafe_b64encode(raw).rstrip(b"=")

        body = {
            "iss": self.public,
            "sub": key.public,
            "nats": {"type": kind, "version": 2} | claims,
        }
        parts = [{"typ": "JWT", "alg": "ed25519-nkey"}, body]
        text = b".".join(encode(json.dumps(part).encode()) for part in parts)
        return (text + b"." + encode(self.pair.sign(text))).decode()


async def test_a_creds_file_signs_in(tmp_path, serve):
    kinds = (nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER)
    operator, account, user = map(Key, kinds)
    unlimited = dict.fromkeys(("subs", "data", "payload", "conn"), -1)
    url = serve(
        {
            "operator": operator.vouch(operator, "operator"),
            "resolver": "MEMORY",
            "resolver_preload": {
                account.public: operator.vouch(account, "account", limits=unlimited)
            },
        }
    )
    parts = {"NATS USER JWT": account.vouch(user, "user", **unlimited), "USER NKEY SEED": user.seed}
    creds = tmp_path / "user.creds"
    creds.write_text(
        "".join(f"-----BEGIN {k}-----\n{v}\n------END {k}------\n" for k, v in parts.items())
    )
    async with connect(Address(url, credentials=Credentials(creds=creds)), "test") as bus:
        assert bus.authenticated
    assert "Authorization" in await refusal(Address(url))

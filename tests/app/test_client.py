"""The Python client, its examples and the terminal, on one real fleet with roles and TLS."""

import asyncio
import contextlib
import http.server
import json
import os
import pty
import re
import select
import signal
import ssl
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import nats
import pytest
from click.testing import CliRunner

import decamp
from decamp.cli import cli
from decamp.client import Client
from support import jobs
from support.fleet import DECAMP, TIMEOUT, wait_for
from support.programs import program
from support.secured import SecuredFleet, Servers, access, free_ports

ROOT = Path(__file__).parents[2]
HOOKS = ROOT / "examples" / "hooks"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("client")
    servers = Servers(folder / "secrets")
    access("add", servers.folder, "node", "a", "b")
    access("add", servers.folder, "sender", "hook")
    access("add", servers.folder, "allocation", "batch", "--owner", "1000:1000")
    access("add", servers.folder, "operator", "other", "--owner", "4321:4321")
    with SecuredFleet(folder, servers) as site:
        site.start_engine(env=site.role("engine"), wait=False)
        for node in "ab":
            site.start_executor(node, env=site.role(node), wait=False)
        await_nodes(site)
        yield site


def await_nodes(site):
    """From this process, since each `decamp status` would cost half a second."""

    def ready():
        with contextlib.suppress(decamp.Unavailable):
            return [node.state for node in fleet.status().nodes] == ["ready"] * 2

    with decamp.connect(config=config(site, "admin")) as fleet:
        wait_for(ready, lambda: "".join(map(site.output, site.processes)))


def config(site, party):
    return site.role(party)["DECAMP_CONFIG"]


def command(site, *words):
    """What it prints, run in this process."""
    words = [*map(str, words), "--config", config(site, "admin")]
    done = CliRunner().invoke(cli, words, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.fixture(scope="module")
def admin(site):
    with decamp.connect(config=config(site, "admin")) as fleet:
        yield fleet


@pytest.fixture
def start(admin, tmp_path):
    """Runs a job that saves itself on node `a`, and afterwards leaves the fleet as it was."""

    def start(name, **saver):
        command = jobs.saver(**saver)
        admin.run(name, command, node="a", method="application", cwd=tmp_path)
        wait_for(Path(admin.job(name).log).read_text, "its handler")

    yield start
    for job in admin.status().jobs:
        if not job.state.ended:
            admin.cancel(job.name)
    admin.uncordon("a")


@contextlib.contextmanager
def running(*command, env, **more):
    process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True, **more)
    with process:
        try:
            yield process
        finally:
            process.kill()


class Pty:
    """A command in the foreground of a terminal of its own."""

    def __init__(self, *command, env):
        self._master, slave = pty.openpty()
        os.set_blocking(self._master, False)
        self.process = subprocess.Popen(
            [program("setsid"), "--ctty", *command],
            env=env | {"TERM": "xterm", "COLUMNS": "200"},
            stdin=slave,
            stdout=slave,
            stderr=slave,
        )
        os.close(slave)
        self._seen = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def seen(self):
        with contextlib.suppress(OSError):
            while more := os.read(self._master, 2**16):
                self._seen += more
        return self._seen.decode(errors="replace")

    def expect(self, pattern):
        wait_for(lambda: re.search(pattern, self.seen()), lambda: f"{pattern} in {self.seen()!r}")


def test_a_job_goes_through_every_verb_and_a_watcher_sees_it(admin, start):
    decisions = admin.watch("verbs")
    start("verbs")
    admin.checkpoint("verbs")
    assert "running on b" in admin.move("verbs", to="b").message
    admin.suspend("verbs")
    assert admin.job("verbs").state == "suspended"
    admin.resume("verbs", to="a")
    admin.drain("a")
    admin.pause()
    status = admin.status()
    admin.unpause()
    assert {node.name: node.jobs for node in status.nodes} == {"a": (), "b": ("verbs",)}
    assert status.brake
    admin.cancel("verbs")
    events = list(iter(lambda: next(decisions).event, "ended"))
    assert (events[0], events.count("running")) == ("submitted", 4)


def test_status_shows_a_gangs_nodes_and_a_servers_endpoint(site, admin, start, tmp_path):
    (port,) = free_ports(1)
    idle = {"command": "sleep 600", "method": "application", "cwd": tmp_path}
    admin.run("gang", members=2, **idle)
    admin.run("web", node="b", port=port, **idle)
    gang, web = admin.job("gang"), admin.job("web")
    assert (sorted(gang.nodes), web.endpoint.endswith(f":{port}")) == (["a", "b"], True)
    table = command(site, "status")
    assert re.search(rf"^gang +running +\S+ +{','.join(gang.nodes)} ", table, re.MULTILINE)
    assert re.search(rf"^web +running .* {re.escape(web.endpoint)}", table, re.MULTILINE)


def test_a_label_chooses_only_the_jobs_that_the_credentials_may_act_on(site, admin, tmp_path):
    labels = {"sweep": "[7]"}
    uid = admin.run("swept", "true", gpus=999, labels=labels, cwd=tmp_path, wait=False).ticket
    with decamp.connect(config=config(site, "other")) as other:
        spared = other.cancel(labels=labels)
    assert (spared.jobs, "1 job of other users" in spared.message) == ((), True)
    assert admin.cancel([], labels=labels).jobs == ()
    with pytest.raises(decamp.TimedOut, match="gave up after"):
        admin.wait(uid, timeout=0.1)
    assert [each.job for each in admin.cancel(labels=labels).jobs] == ["swept"]
    assert admin.wait(uid).state == "cancelled"
    admin.remove(labels=labels, states="cancelled")
    assert admin.status(labels=labels).jobs == ()


def test_each_way_to_fail_has_its_exception(site, admin, start, tmp_path):
    with pytest.raises(decamp.NotFound, match="no job 'nobody'"):
        admin.job("nobody")
    with pytest.raises(decamp.Failed, match="no-such-program") as failure:
        admin.run("broken", ["no-such-program"], cwd=tmp_path)
    assert not failure.value.outcome.ok
    with pytest.raises(decamp.TimedOut, match="gave up after") as late:
        admin.run("greedy", "true", gpus=999, cwd=tmp_path, timeout=timedelta(seconds=0.2))
    assert wait_for(lambda: [j for j in admin.status().jobs if j.uid == late.value.ticket])
    admin.cancel("greedy")
    assert command(site, "logs", "greedy") == command(site, "logs", "-f", "greedy") == ""
    for mistake, complaint in [
        (lambda: admin.notify("spot.reclam", node="a"), "did you mean 'spot.reclaim'"),
        (lambda: admin.notify("spot.reclaim", node="a", deadline=time.time()), "Unix time"),
        (lambda: admin.notify("spot.reclaim", node="a", deadline=datetime.now()), "time zone"),
        (lambda: admin.run("typo", "true", gpu=1), "gpu: "),
        (lambda: admin.run("empty"), "command"),
        (lambda: admin.job(None), "^job: "),
        (lambda: admin.cancel(None), "say which jobs"),
        (lambda: admin.cancel(labels={}, states="running"), "labels is empty"),
        (lambda: admin.remove(states=["done"]), "'succeeded'"),
        (lambda: admin.logs("greedy", tail=-1), "number of lines"),
        (lambda: admin.outcome(""), "^ticket: "),
    ]:
        with pytest.raises(ValueError, match=complaint):
            mistake()

    with decamp.connect(config=config(site, "hook")) as hook:
        for beyond_its_role in (hook.status, hook.watch, hook.pause):
            with pytest.raises(decamp.Forbidden, match="does not let user 'hook'"):
                beyond_its_role()
        assert hook.outcome(hook.notify("custom.ping", node="a", wait=False).ticket).ok
    with pytest.raises(decamp.Unavailable, match="closed"):
        hook.notify("custom.ping", node="a")


@pytest.mark.anyio
async def test_threads_share_a_connection_and_a_running_loop_is_no_obstacle(site):
    def ping(number):
        return fleet.notify(f"custom.ping{number}", node="b").message.split()[0]

    with (
        ThreadPoolExecutor(9) as pool,
        decamp.connect(config=config(site, "admin")) as fleet,
    ):
        for_ever = pool.submit(fleet.outcome, "never")
        assert list(pool.map(ping, range(8))) == [f"custom.ping{n}" for n in range(8)]
        async with decamp.connect_async(config=config(site, "admin")) as other:
            assert (await other.status()).rules == fleet.status().rules
    assert isinstance(for_ever.exception(), decamp.Unavailable)


def test_ctrl_c_ends_a_wait_and_neither_a_fork_nor_an_open_connection_hangs(site):
    script = """
import decamp, os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
fleet = decamp.connect()
try:
    threading.Timer(0.3, os.write, (1, b"waiting\\n")).start()
    fleet.outcome("never")
except KeyboardInterrupt:
    print(len(fleet.status().nodes), "nodes", flush=True)
if os.fork() == 0:
    try:
        fleet.status()
    except decamp.Unavailable as error:
        print(error)
else:
    os.wait()
"""
    with running(sys.executable, "-Pc", script, env=site.env) as process:
        assert process.stdout.readline() == "waiting\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(TIMEOUT) == 0
        assert process.stdout.readline() == "2 nodes\n"
        assert "before a fork" in process.stdout.read()


def test_the_example_hooks_rescue_a_job_with_a_senders_credentials(site, admin, start):
    class Provider(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(404 if len(asked) == 1 else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"time": due.isoformat()}).encode())

    start("train")
    asked, due = [], datetime.now(UTC) + timedelta(minutes=10)
    env = site.env | site.role("hook")

    def hook(name, *arguments):
        command = [sys.executable, HOOKS / name, *arguments]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT)

    with http.server.HTTPServer(("127.0.0.1", 0), Provider) as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        done = hook("spot_handler.py", f"http://127.0.0.1:{provider.server_port}/action", "a")
        provider.shutdown()
    assert (done.returncode, done.stdout[:19]) == (0, "train: running on b"), done.stderr
    assert [notice.deadline for notice in admin.status().nodes[0].notices] == [due]

    admin.uncordon("a")
    done = hook("preempt_hook.py", "train", "2m")
    assert (done.returncode, done.stdout[:19]) == (0, "train: running on a"), done.stderr
    done = hook("preempt_hook.py", "nobody", "2m")
    assert (done.returncode, done.stderr[:18]) == (1, "nobody is not safe")


def test_the_example_follows_outcomes_with_a_plain_nats_client(site, admin, tmp_path):
    home = site.nats.home("hook")
    url = site.nats.url.replace("//", f"//hook:{(home / 'password').read_text().strip()}@")
    env = site.env | {"SSL_CERT_FILE": str(home / "ca.pem")}
    with running(sys.executable, HOOKS / "follow_outcomes.py", url, "default", env=env) as follower:
        out = follower.stdout
        wait_for(lambda: admin.notify("custom.hi", node="b") and select.select([out], [], [], 0)[0])
        line = out.readline()  # It may come a word at a time.
    assert line.startswith("done custom.hi on b")

    async def ask_for_one():
        plain = await nats.connect(url, tls=ssl.create_default_context(cafile=home / "ca.pem"))
        subject = "$JS.API.DIRECT.GET.decamp_story_default.decamp.default.outcome.mine"
        notice = b'{"kind": "custom.mine", "node": "b"}'
        before = await plain.request(subject, timeout=TIMEOUT)
        await plain.request(
            "decamp.default.notice.hook", notice, TIMEOUT, headers={"Decamp-Ticket": "mine"}
        )
        admin.outcome("mine")
        after = await plain.request(subject, timeout=TIMEOUT)
        await plain.close()
        return before.headers["Status"], json.loads(after.data)["ticket"]

    assert asyncio.run(ask_for_one()) == ("404", "mine")


@pytest.mark.anyio
async def test_an_allocation_speaks_as_a_node_and_asks_as_its_owner(site):
    async with (
        site.nats.connect("batch") as bus,
        bus.subscribe("decamp.default.decision.>") as told,
    ):
        fleet = decamp.AsyncFleet(Client(bus))
        with pytest.raises(decamp.Failed, match="only of itself"):
            await fleet.notify("spot.reclaim", node="a")
        assert json.loads((await anext(told)).data)["v"] == 1
        with pytest.raises(decamp.Failed, match="administrator"):
            await fleet.pause()


def test_the_manuals_snippets_run(site, start, tmp_path, monkeypatch, capsys):
    blocking, asynchronous, *_ = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/client.md").read_text(), re.DOTALL
    )
    monkeypatch.setenv("DECAMP_CONFIG", config(site, "admin"))
    monkeypatch.chdir(tmp_path)
    # The job is one that needs neither a GPU nor CRIU, and it is given time to set its handler.
    ours = (
        f'{jobs.saver()!r}, method="application"); wait_for(Path(fleet.job("train").log).read_text'
    )
    names = {"wait_for": wait_for, "Path": Path}
    exec(blocking.replace('["python", "train.py"], gpus=1', ours), names)
    exec("async def main():\n    " + asynchronous.replace("\n", "\n    "), names)
    asyncio.run(names["main"]())
    assert re.match(r"\d{4}-.*\nsaved .*\nrunning ", capsys.readouterr().out, re.DOTALL)


def test_a_terminal_shows_a_moves_progress_and_logs_follows_it(site, admin, start, tmp_path):
    start("slow", before=jobs.AWAIT_GO)
    env = site.env | {"NO_COLOR": "1"}
    with Pty(*DECAMP, "logs", "-f", "slow", env=env) as logs:
        logs.expect("^0\r\n")
        with Pty(*DECAMP, "node", "drain", "a", "--wait", env=env) as drain:
            drain.expect(r"slow  saving on a  \w+ of about \w+  \[[= ]+\]")
            (tmp_path / "go").touch()
            drain.expect("slow: running on b")
            assert drain.process.wait(TIMEOUT) == 0
            assert not re.search(r"\x1b\[[\d;]*m", drain.seen())
        logs.expect("-- slow: running on b")
        (tmp_path / "finish").touch()
        wait_for(lambda: logs.seen() and logs.process.poll() is not None, "logs to end")
        printed = re.sub("-- .*\n", "", logs.seen().replace("\r\n", "\n"))
    assert printed == Path(admin.job("slow").log).read_text()


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        ("bash --norc", "source <(decamp completion bash)"),
        ("zsh -f", "autoload -U compinit; compinit -uD; source <(decamp completion zsh)"),
        ("fish -N", "decamp completion fish | source"),
    ],
    ids=["bash", "zsh", "fish"],
)
def test_a_shell_completes_a_jobs_name(site, admin, start, tmp_path, shell, setup):
    for name in ("tabbed", "tab$(date)"):
        admin.run(name, "true", gpus=999, cwd=tmp_path, wait=False)
    name, flag = shell.split()
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with Pty(program(name), flag, env=site.env | {"PATH": path, "HOME": str(tmp_path)}) as screen:
        screen.type(f"{setup}; echo RE''ADY\r")
        screen.expect("READY")
        assert "Traceback" not in screen.seen()
        screen.type("decamp status ta")
        for _ in range(6):  # On a busy machine, the fleet may not answer in time.
            screen.type("\t")
            with contextlib.suppress(AssertionError):
                wait_for(lambda: "bbed" in screen.seen(), timeout=15)
                break
        assert "bbed" in screen.seen()
        assert "date" not in screen.seen()


def test_completion_is_silent_where_no_fleet_answers(terminal):
    for words in ("decamp move ", "decamp --config missing.yaml node drain "):
        asked = {"COMP_WORDS": words, "COMP_CWORD": str(len(words.split()))}
        assert terminal.decamp(env=asked | {"_DECAMP_COMPLETE": "bash_complete"}).text == "\n"


def test_an_export_made_while_the_engine_is_down_tells_the_same_history(site, admin, tmp_path):
    decisions = admin.watch("secretive")
    admin.run("secretive", "true", cwd=tmp_path, env={"API_KEY": "hunter2"})
    assert "ended" in (decision.event for decision in decisions)
    (night := site.folder / "night.jsonl").touch(0o600)
    site.kill("engine", signal.SIGTERM)
    try:
        with pytest.raises(decamp.Unavailable, match="no engine answers"):
            admin.status()
        command(site, "export", night)
        story = command(site, "explain", "secretive")
    finally:
        site.restart("engine", wait=False)
        await_nodes(site)
    assert "hunter2" not in night.read_text() and night.stat().st_mode & 0o777 == 0o600
    offline = CliRunner().invoke(cli, ["explain", "secretive", "--journal", str(night)])
    assert "succeeded" in story and offline.stdout == story
    admin.run("secretive", "true", cwd=tmp_path)
    assert next(decisions).event == "submitted"

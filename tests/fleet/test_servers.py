"""An HTTP server behind a load balancer of sorts: a folder, which its hooks enter and leave."""

import json
import subprocess

from support.fleet import wait_for
from support.jobs import python
from support.lan import address_of, lan_fleet
from support.ports import free_port

SERVER = """
import ctypes, errno, http.server, os, time
life, tickets, libc = os.urandom(4).hex(), {}, ctypes.CDLL(None, use_errno=True)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        libc.syscall(425, 1, ctypes.create_string_buffer(120))  # As libuv does, unasked.
        assert ctypes.get_errno() == errno.ENOSYS
        ticket = "-" if self.path == "/health" else tickets.setdefault(self.path, len(tickets))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{life} {ticket}\\n".encode())

    def log_request(self, *_):
        print(life, self.path)

class Server(http.server.HTTPServer):
    def server_bind(self):  # The usual one looks up the host's name.
        self.socket.setsockopt(1, 2, 1)
        self.socket.bind(self.server_address)

time.sleep(0.2)
Server(("", int(os.environ["DECAMP_PORT"])), Handler).serve_forever()
"""
CLIENT = """
import contextlib, http.client, os, time
number = 0
while True:
    time.sleep(0.005)
    for backend in os.listdir("pool-server"):
        with contextlib.suppress(OSError, http.client.HTTPException):
            connection = http.client.HTTPConnection(backend, timeout=2)
            connection.request("GET", f"/{number}")
            if (answer := connection.getresponse().read().decode()).endswith("\\n"):
                print(backend, answer.strip())
                number += 1
"""
ENTRY = "pool-$DECAMP_JOB/$DECAMP_ADDRESS:$DECAMP_PORT"
JOB = {
    "command": python(SERVER),
    "port": 8000,
    "ready": "http://127.0.0.1:8000/health",
    "pre_stop": f"rm {ENTRY}",
    "post_ready": f"mkdir -p pool-$DECAMP_JOB; touch {ENTRY}",
    "profile": "dumpable",
    "versions": {"model": "1"},
}


def test_a_server_moves_under_load_and_its_replicas_start_warm(tmp_path):
    def run(name, node, *flags, **fields):
        (tmp_path / "job.yaml").write_text(json.dumps(JOB | fields))
        where = ("--name", name, "--node", node, "--log", f"{name}.log")
        fleet.decamp("run", "-f", "job.yaml", *where, *flags)
        assert pool(name) == [f"{address_of(node)}:8000"]

    def pool(name):
        return [entry.name for entry in (tmp_path / f"pool-{name}").iterdir()]

    def log(name):
        return [line.split() for line in (tmp_path / f"{name}.log").read_text().split("\n")[:-1]]

    def lives(name):
        return {words[0] for words in log(name) if words[1:] == ["/health"]}

    def is_served_by(node):
        goal = len(log("client")) + 5
        wait_for(lambda: len(log("client")) >= goal, lambda: f"answers; {log('server')[-9:]}")
        assert [log("client")[-1][0]] == pool("server") == [f"{address_of(node)}:8000"]

    with lan_fleet(tmp_path, "abc") as fleet, (tmp_path / "client.log").open("w") as answers:
        run("server", "a")
        client = subprocess.Popen(python(CLIENT), cwd=tmp_path, stdout=answers)
        try:
            is_served_by("a")
            for node in "bc":
                fleet.decamp("move", "server", "--to", node)
                is_served_by(node)
        finally:
            client.kill()
            client.wait()
        (life,) = lives("server")
        tickets = [words[1:] for words in log("client")]
        assert tickets == [[life, str(number)] for number in range(len(tickets))]
        assert fleet.job("server")["endpoint"] == f"{address_of('c')}:8000"

        fleet.decamp("checkpoint", "server")
        fleet.decamp("checkpoints", "pin", "server")
        assert pool("server") == [f"{address_of('c')}:8000"]
        before = log("server")
        run("replica", "a", "--warm-from", "server")
        fleet.decamp("move", "replica", "--to", "b")
        assert log("replica").count([life, "/health"]) >= 2
        assert log("server") == before
        assert len(list(fleet.store.glob("jobs/*"))) == 2

        run("newer", "a", "--warm-from", "server", versions={"model": "2"})
        assert len(lives("newer") - {life}) == 1
        assert "model" in fleet.decamp("explain", "newer").out


def test_a_server_that_is_not_ready_yet_is_started_elsewhere_at_a_reclaim(fleet):
    fleet.start("a", "b", rules="proof: false")
    (starts := fleet.folder / "starts").touch()
    script = "echo >> starts; exec sleep 1000"
    ready = f"--ready=http://127.0.0.1:{free_port()}/"
    fleet.spawn("run", "run", "--name=web", "--node=a", ready, "--", "sh", "-c", script)
    wait_for(starts.read_text, "its start")
    fleet.decamp("notify", "spot.reclaim", "--node=a", "--deadline=2m")
    wait_for(lambda: starts.read_text().count("\n") == 2, "a second start")
    assert fleet.job("web")["node"] == "b"

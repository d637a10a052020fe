"""Servers that are suspended for being idle, and woken by their next client."""

import contextlib
import http.client
import json
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import websocket

from support.fleet import TIMEOUT, wait_for
from support.jobs import python
from support.lan import address_of, lan_fleet
from support.ports import free_port
from support.programs import need_criu

RULES = """
version: 1
proof: false
rules:
  - name: park
    while: job.idle_time > duration('3s')
    do: suspend
"""
TOKEN = {"Authorization": "token secret"}
SERVER = """
import itertools, os, socket
server = socket.create_server(("", int(os.environ["DECAMP_PORT"])))
for count in itertools.count():
    client, (peer, _) = server.accept()
    with client, client.makefile("rb") as request:
        client.sendall(f"{count} {peer} {len(request.read())}".encode())
"""
CLIENT = """
import socket, sys
with socket.socket() as client:
    if not client.connect_ex((sys.argv[1], 8000)):
        try:
            client.sendall(bytes(int(sys.argv[2])))
            client.shutdown(socket.SHUT_WR)
            print(client.recv(99).decode() or "dropped")
        except OSError:
            print("dropped")
"""


class Jupyter:
    def __init__(self, port):
        self.port = port

    def ask(self, path, method="GET"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)
        with contextlib.closing(connection):
            connection.request(method, path, headers=TOKEN)
            return json.load(connection.getresponse())

    def evaluate(self, kernel, code):
        url = f"ws://127.0.0.1:{self.port}/api/kernels/{kernel}/channels"
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "version": "5.3"}
        request = {"channel": "shell", "header": header, "parent_header": {}, "metadata": {}}
        with contextlib.closing(websocket.create_connection(url, TIMEOUT, header=TOKEN)) as channel:
            channel.send(json.dumps(request | {"content": {"code": code, "silent": False}}))
            while (reply := json.loads(channel.recv()))["msg_type"] != "execute_result":
                assert reply["msg_type"] != "error", reply
            return reply["content"]["data"]["text/plain"]


def again_after(errors, call, *arguments):
    def attempt():
        with contextlib.suppress(errors):
            return call(*arguments)

    return wait_for(attempt, "an answer")


def await_parked(fleet, name):
    def is_parked():
        time.sleep(0.5)  # Each look costs a good part of that in CPU time.
        return fleet.job(name)["wakes_on"]

    wait_for(is_parked, lambda: fleet.decamp("explain", name).out)


def test_an_idle_jupyter_server_is_woken_by_a_request_and_has_its_variables(fleet):
    need_criu()
    (fleet.folder / "rules.yaml").write_text(RULES)
    fleet.start_engine("--rules=rules.yaml", wait=False)
    fleet.start_executor("a", "--heartbeat=1s", "--cpus=1.5", "--memory=3GiB", "--price=0.4")
    node = fleet.node("a")
    assert (node["cpus"], node["memory"], node["price"]) == (1.5, 3 * 2**30, 0.4)
    jupyter = Jupyter(port := free_port())
    command = [sys.executable, "-m", "jupyter_server", f"--port={port}", "--allow-root"]
    flags = ["--name=lab", f"--port={port}", f"--ready=http://127.0.0.1:{port}/api"]
    env = {"HOME": str(fleet.folder), "JUPYTER_TOKEN": "secret"}
    fleet.decamp("run", *flags, "--", *command, env=env)
    # On a slow machine it may be suspended between two steps, which cuts a request short.
    cut = (ConnectionError, websocket.WebSocketException)
    kernel = again_after(cut, jupyter.ask, "/api/kernels", "POST")["id"]
    drawn = again_after(cut, jupyter.evaluate, kernel, "import os; drawn = os.urandom(8); drawn")

    await_parked(fleet, "lab")
    with ThreadPoolExecutor(3) as browser:
        for found in browser.map(jupyter.ask, [f"/api/kernels/{kernel}"] * 3):
            assert found["id"] == kernel
    assert again_after(cut, jupyter.evaluate, kernel, "drawn") == drawn


def test_a_server_that_wakes_on_another_machine_is_reached_through_the_first(tmp_path):
    def ask(size):
        client = [*python(CLIENT), address_of("a"), str(size)]
        return subprocess.check_output(client, text=True, timeout=TIMEOUT).split()

    def ask_parked(size):
        await_parked(fleet, "web")
        return ask(size)

    with lan_fleet(tmp_path, "ab", RULES, "--heartbeat=1s") as fleet:
        fleet.decamp("run", "--name=web", "--node=a", "--port=8000", "--", *python(SERVER))
        assert ask_parked(1) == ["0", address_of("a"), "1"]  # It does not come from loopback.

        fleet.decamp("node", "cordon", "a")
        assert ask_parked(2**24) == ["1", address_of("a"), str(2**24)]
        assert ask_parked(2) == ["2", address_of("a"), "2"]
        assert any(fleet.state_dir("b").glob("members/*"))

        fleet.decamp("cancel", "web")
        wait_for(lambda: not ask(1), "the port to be freed")

"""A node holds a suspended server's port, with the test playing the engine."""

import contextlib
import socket
import time

import pytest

from decamp.events.commands import Listen, Listener, Prepare
from decamp.events.model import Server
from decamp.events.reports import ListenerState, Phase
from decamp.executors.agent.listener import MAX_WAITING
from support.bench import TIMEOUT, until
from support.owners import NOBODY, python_for_all
from support.ports import free_port
from support.programs import need_criu

SERVER = """
import os, socket, sys
server = socket.socket()
server.bind(("127.0.0.1", int(os.environ["DECAMP_PORT"])))
server.listen(99)
life = os.urandom(4).hex().encode()
while True:
    with server.accept()[0] as client:
        client.sendall(life + b" " + client.recv(99))
"""


class Parked:
    """A server on loopback, of a user other than root, that has answered once and been saved."""

    def __init__(self, bench):
        need_criu()
        self.bench, self.node, self.port = bench, bench.start("a"), free_port()
        command = (python_for_all(), "-Sc", SERVER)
        self.spec = bench.spec(*command, owner=NOBODY, server=Server(port=self.port))
        member = bench.member(self.node, self.spec).start()
        until(member.folder.listening.exists)
        self.life = answer(self.ask(b"hello")).split()[0]
        self.image = member.save(final=True).image
        self.listen(bind=True)
        self.await_state(waiting=False)

    def listen(self, **fields):
        self.node.send(Listen, listeners=[Listener(job="j1", port=self.port, **fields)])

    def ask(self, words, host="127.0.0.1"):
        client = socket.create_connection((host, self.port), TIMEOUT)
        client.sendall(words)
        return client

    def await_state(self, *others, bound=True, **fields):
        self.await_listeners(ListenerState(job="j1", local=True, bound=bound, **fields), *others)

    def await_listeners(self, *states):
        since, beats = len(self.bench.heartbeats), self.bench.heartbeats
        until(lambda: any(each.listeners == states for each in beats[since:]), lambda: beats[-1:])


def answer(client):
    with client, client.makefile("rb") as reply:
        return reply.read()


@pytest.fixture
def parked(bench):
    return Parked(bench)


def test_no_client_is_refused_from_the_first_until_the_server_is_back(bench, parked):
    clients = [parked.ask(b"0")]
    parked.await_state(waiting=True)
    member = bench.member(parked.node, parked.spec)
    member.send(Prepare, spec=parked.spec, image=parked.image)
    parked.listen(bind=False)
    # A client that arrives just as the node closes its socket may be reset, so they stop earlier.
    while not member.folder.init.exists() and len(clients) < 50:
        clients.append(parked.ask(b"%d" % len(clients)))
        time.sleep(0.02)
    member.await_phase(Phase.PREPARED)
    clients.append(parked.ask(b"%d" % len(clients)))
    assert member.activate().phase is Phase.RUNNING
    parked.listen(bind=False, endpoint=f"{parked.node.info.address}:{parked.port}")
    assert list(map(answer, clients)) == [b"%s %d" % (parked.life, n) for n in range(len(clients))]

    assert member.save(final=True).phase is Phase.SAVED
    parked.listen(bind=True)
    parked.await_state(waiting=False)
    with parked.ask(b"again"):
        parked.await_state(waiting=True)


def test_a_port_that_is_taken_is_reported_and_tried_again(parked):
    parked.listen(bind=False)
    parked.await_state(bound=False)
    with socket.create_server(("127.0.0.1", parked.port)):
        parked.listen(bind=True)
        parked.await_state(bound=False, problem="its port cannot be held: Address already in use")
    parked.await_state(bound=True)


def test_the_clients_of_a_server_on_loopback_are_not_passed_to_another_machine(parked):
    with socket.create_server(("127.0.0.2", 0)) as stranger, parked.ask(b"") as client:
        parked.listen(bind=True, endpoint=f"127.0.0.2:{stranger.getsockname()[1]}")
        assert client.recv(1) == b""


def test_the_port_is_held_as_the_job_held_it_until_the_entry_goes(parked):
    parked.node.kill()
    for file in parked.node.state_dir.glob("members/*/listening.json"):
        file.unlink()  # A member's folder goes after a day.
    parked.node.restart()
    parked.node.send(
        Listen,
        listeners=[
            Listener(job="j1", port=parked.port, bind=True),
            Listener(job="j2", port=free_port(), bind=True),  # It never listened here.
        ],
    )
    refused = ListenerState(job="j2", problem="it was never seen to listen on its port")
    parked.await_state(refused, waiting=False)
    parked.listen(bind=True)
    with pytest.raises(ConnectionRefusedError):
        parked.ask(b"", host="127.0.0.2")

    with parked.ask(b"impatient"):
        parked.await_state(waiting=True)
    parked.await_state(waiting=False)

    with contextlib.ExitStack() as stack:
        for _ in range(MAX_WAITING + 1):
            last = stack.enter_context(parked.ask(b""))
        assert last.recv(1) == b""
        parked.node.send(Listen, listeners=[], expires=time.time())  # An earlier list comes late.
        parked.await_state(waiting=True)
        parked.node.send(Listen, listeners=[])
        parked.await_listeners()
    with pytest.raises(ConnectionRefusedError):
        parked.ask(b"")

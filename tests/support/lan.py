"""A fleet whose nodes each have a network namespace and a bridge, on a LAN with no way out."""

import contextlib
import os
import subprocess

from decamp.executors.linux import init
from support.fleet import Fleet, wait_for
from support.nats import NatsServer
from support.programs import need_criu, program

SUBNET = "203.0.113"  # Kept for documentation. Some sandboxes use the better-known 192.0.2.
_OWN = "/proc/thread-self/ns/net"


def address_of(node):
    return f"{SUBNET}.{10 + ord(node) - ord('a')}"


@contextlib.contextmanager
def lan_fleet(folder, nodes, rules="version: 1", *flags):
    """Nodes are named by single letters. Meanwhile the calling thread is on the LAN, as host 1."""
    need_criu()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, home := os.open(_OWN, os.O_RDONLY))
        stack.callback(init.call, "setns", home, init.CLONE_NEWNET)
        hub = _new_host(stack, 1)
        launchers = {}
        for node in nodes:
            host = _new_host(stack, int(address_of(node).rpartition(".")[2]))
            _ip(f"link add cable up master br0 type veth peer name to-{node} netns {_path(hub)}")
            launchers[node] = (program("nsenter"), f"--net={_path(host)}")
        init.call("setns", hub, init.CLONE_NEWNET)
        _ip(*(f"link set to-{node} up master br0" for node in nodes))
        fleet = stack.enter_context(Fleet(folder, NatsServer(folder / "nats", host=f"{SUBNET}.1")))
        fleet.launchers = launchers
        (folder / "rules.yaml").write_text(rules)
        fleet.start_engine("--rules", "rules.yaml", wait=False)
        for node in nodes:
            place = ("--address", address_of(node), "--bridge", "br0")
            fleet.start_executor(node, *place, *flags, wait=False)
        wait_for(lambda: len(fleet.status()["nodes"]) == len(nodes), "the nodes to join")
        yield fleet


@contextlib.contextmanager
def unplugged(node):
    """Its packets vanish, and no connection is reset."""
    _ip(f"link set to-{node} nomaster")
    try:
        yield
    finally:
        _ip(f"link set to-{node} master br0")


def _new_host(stack, number):
    """Move this thread to a new namespace, which lasts as long as the stack."""
    init.call("unshare", init.CLONE_NEWNET)
    stack.callback(os.close, namespace := os.open(_OWN, os.O_RDONLY))
    _ip(
        "link set lo up",
        f"link add br0 up address 02:00:00:00:00:{number:02x} type bridge",
        f"address add {SUBNET}.{number}/24 dev br0",
    )
    return namespace


def _path(namespace):
    return f"/proc/{os.getpid()}/fd/{namespace}"


def _ip(*commands):
    subprocess.run([program("ip"), "-batch", "-"], input="\n".join(commands), text=True, check=True)

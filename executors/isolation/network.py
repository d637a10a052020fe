"""A network of a member's own, with an address that follows it from node to node.

The namespace is ours, not the image's: CRIU runs inside it, and so records only sockets. One end of
a veth pair is the job's `eth0`, and the other lies on the node's bridge. While that end is down
nothing passes either way, so a copy that must not run can neither answer a peer nor reset it.
"""

import contextlib
import fcntl
import ipaddress
import json
import os
import shutil
import socket
import struct
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blake3 import blake3

from decamp.executors.linux import init
from decamp.executors.protocol.failures import Failed

INTERFACE = "eth0"

_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_ARP = 0x0806
_SET_FLAGS, _UP = 0x8914, 1
_TIMEOUT = 5.0
_POLL = 0.005
_PERSISTENCE = {"tcp_rto_max_ms": 4000, "tcp_retries2": 255}
"""Settings that make TCP retry a moving peer more often, without giving up any sooner."""


def obstacle(bridge: str) -> str | None:
    """Return why jobs cannot be given addresses on this bridge, or None if they can."""
    try:
        _describe_bridge(bridge)
    except Failed as error:
        return str(error)
    return None if os.geteuid() == 0 else "a job's own network needs root; run the executor as root"


def raise_loopback() -> None:
    """Bring up loopback by ioctl, since any node may run a drill, and many lack `ip`."""
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sh22x", b"lo", _UP))


class Network:
    """A member's network namespace. Until `build`, the job uses the host's, and this is a no-op."""

    def __init__(self, member_folder: Path) -> None:
        # By this name any later shim finds it. An interface's name has 15 characters at most.
        self._link = f"decamp{blake3(os.fsencode(member_folder)).hexdigest()[:9]}"
        self._namespace: int | None = None
        self._address = ipaddress.IPv4Address(0)
        self._bridged = False
        self._up = False

    def build(self, address: str, bridge: str | None) -> None:
        """Create the namespace and its veth pair, left down. Without a bridge it is unconnected."""
        own = ipaddress.IPv4Interface(address)
        facts = _describe_bridge(bridge) if bridge else {}
        if bridge and any(json.loads(_ip("-json", "address", "show", "to", f"{own.ip}/32"))):
            # A host answers ARP for its own addresses on every bridge.
            message = f"this node has the address {own.ip} itself; give the job another"
            raise Failed("network_failed", message)
        if self._namespace is None:
            self._create()
        self._address, self._bridged = own.ip, bool(bridge)
        mtu, namespace = (
            ("mtu", str(facts.get("mtu", 1500))),
            f"/proc/{os.getpid()}/fd/{self._namespace}",
        )
        # A bridge may take the lowest MAC among its ports for its own, so ours is a high one.
        outer = (self._link, "address", self._mac(0xFE).hex(":"), *mtu)
        inner = (INTERFACE, "address", self._mac().hex(":"), *mtu, "netns", namespace)
        _ip("link", "add", "name", *outer, "type", "veth", "peer", "name", *inner)
        if bridge:
            _ip("link", "set", "dev", self._link, "master", bridge)
        on_bridge = (ipaddress.ip_address(each["local"]) for each in facts.get("addr_info", ()))
        with self.entered():
            _ip("address", "add", address, "dev", INTERFACE)
            _ip("link", "set", "dev", INTERFACE, "up")
            if gateway := next((each for each in on_bridge if each in own.network), None):
                _ip("route", "add", "default", "via", str(gateway))

    def isolate(self) -> None:
        """Create an unconnected namespace for a drill, in which any address may be bound."""
        self._create()
        with self.entered():
            for family in Path("/proc/sys/net").glob("ipv[46]"):
                (family / "ip_nonlocal_bind").write_text("1")

    def join(self, pid: int) -> None:
        """Use the namespace of a process whose network is not ours to build, such as a pod's."""
        self._namespace = os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)

    def _create(self) -> None:
        with _returning():
            init.call("unshare", init.CLONE_NEWNET)
            self._namespace = os.open(_OWN_NAMESPACE, os.O_RDONLY)
            raise_loopback()
            with contextlib.suppress(OSError):  # The first is missing before Linux 6.15.
                for name, value in _PERSISTENCE.items():
                    Path("/proc/sys/net/ipv4", name).write_text(str(value))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Put the calling thread, and the sockets and processes it makes, in the namespace."""
        if self._namespace is None:
            yield
            return
        with _returning():
            init.call("setns", self._namespace, init.CLONE_NEWNET)
            yield

    def up(self) -> None:
        """Join the bridge, and tell the switches and the peers where the address now is."""
        if self._up or not self._bridged:
            return
        _ip("link", "set", "dev", self._link, "up")
        self._up = True
        give_up = time.monotonic() + _TIMEOUT
        while not self._carries() and time.monotonic() < give_up:
            time.sleep(_POLL)
        ip = self._address.packed
        request = struct.pack("!HHBBH6s4s6s4s", 1, 0x0800, 6, 4, 1, self._mac(), ip, bytes(6), ip)
        with (
            contextlib.suppress(OSError),  # The job's first packets say the same, only later.
            self.entered(),
            socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as wire,
        ):
            wire.sendto(request, (INTERFACE, _ARP, 0, 0, b"\xff" * 6))

    def down(self) -> None:
        """Take the link down, even if another shim created it."""
        if self._exists():
            _ip("link", "set", "dev", self._link, "down")
        self._up = False

    def remove(self) -> None:
        """Delete the link once its data is sent. The namespace ends when the shim does."""
        give_up = time.monotonic() + _TIMEOUT
        while self._up and self._is_sending() and time.monotonic() < give_up:
            time.sleep(_POLL)  # A job may exit before its last data is delivered.
        if self._exists():
            # The kernel removes the link of a dead shim's namespace too, and may be first.
            with contextlib.suppress(Failed):
                _ip("link", "delete", "dev", self._link)

    def _mac(self, first: int = 0x02) -> bytes:
        """Derive a MAC from the IP address, so that peers' ARP caches stay valid after a move."""
        return bytes((first, 0xDC)) + self._address.packed

    def _exists(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(socket.if_nametoindex(self._link))
        return False

    def _carries(self) -> bool:
        with self.entered():
            inner = _show("link", INTERFACE)
        return all(end["operstate"] == "UP" for end in (inner, _show("link", self._link)))

    def _is_sending(self) -> bool:
        with self.entered():
            table = Path("/proc/thread-self/net/tcp").read_text().splitlines()[1:]
        return any(int(line.split()[4].partition(":")[0], 16) for line in table)


@contextlib.contextmanager
def _returning() -> Iterator[None]:
    """Return the thread to its own network after the block, since the store is reached there."""
    with open(_OWN_NAMESPACE, "rb", buffering=0) as own:  # noqa: PTH123
        try:
            yield
        finally:
            init.call("setns", own.fileno(), init.CLONE_NEWNET)


def _describe_bridge(name: str) -> dict[str, Any]:
    facts = _show("address", name)
    if facts.get("linkinfo", {}).get("info_kind") != "bridge":
        fix = "make one with `ip link add NAME type bridge`"
        raise Failed("network_failed", f"{name} is not a Linux bridge; {fix}")
    return facts


def _show(what: str, device: str) -> dict[str, Any]:
    return dict(json.loads(_ip("-details", "-json", what, "show", "dev", device))[0])


def _ip(*arguments: str) -> str:
    folders = os.pathsep.join((os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"))
    if not (program := shutil.which("ip", path=folders)):
        raise Failed("network_failed", "a job's own network needs `ip`; install iproute2")
    done = subprocess.run(
        [program, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        raise Failed("network_failed", f"`ip {' '.join(arguments)}`: {done.stderr.strip()}")
    return done.stdout

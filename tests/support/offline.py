"""Keeps the tests off every network but loopback, and those that they make themselves."""

import fcntl
import ipaddress
import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from decamp.executors.isolation import network
from decamp.executors.linux import init

_SET_ADDRESS = 0x8916


def go_offline():
    """Call it before any thread is started, since only this one moves."""
    sys.addaudithook(_refuse_other_hosts)
    # The hook sees no server, browser or job. A namespace holds those too, but needs root.
    try:
        enter_own_network()
    except PermissionError:
        return
    with socket.socket() as handle:
        # For Slurm, glibc resolves nothing on a host whose only address is 127.0.0.1.
        second = socket.AF_INET, socket.inet_aton("127.0.0.2")
        fcntl.ioctl(handle, _SET_ADDRESS, struct.pack("16sh2x4s16x", b"lo:1", *second))


def enter_own_network():
    """Loopback gets no second address here, since Open MPI would then refuse to use it."""
    init.call("unshare", init.CLONE_NEWNET)
    network.raise_loopback()


def in_own_network(start):
    """Call a function that starts a process, which then has only a loopback of its own."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(enter_own_network).result()
        return thread.submit(start).result()


def _refuse_other_hosts(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and arguments[0].family in (socket.AF_INET, socket.AF_INET6):
        host = arguments[1][0]
    else:
        return
    try:
        local = host in (None, "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = False
    if not local:
        pytest.fail(f"tests stay on loopback, and this one reached for {host}")

"""Keeps the tests off every network but loopback, and those that they make themselves."""

import fcntl
import ipaddress
import socket
import struct
import sys

import pytest

from decamp.executors.runtimes import init, network

_SET_ADDRESS = 0x8916


def go_offline():
    """Call it before any thread is started, since only this one moves."""
    sys.addaudithook(_refuse_other_hosts)
    # The hook sees no server, browser or job. A namespace holds those too, but needs root.
    try:
        init.call("unshare", init.CLONE_NEWNET)
    except PermissionError:
        return
    network.raise_loopback()
    with socket.socket() as handle:
        # For Slurm, glibc resolves nothing on a host whose only address is 127.0.0.1.
        second = socket.AF_INET, socket.inet_aton("127.0.0.2")
        fcntl.ioctl(handle, _SET_ADDRESS, struct.pack("16sh2x4s16x", b"lo:1", *second))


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

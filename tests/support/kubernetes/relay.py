"""Passes the connections to an inherited socket on to an address: relay.py FD HOST PORT."""

import contextlib
import socket
import sys
import threading


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _serve(client, address):
    with contextlib.suppress(OSError), client, socket.create_connection(address, 5) as server:
        server.settimeout(None)
        for each in (client, server):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sending = threading.Thread(target=_copy, args=(client, server))
        sending.start()
        _copy(server, client)
        sending.join()


def main(descriptor, host, port):
    listener = socket.socket(fileno=int(descriptor))
    while True:
        threading.Thread(target=_serve, args=(listener.accept()[0], (host, int(port)))).start()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A job's own TCP traffic, on a network that it may share with the host and with other jobs."""

from collections.abc import Sequence

from decamp.executors.linux import processes
from decamp.executors.linux.socket_table import ClosedConnections, SocketTables, TcpSocket
from decamp.executors.linux.tcp import Address, plain

KEEP_ALIVE = 32
"""Fewer bytes than this between two looks are taken for a ping, such as a WebSocket's."""


class Traffic:
    def __init__(self) -> None:
        self.listening: list[TcpSocket] = []
        self._counts: dict[int, int] = {}
        self._closed: ClosedConnections | None = None

    def has_flowed(self, pids: Sequence[int], tables: SocketTables) -> bool:
        """Whether the job has exchanged data with others since the last call. Raises OSError."""
        targets = {target for pid in pids for target in processes.open_files(pid)}
        inodes = {int(target[8:-1]) for target in targets if target.startswith("socket:[")}
        table = tables.of(pids[0]) if inodes else {}
        own = [table[inode] for inode in inodes & table.keys()]
        self.listening = [each for each in own if each.listens]
        on_open_connections = self._has_grown([each for each in own if not each.listens])
        return self._has_served(pids[0]) or on_open_connections

    def close(self) -> None:
        if self._closed:
            self._closed.close()
            self._closed = None

    def _has_grown(self, connections: Sequence[TcpSocket]) -> bool:
        # Talk among the job's own processes, as of Jupyter and its kernels, does not count.
        ends = {_route(each.local, each.peer) for each in connections}
        outer = (each for each in connections if _route(each.peer, each.local) not in ends)
        was, self._counts = self._counts, {it.inode: it.traffic for it in outer if it.traffic}
        return was.keys() != self._counts.keys() or any(
            count - was[inode] >= KEEP_ALIVE for inode, count in self._counts.items()
        )

    def _has_served(self, pid: int) -> bool:
        """Whether a client has come and gone. On a new port, one may have done so unseen."""
        ports = {each.local[1] for each in self.listening}
        if ports == (self._closed.ports if self._closed else set()):
            return self._closed is not None and self._closed.carried_data()
        self.close()
        if ports:
            self._closed = ClosedConnections(pid, ports)
        return True


def _route(start: Address, to: Address) -> tuple[Address, Address]:
    return plain(start), plain(to)

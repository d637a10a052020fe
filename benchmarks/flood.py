"""How much a flood of junk from one sender delays another sender's reclaim.

    python benchmarks/flood.py

A real engine and nats-server run on loopback, configured by `decamp access`. The nodes are
simulated. A sample is the time from publishing a reclaim to the node's receiving the command to
save. The flood is a process of its own, half of it not JSON and half notices about unknown nodes.
Samples are taken before it, as it begins, and once the server has begun to refuse it.
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import multiprocessing
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from multiprocessing.synchronize import Event
from pathlib import Path

from nats.aio.msg import Msg

from decamp import programs
from decamp.access.credentials_dir import Folder, Server
from decamp.client import Client, stamp
from decamp.events.api import Submit
from decamp.events.bus import Address, Bus, BusError
from decamp.events.commands import COMMANDS, Activate, Prepare, Save
from decamp.events.connection import connect
from decamp.events.credentials import Credentials
from decamp.events.model import Host, JobSpec, NodeInfo, Owner
from decamp.events.notices import Notice
from decamp.events.reports import MemberReport, Phase, Register

_LONGEST = 300
"""Seconds after which any one part gives up."""


def address(folder: Folder, party: str) -> Address:
    password = folder.config_of(party).with_name("password")
    return Address(folder.read().servers[0].endpoint(), credentials=Credentials(party, password))


@contextlib.contextmanager
def running(*command: str | Path) -> Iterator[None]:
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def flood(at: Address, in_flight: int, begun: Event, refused: Event) -> None:
    numbers, give_up = itertools.count(), time.monotonic() + _LONGEST

    async def keep_sending(bus: Bus) -> None:
        begun.set()
        while time.monotonic() < give_up:
            number = next(numbers)
            unknown = b'{"kind": "spot.reclaim", "node": "x%d"}' % number
            try:
                await bus.store("decamp.default.notice.flood", unknown if number % 2 else b"?")
            except BusError as error:
                if "too many wait" in str(error):
                    refused.set()

    async def main() -> None:
        async with connect(at, "flood") as bus:
            await asyncio.gather(*(keep_sending(bus) for _ in range(in_flight)))

    asyncio.run(main())


async def populate(bus: Bus, nodes: list[str]) -> dict[str, asyncio.Event]:
    """Give each node a job. Returns what is set when it is told to save."""
    told = {node: asyncio.Event() for node in nodes}

    async def obey(message: Msg) -> None:
        command = COMMANDS.validate_json(message.data)
        if isinstance(command, Save):
            told[command.node].set()
        elif isinstance(command, Prepare | Activate):
            report = MemberReport(
                **command.model_dump(include={"node", "incarnation", "member"}),
                phase=Phase.PREPARED if isinstance(command, Prepare) else Phase.RUNNING,
                answered=command.serial,
            )
            await bus.send(bus.subjects.of("report", command.node), report)

    await bus.client.subscribe(bus.subjects.under("command"), cb=obey)
    client, host, owner = Client(bus, print), Host(store="s", criu="4.2"), Owner(uid=1, gid=1)
    while True:
        with contextlib.suppress(BusError):
            await client.status()
            break
        await asyncio.sleep(0.1)
    for node in nodes:
        info = NodeInfo(name=node, boot_id="b", state_id=node, host=host, heartbeat=3600)
        await bus.store(bus.subjects.of("report", node), Register(info=info, at=time.time()))
        submit = Submit(
            spec=JobSpec(name=node, command=("x",), owner=owner, node=node), **stamp(60)
        )
        await client.send(submit)
        await client.outcome(submit.ticket)
    return told


async def sample(hook: Bus, told: Iterable[tuple[str, asyncio.Event]]) -> list[float]:
    delays = []
    for node, command in told:
        await asyncio.sleep(0.23)  # In step with neither the engine's tick nor its second.
        asked = time.perf_counter()
        await hook.send("decamp.default.notice.hook", Notice(kind="spot.reclaim", node=node))
        await command.wait()
        delays.append(time.perf_counter() - asked)
    return delays


async def measure(folder: Folder, in_flight: int, samples: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    begun, refused = spawn.Event(), spawn.Event()
    at = address(folder, "flood")
    flooder = spawn.Process(target=flood, args=(at, in_flight, begun, refused), daemon=True)
    async with (
        asyncio.timeout(_LONGEST),
        connect(address(folder, "engine"), "nodes", patient=True) as nodes,
        connect(address(folder, "hook"), "hook") as hook,
    ):
        told = iter((await populate(nodes, [f"gpu-{n}" for n in range(3 * samples)])).items())
        quiet = await sample(hook, itertools.islice(told, samples))
        report("quiet", quiet, quiet)
        flooder.start()
        for name, moment in (("as the flood begins", begun), ("once it is refused", refused)):
            while not moment.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            report(name, await sample(hook, itertools.islice(told, samples)), quiet)
        flooder.kill()


def report(name: str, delays: list[float], quiet: list[float]) -> None:
    median = statistics.median(delays)
    print(
        f"{name:20} median {median * 1e3:7.1f} ms, {median / statistics.median(quiet):5.1f} times "
        f"quiet; worst {max(delays) * 1e3:.0f} ms",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--samples", type=int, default=20, help="reclaims in each phase")
    parser.add_argument("--in-flight", type=int, default=256, help="junk sent ahead of its acks")
    given = parser.parse_args()
    if (server := programs.find(programs.NATS_SERVER)) is None:
        sys.exit("nats-server is missing; `decamp setup` obtains it")
    logging.disable(logging.WARNING)  # The server is waited for, and need not be remarked on.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        place = Server(host="127.0.0.1", port=probe.getsockname()[1])
    with tempfile.TemporaryDirectory() as scratch:
        folder = Folder(Path(scratch))
        folder.create("default", [place], tls=False, server_dir=None)
        folder.add("sender", ["hook", "flood"], None)
        with (
            running(server.path, "--config", folder.of_server(place) / "nats.conf"),
            running(
                sys.executable, "-Pm", "decamp", "engine", "--config", folder.config_of("engine")
            ),
        ):
            asyncio.run(measure(folder, given.in_flight, given.samples))


if __name__ == "__main__":
    main()

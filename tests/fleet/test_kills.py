"""Each part of a fleet is killed at each stage of a move, with real NATS and CRIU.

A move is held at a stage by freezing the process whose turn is next, or by a `criu` that does its
work and then waits. One job on one fleet lives through every case.
"""

import contextlib
import signal

import pytest

from support.chain import Chain
from support.console import open_console
from support.fleet import Fleet, wait_for
from support.programs import need_criu, program

WAITING_CRIU = """#!/bin/sh
"{criu}" "$@" || exit
while [ -e "{folder}/hold-$1" ]; do : >"{folder}/done-$1"; sleep 0.02; done
"""


class Move:
    """Each stage is a context, inside which the move has got that far and gets no further."""

    def __init__(self, fleet, console, chain):
        self.fleet, self.console = fleet, console
        self.before = console.job(chain.name)
        self.source = self.before.node
        self.target = "b" if self.source == "a" else "a"
        self.commands, self.reports = console.on_notice("command"), console.on_notice("report")
        self.ticket = None

    @contextlib.contextmanager
    def notice_stored(self, victim):
        with self._frozen("engine"):
            self._reclaim()
            yield

    @contextlib.contextmanager
    def saving(self, victim):
        with self._criu_held("dump"):
            yield

    @contextlib.contextmanager
    def saved(self, victim):
        """The source has ended the job. Either it has yet to say so, or the engine to hear it."""
        with contextlib.ExitStack() as later:
            with self._criu_held("dump"):
                later.enter_context(self._frozen(self.source if victim == "source" else "engine"))
            if victim == "source":
                record = f"members/{self.before.uid}-{self.before.epoch}-0/record.json"
                record = self.fleet.state_dir(self.source) / record
                wait_for(lambda: '"phase":"saved"' in record.read_text(), record.read_text)
            else:
                self._see(self.reports, self.before.epoch, phase="saved")
            yield

    @contextlib.contextmanager
    def preparing(self, victim):
        with self._criu_held("swrk"):
            yield

    @contextlib.contextmanager
    def activating(self, victim):
        """The order to activate is committed and sent, and the target has yet to read it."""
        with contextlib.ExitStack() as later:
            with contextlib.ExitStack() as sooner:
                with self._criu_held("swrk"):
                    sooner.enter_context(self._frozen("engine"))
                self._see(self.reports, self.before.epoch + 1, phase="prepared")
                later.enter_context(self._frozen(self.target))
            self._see(self.commands, self.before.epoch + 1, type="activate")
            yield

    def _reclaim(self):
        self.ticket = self.console.notify("spot.reclaim", node=self.source)

    def _see(self, messages, epoch, **fields):
        def fits(message):
            return fields.items() <= message.items() and message["member"]["epoch"] == epoch

        wait_for(lambda: any(map(fits, messages)), lambda: f"{fields} among {messages}")

    @contextlib.contextmanager
    def _frozen(self, name):
        process = self.fleet.processes[name]
        process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def _criu_held(self, verb):
        hold, done = (self.fleet.folder / f"{word}-{verb}" for word in ("hold", "done"))
        done.unlink(missing_ok=True)
        hold.touch()
        try:
            self._reclaim()
            wait_for(done.exists, f"CRIU's {verb}")
            yield
        finally:
            hold.unlink()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    need_criu()
    folder = tmp_path_factory.mktemp("kills")
    criu = folder / "data/decamp/tools/bin/criu"
    criu.parent.mkdir(parents=True)
    criu.write_text(WAITING_CRIU.format(criu=program("criu"), folder=folder))
    criu.chmod(0o755)
    with (
        Fleet(folder, XDG_DATA_HOME=str(folder / "data")) as fleet,
        open_console(fleet.nats.url) as console,
    ):
        fleet.start("a", "b")
        yield fleet, console, Chain(fleet).run()


@pytest.mark.parametrize("victim", ["engine", "nats", "source", "target"])
@pytest.mark.parametrize("stage", ["notice_stored", "saving", "saved", "preparing", "activating"])
def test_a_move_completes_once_the_killed_part_is_restarted(running, stage, victim):
    fleet, console, chain = running
    move = Move(fleet, console, chain)
    name = {"source": move.source, "target": move.target}.get(victim, victim)
    with getattr(move, stage)(victim):
        fleet.nats.kill() if victim == "nats" else fleet.kill(name)
    fleet.nats.start() if victim == "nats" else fleet.restart(name, wait=False)

    outcome = console.outcome(move.ticket)
    after = console.job(chain.name)
    assert outcome.ok, outcome
    assert (after.state, after.node, after.epoch) == ("running", move.target, move.before.epoch + 1)
    assert chain.is_unbroken() and len(chain.copies()) == 1

    assert console.outcome(console.notify("node.ready", node=move.source)).ok

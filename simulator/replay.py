"""Replays a script against the production core, in the simulated world."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from itertools import groupby

from decamp.events.reports import Phase
from decamp.policy.core.nodes import liveness
from decamp.policy.core.runs import deadline_selection
from decamp.rules import RuleSet
from decamp.simulator.arrivals import Arrival
from decamp.simulator.script import SILENT_AFTER, Script, Stint
from decamp.simulator.sharing import Recorder
from decamp.simulator.usage import Bookkeeper, Tally
from decamp.simulator.users import User
from decamp.simulator.world import START, World, job_spec, node_info

_AMPLE_MEMORY = 2**60
_PROGRESS_STEPS = 100


class _Cue(IntEnum):
    """The kinds of event, in their order within one instant. The fleet settles after each."""

    END = 0
    SILENT = 1
    DEAD = 2
    JOIN = 3
    WARN = 4
    PROGRESS = 5


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """Run the garbage collector less often. It is slow, and a replay makes few cycles."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


@_seldom_collecting()
def replay(
    script: Script,
    rules: RuleSet,
    *,
    in_arrival_order: bool = False,
    progress: Callable[[float], None] = lambda share: None,
) -> Tally:
    """Replay a script and return its totals. `in_arrival_order` turns deadline triage off."""
    stage = _Stage(script, rules)
    if in_arrival_order:
        stage.world.core.select_saves = _first_come
    cues = [
        (script.seconds * n / _PROGRESS_STEPS, _Cue.PROGRESS, 0) for n in range(_PROGRESS_STEPS)
    ]
    for index, stint in enumerate(script.stints):
        cues.append((stint.start, _Cue.JOIN, index))
        if stint.warned is not None and stint.warned < stint.end:
            cues.append((stint.warned, _Cue.WARN, index))
        if stint.ending != "survived" or stint.end < script.seconds:
            cues.append((stint.end, _Cue.END, index))
        if stint.ending == "lost":
            delays = {_Cue.SILENT: min(SILENT_AFTER, script.detection), _Cue.DEAD: script.detection}
            later = [(stint.end + delay, cue, index) for cue, delay in delays.items()]
            cues += [each for each in later if each[0] <= script.seconds]

    acts = {
        _Cue.END: stage.end,
        _Cue.SILENT: stage.fall_silent,
        _Cue.DEAD: stage.find_dead,
        _Cue.JOIN: stage.join,
        _Cue.WARN: stage.warn,
    }
    for arrival in script.jobs:
        if arrival.at:
            stage.world.at(arrival.at, partial(stage.submit, arrival))
        else:
            stage.submit(arrival)
    for (at, cue), together in groupby(sorted(cues), key=lambda each: each[:2]):
        # A save that ends at the same instant as its node is in time.
        stage.world.run(until=at)
        if cue is _Cue.PROGRESS:
            progress(at / script.seconds)
        else:
            acts[cue]([script.stints[index] for *_, index in together])
    stage.world.run(until=script.seconds)
    return stage.close()


def _first_come(
    candidates: Sequence[deadline_selection.Candidate],
) -> list[deadline_selection.Candidate]:
    return sorted(candidates, key=lambda each: each.left)


class _Stage:
    def __init__(self, script: Script, rules: RuleSet) -> None:
        self.world = World(rules, store_bandwidth=script.store_bandwidth)
        self._recorder = Recorder(script)
        self.books = Bookkeeper(script, self._recorder.note_lost_work)
        self.world.span_watchers.append(self.books.note)
        if script.busy:
            self.world.span_watchers.append(self._recorder.note)
            self.world.watchers.append(self._recorder.hear)
        self._users: list[User] = []
        self._script = script
        self._fillers = 0
        self._stranded: dict[str, int] = {}
        """The number of jobs on each node that is lost but not yet known to be dead."""
        self._empty: list[str] = []

    def submit(self, arrival: Arrival) -> None:
        world = self.world
        uid = world.submit(arrival.spec, arrival.workload)
        self.books.open(world.context.accounts[uid], arrival.idle)
        self._recorder.open(world.context.accounts[uid], urgent=arrival.urgent)
        if arrival.idle:
            self._users.append(user := User(world, uid, self._recorder.sharing))
            for left, back in arrival.idle:
                world.at(left, user.leave)
                world.at(back, user.come_back)

    def close(self) -> Tally:
        self.world.accounts()
        for user in self._users:
            user.stop_waiting()
        tally = self.books.close()
        tally.sharing = self._recorder.close()
        return tally

    def join(self, stints: list[Stint]) -> None:
        for stint in stints:
            self.world.join(
                node_info(
                    stint.name,
                    gpus=stint.pool.gpus,
                    cpus=stint.pool.cpus,
                    memory=stint.pool.memory,
                    price=stint.pool.price * stint.pool.gpus,
                    chip=stint.pool.gpu_type,
                    gpu_memory=_AMPLE_MEMORY,
                    driver=stint.driver,
                    capacity=stint.pool.capacity,
                    pool=stint.pool.name,
                    labels=stint.pool.labels,
                    notice=stint.pool.notice.ahead,
                    save_rate=stint.pool.link,
                    store_bandwidth=self._script.store_bandwidth,
                )
            )
        self._empty += [stint.name for stint in stints]
        self._fill(stints[0].start)

    def _fill(self, at: float) -> None:
        """Start filler jobs on empty nodes, sparing one per stranded job so that its wait shows."""
        if filler := self._script.filler:
            self.world.run(until=at)  # The jobs that wait come first.
            machines = self.world.machines
            empty = [name for name in self._empty if name in machines and not machines[name].live]
            kept = sum(self._stranded.values())
            self._empty = empty[:kept]
            for name in empty[kept:]:
                self._fillers += 1
                spec = job_spec(f"job-{self._fillers}", gpus=1, node=name)
                self.submit(Arrival(at, spec, filler))

    def warn(self, stints: list[Stint]) -> None:
        for stint in stints:
            left, rollout = stint.end - self.world.elapsed, stint.pool.rollout
            if stint.ending == "upgraded" and rollout:
                self.world.notify(
                    "driver.upgrade", node=stint.name, deadline=left, driver=rollout.driver
                )
            else:
                kind = "spot.reclaim" if stint.pool.capacity == "spot" else "node.maintenance"
                self.world.notify(kind, node=stint.name, deadline=left)

    def end(self, stints: list[Stint]) -> None:
        tally = self.books.tally
        for stint in stints:
            for copy in list(self.world.machines[stint.name].copies.values()):
                working = copy.phase in (Phase.RUNNING, Phase.SAVING, Phase.HELD)
                if stint.warned is not None:
                    rescued = copy.left_saved and copy.since >= START + stint.warned
                    tally.deadlines += working or rescued
                    tally.deadlines_met += rescued
                elif working and stint.ending in ("stopped", "survived"):
                    # Nothing was lost, as far as the record goes: the job was done.
                    copy.end(Phase.EXITED, cause="", exit_code=0)
            jobs = len(self.world.machines[stint.name].live)
            self.world.vanish(stint.name, "unwarned" if stint.warned is None else "late")
            if stint.ending == "lost":
                self._stranded[stint.name] = jobs
            else:
                self.world.notify("node.lost", node=stint.name)

    def fall_silent(self, stints: list[Stint]) -> None:
        """Report the nodes silent and impose a lease's wait, since for speed they have none."""
        fleet = self.world.core.fleet
        for stint in stints:
            for job in fleet.jobs_at(fleet.nodes[stint.name]):
                if job.run and stint.name in job.run.present:
                    liveness.block_start(fleet, job, START + stint.end + self._script.detection)
            self.world.notify("node.silent", node=stint.name)

    def find_dead(self, stints: list[Stint]) -> None:
        for stint in stints:
            del self._stranded[stint.name]
            self.world.notify("node.lost", node=stint.name)
        self._fill(stints[0].end + self._script.detection)

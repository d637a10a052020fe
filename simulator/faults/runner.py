"""Runs one seed: builds a fleet, injects faults, and waits for the fleet to settle."""

import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from decamp.events.model import JobState
from decamp.events.values import format_duration
from decamp.policy.core import Output
from decamp.simulator.faults import liveness, random_rules
from decamp.simulator.faults.calls import CallChecker
from decamp.simulator.faults.engine import FaultyEngine
from decamp.simulator.faults.exemptions import Exemption
from decamp.simulator.faults.flapping import FlappingChecker
from decamp.simulator.faults.nemesis import Nemesis
from decamp.simulator.faults.network import FaultyNetwork
from decamp.simulator.faults.rng import EventLog, Rng
from decamp.simulator.faults.safety import SafetyChecker, Violation, demand
from decamp.simulator.faults.voluntary_moves import VoluntaryMoveChecker
from decamp.simulator.faults.waiting import OvertakingChecker
from decamp.simulator.faults.yields import YieldChecker
from decamp.simulator.world import Livelock, World

FAULTY_FOR = 480.0
SETTLES_WITHIN = 3600.0
_LOOK_EVERY = 7.0
_OUTCOMES_OF_RULES: dict[tuple[str, str | None], str] = {
    ("running", "job.blocking"): "a job came back from a yield",
    ("running", "while"): "a rule moved or resumed a job",
    ("running", "client"): "a client woke a job",
    ("suspended", "while"): "a job was parked",
    ("call", "job.ended"): "a rule called for a job's end",
}


@dataclass(frozen=True, slots=True)
class SeedResult:
    broken: str | None
    """The guarantee that was violated, or None if the seed passed."""
    history: list[str]
    tally: Counter[str]
    """How often each kind of fault and event came about."""
    exemptions: Counter[Exemption]
    """How many jobs needed each exemption."""


def run_seed(
    seed: int, *, verbose: bool = False, watch: Callable[[World, Output], None] | None = None
) -> SeedResult:
    """Run one seed. The result is repeatable on the same version of decamp."""
    run = _Run(seed, verbose)
    if watch:
        run.world.watchers.append(partial(watch, run.world))
    broken = None
    try:
        run.suffer()
        run.settle()
    except (Violation, Livelock) as error:
        broken = str(error)
    except (
        Exception
    ) as error:  # A crash needs its seed and its history as much as any other failure.
        broken = f"{type(error).__name__}: {error}"
        run.log.write("exception", traceback.format_exc())
    return SeedResult(broken, run.log.lines, run.log.tally, run.exemptions.count())


class _Run:
    def __init__(self, seed: int, verbose: bool) -> None:
        rng = Rng(seed)
        text, rules = random_rules.draw(rng)
        world = self.world = World(rules, store_bandwidth=rng.choice((None, 6e8)))
        self.log = EventLog(world.clock, verbose=verbose)
        self.log.write(f"seed {seed}", f"{rng.odds}\n{text}")
        self._safety = SafetyChecker(world)
        self.exemptions = self._safety.exemptions
        network = FaultyNetwork(world.clock, rng, self.log, self._safety.check_world)
        self._engine = FaultyEngine(rules, rng, self.log)
        world.network, world.engine = network, self._engine
        world.watchers += [self._tell, self._safety.check_turn]
        self._nemesis = Nemesis(world, self._engine, network, rng, self.log, self._safety)
        data_loss = self._safety.data_loss
        self._calls = CallChecker(world, data_loss)
        self._yields = YieldChecker(world, data_loss, calm=rng.calm)
        self._checks = (
            OvertakingChecker(world).check_turn,
            VoluntaryMoveChecker(world, data_loss).check_turn,
            self._yields.check_turn,
            FlappingChecker(world, data_loss, self._nemesis.notices).check_turn,
        )
        world.watchers += [self._calls.note_turn, self._check_turn]

    def suffer(self) -> None:
        self._nemesis.plan(FAULTY_FOR)
        self.world.run(FAULTY_FOR)
        self._nemesis.heal()

    def settle(self) -> None:
        world = self.world
        give_up = world.elapsed + SETTLES_WITHIN
        while next(self._unsettled(), None):
            if world.elapsed > give_up:
                late = format_duration(SETTLES_WITHIN)
                raise Violation(f"{late} after the faults ended: {'; '.join(self._unsettled())}")
            self._nemesis.act_as_operator()
            world.run(world.elapsed + _LOOK_EVERY)
        for each in liveness.unsettled(world, self._safety):
            if not isinstance(each, str):
                self.exemptions.grant(*each)
        if difference := next(self._engine.unjournalled(), None):
            raise Violation(difference)
        twice = self._safety.obeyed - self._nemesis.requests
        if twice and not self._safety.data_loss.rolled_back:
            raise Violation(f"a request about {min(twice)} was obeyed twice")

    def _unsettled(self) -> Iterator[str]:
        world = self.world
        if self._engine.back_at >= world.clock.now:
            yield "the engine is down"
        # A request that waits for a first start gets no outcome while there is no room.
        patient = {
            waiter.ticket
            for job in world.core.fleet.jobs.values()
            if job.state is JobState.PENDING
            for waiter in job.waiters
            if waiter.condition is None
        }
        for ticket, text in self._nemesis.tickets.items():
            if ticket not in self._safety.answered and ticket not in patient:
                yield f"{ticket} ({text}) has no outcome"
        yield from (it for it in liveness.unsettled(world, self._safety) if isinstance(it, str))
        yield from self._safety.durability.unclaimed()
        yield from self._yields.unsettled()
        yield from self._calls.unsettled()

    def _check_turn(self, output: Output) -> None:
        for check in self._checks:
            demand(check(output))

    def _tell(self, output: Output) -> None:
        for decision in output.decisions:
            about = f"{decision.job} ({decision.uid})" if decision.job else decision.node
            self.log.write(f"> {decision.event}", f"{about or 'fleet'}: {decision.message}")
            if decision.event in ("saved", "running", "cold_start", "fenced", "found", "adopted"):
                self.log.tally[f"times {decision.event}"] += 1
            elif (decision.event, decision.rule) == ("ruled", "default-dead-node"):
                self.log.tally["times a node was found dead"] += 1
            elif (decision.event, decision.code) == ("refused", "drill_failed"):
                self.log.tally["times a check refused a move"] += 1
            elif (decision.event, decision.code) == ("notice", "saving_offline"):
                self.log.tally["times a gang began an offline save"] += 1
            if what := _OUTCOMES_OF_RULES.get((decision.event, decision.cause)):
                self.log.tally[f"times {what}"] += 1
        for outcome in output.outcomes:
            verdict = "done" if outcome.ok else "failed"
            self.log.write("> outcome", f"{outcome.ticket} {verdict}: {outcome.message}")

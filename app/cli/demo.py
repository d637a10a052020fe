"""`decamp demo`: runs the demo and prints each step as it happens."""

import dataclasses
import os
import signal

import click

from decamp import programs
from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.explain import decision_lines
from decamp.cli.options import json_option, option
from decamp.cli.output import Toned
from decamp.cli.values import method_option
from decamp.demo.check import Step
from decamp.demo.job import DARTS, LANES
from decamp.demo.runner import JOB, SOURCE, TARGET, WARNING, Audience, Result, drill
from decamp.errors import DecampError
from decamp.events.api import Decision, NodeStatus
from decamp.events.model import MethodChoice
from decamp.events.values import format_duration
from decamp.executors.linux.inventory import probe_criu

_SHOW_EVERY = 6


@command()
@method_option
@option("--cpu", is_flag=True, help="Leave the GPU alone, even if there is one.")
@json_option
@session.asynchronous
async def demo(method: MethodChoice, cpu: bool, as_json: bool) -> None:
    """Watch a job survive a spot reclaim on this machine.

    It starts a fleet of two nodes, reclaims the one with the job, checks the job's result, and
    removes everything again.

    \b
    Example:
      decamp demo
    """
    os.environ["PATH"] = programs.search_path()
    if not as_json:
        _heading("1. Start a fleet on this machine: NATS, the engine and two nodes", first=True)
    result = await run_drill(Audience() if as_json else _Narrator(), method, cpu)
    if as_json:
        summary = {"v": 1, "ok": result.proof.ok, "rule": result.rule, "gpu": result.gpu}
        output.say_json(summary | dataclasses.asdict(result.proof))
    else:
        _show_proof(result)
    if not result.proof.ok:
        raise DecampError("the job's result is wrong after its move")


async def run_drill(audience: Audience, method: MethodChoice = "auto", cpu: bool = False) -> Result:
    async with session.interruptions(signal.SIGHUP) as signals, signals.phase():
        return await drill(audience, method=method, cpu=cpu)
    raise click.Abort


def _heading(words: str, *, first: bool = False) -> None:
    if not first:
        output.say()
    output.say(Toned(words, "strong"))


class _Narrator(Audience):
    _rule: str | None = None

    def fleet_is_up(self, source: NodeStatus, on_gpu: bool) -> None:
        output.say(f"  {SOURCE} is spot capacity, and {TARGET} is on-demand.")
        if source.criu:
            output.say(f"  CRIU {source.criu} works here, so a job can be frozen without its help.")
        else:
            output.say(
                Toned("  The job will save itself (method `application`): ", "warn"),
                probe_criu()[1],
            )
        device = f"the {source.chip}, with its state in GPU memory" if on_gpu else "the CPU"
        _heading(f"2. Run a job that estimates {JOB} by throwing darts, on {device}")

    def stepped(self, node: str, step: Step) -> None:
        if step.step % _SHOW_EVERY == 0:
            darts = f"{step.step * LANES * DARTS:>9,} darts"
            output.say(Toned(f"  {node}", "faint"), f"  step {step.step:3} {darts}  {step.pi:.6f}")

    def notice_is_sent(self) -> None:
        warning = format_duration(WARNING)
        _heading(f"3. The cloud wants {SOURCE} back in {warning}")
        command = f"decamp notify spot.reclaim --node {SOURCE} --deadline {warning}"
        output.say(Toned(f"  $ {command}", "faint"))

    def decided(self, decision: Decision) -> None:
        output.say(*decision_lines(decision, timed=False, known_rule=self._rule)[0])
        self._rule = decision.rule

    def job_has_moved(self) -> None:
        _heading(f"4. The job carries on, on {TARGET}")


def _show_proof(result: Result) -> None:
    proof = result.proof
    _heading("5. Check")
    how = (
        "the same process, frozen and restored (method `criu`)"
        if proof.same_process
        else "a new process, from the state that the job saved (method `application`)"
    )
    good, bad = Toned("  ok     ", "good"), Toned("  WRONG  ", "bad")
    output.say(good, f"rule {result.rule} moved it: {how}")
    output.say(good, f"it saw a pause of {proof.pause:.2f} s, after step {proof.paused_after}")
    if proof.in_order:
        output.say(good, f"steps 1 to {proof.steps} each ran once: none lost, none repeated")
    else:
        output.say(bad, "a step was lost or repeated")
    found, expected = (proof.digest or "nothing")[:16], proof.expected[:16]
    if proof.digest == proof.expected:
        output.say(good, f"its final state is that of an uninterrupted run, bit for bit ({found})")
    else:
        output.say(bad, f"its final state is {found}; an uninterrupted run's is {expected}")
    output.say()
    output.say("All is cleaned up. For a fleet that stays, and your own jobs: decamp up")

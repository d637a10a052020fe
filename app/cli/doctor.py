"""`decamp doctor`."""

import dataclasses
import os
from typing import Any

import click

from decamp import programs
from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.demo import run_drill
from decamp.cli.options import json_option, option
from decamp.cli.output import Tone, Toned
from decamp.cli.sources import (
    ALL_SOURCES,
    fleet_source_options,
    make_watchers,
    node_source_options,
    take_settings,
)
from decamp.demo.runner import Audience
from decamp.doctor import (
    Finding,
    examine_criu,
    examine_fleet,
    examine_gpus,
    examine_runc,
    examine_server,
    examine_source,
)
from decamp.errors import DecampError, sole
from decamp.events.api import SourceName
from decamp.executors.linux.inventory import host_free

_TONES: dict[str, Tone] = {"ok": "good", "limit": "warn", "fault": "bad"}


@command()
@option("--drill", is_flag=True, help="Also move a small job, on a temporary fleet.")
@option("--watch", type=click.Choice(ALL_SOURCES), multiple=True, help="A source to try from here.")
@node_source_options
@fleet_source_options
@json_option
@session.asynchronous
async def doctor(drill: bool, watch: tuple[SourceName, ...], as_json: bool, **given: Any) -> None:
    """Say what this machine can and cannot do, and the fix.

    It fails on a fault, and not on a mere limit.

    \b
    Example:
      decamp doctor --drill
    """
    watchers = make_watchers(watch, take_settings(given))
    os.environ["PATH"] = programs.search_path()
    address = session.find_address()
    criu = examine_criu()
    findings = [examine_server(needed=address is None), criu, examine_runc()]
    findings += examine_gpus(host_free(os.getpid()))
    findings += [await examine_source(watcher) for watcher in watchers]
    if address:
        findings += await examine_fleet(address)
    if drill:
        findings.append(await _drill(criu_works=criu.verdict == "ok"))
    ok = all(finding.verdict != "fault" for finding in findings)
    if as_json:
        output.say_json({"v": 1, "ok": ok, "findings": list(map(dataclasses.asdict, findings))})
    else:
        rows = [(f.about, Toned(f.verdict, _TONES[f.verdict]), f.message) for f in findings]
        output.table(("CHECK", "VERDICT", "FINDING"), rows)
    if not ok:
        raise click.exceptions.Exit(1)


async def _drill(*, criu_works: bool) -> Finding:
    try:
        result = await run_drill(Audience())
    except* DecampError as errors:
        failure = "; ".join(str(sole(errors)).splitlines())
    else:
        proof = result.proof
        if not proof.ok:
            return Finding("drill", "fault", "a job's result was wrong after its move")
        method = "criu" if proof.same_process else "application"
        words = (
            f"moved a job on the {result.gpu or 'CPU'} by `{method}`, "
            f"with a pause of {proof.pause:.2f} s and the right result"
        )
        if criu_works and not proof.same_process:
            return Finding("drill", "limit", f"{words}; `decamp demo` shows why not by `criu`")
        return Finding("drill", "ok", words)
    return Finding("drill", "fault", failure)

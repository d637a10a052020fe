"""Runs `decamp exec` in a `Terminal`, on jobs that print a rising number on each line."""

import re

from support.fleet import wait_for


def numbers_in(output):
    """The wrapper may write its own line between a job's number and that number's newline."""
    return [int(line) for line in re.sub("decamp: .*\n", "", output).splitlines() if line.isdigit()]


def count(terminal, name):
    return numbers_in(terminal.output(name))


def start(terminal, name, *arguments, env=None):
    process = terminal.spawn(name, "exec", *arguments, env=env)
    progresses(terminal, name)
    return process


def progresses(terminal, name):
    before = len(count(terminal, name))
    wait_for(lambda: len(count(terminal, name)) > before + 2, lambda: terminal.output(name))


def stand_in_for_scontrol(terminal, fields):
    """Returns the file that holds what it shows of any job. A requeue sends it SIGTERM."""
    scontrol, shown = terminal.folder / "scontrol", terminal.folder / "shown"
    scontrol.write_text(
        '#!/bin/sh\n[ "$1" = requeue ] && echo once >>"requeued-$2" && kill $$ && exit\n'
        'echo "JobId=$4 JobName=x UserId=x JobState=RUNNING $(cat shown)"\n'
    )
    scontrol.chmod(0o755)
    terminal.env["PATH"] = f"{terminal.folder}:{terminal.env['PATH']}"
    shown.write_text(fields)
    return shown

"""Runs `decamp exec` in a `Terminal`, on jobs that print a rising number on each line."""

from support.fleet import wait_for


def count(terminal, name):
    return [int(line) for line in terminal.output(name).splitlines() if line.isdigit()]


def start(terminal, name, *arguments, env=None):
    process = terminal.spawn(name, "exec", *arguments, env=env)
    progresses(terminal, name)
    return process


def progresses(terminal, name):
    before = len(count(terminal, name))
    wait_for(lambda: len(count(terminal, name)) > before + 2, lambda: terminal.output(name))


def stand_in_for_scontrol(terminal, fields):
    """Returns the file that holds what it shows of any job."""
    scontrol, shown = terminal.folder / "scontrol", terminal.folder / "shown"
    scontrol.write_text(
        '#!/bin/sh\n[ "$1" = requeue ] && echo once >>"requeued-$2" && exit\n'
        'echo "JobId=$4 JobName=x UserId=x JobState=RUNNING $(cat shown)"\n'
    )
    scontrol.chmod(0o755)
    terminal.env["PATH"] = f"{terminal.folder}:{terminal.env['PATH']}"
    shown.write_text(fields)
    return shown

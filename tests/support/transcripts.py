"""Transcripts: what the core does in a simulated world, as text that can be compared.

A scenario is a file whose lines that begin with `$` are steps, each followed by what it caused.
Transcripts leave out all wording, so only a change of behaviour changes them.
"""

import hashlib
import os
import shlex

from ruamel.yaml import YAML

from decamp.events.api import JobRequest, NodeRequest, Pause, Pin, Rescan
from decamp.events.commands import MemberCommand
from decamp.events.reports import Failure, FailureKind
from decamp.policy.core import Core
from decamp.rules import load_rules, parse_rules
from decamp.simulator.faults import run_seed
from decamp.simulator.world import InjectedFailure, Workload, World, job_spec, node_info

_COMMAND_FIELDS = ("job", "serial", "method", "final", "hold", "checkpoint", "keep", "revoke")
_WORKLOAD = ("size", "work", "dump", "restore", "start", "patience")


class Recorder:
    """Writes a line for each command, decision and outcome, and for each new state of a job."""

    def __init__(self):
        self.lines = []
        self._states = {}

    def __call__(self, world, output):
        said = [*map(_decision, output.decisions), *map(_command, output.commands)]
        said += [f"outcome {it.ticket} {'ok' if it.ok else 'failed'}" for it in output.outcomes]
        for uid, job in world.core.fleet.jobs.items():
            if self._states.get(uid) is not job.state:
                self._states[uid] = job.state
                said.append(f"state {job.name} {job.state}")
        self.lines += [f"{world.elapsed:9.1f}  {line}" for line in said]


class Scenario:
    """Each public method is a step. Its arguments are words, and `name=YAML` pairs."""

    def __init__(self):
        self._recorder = Recorder()
        self._begin(load_rules())

    def play(self, line):
        verb, *words = shlex.split(line)
        pairs = (word.split("=", 1) for word in words if word.partition("=")[0].isidentifier())
        fields = {pair[0]: YAML(typ="safe").load(pair[1]) for pair in pairs if len(pair) == 2}
        getattr(self, verb)(*words[: len(words) - len(fields)], **fields)
        self.wait(0)
        lines, self._recorder.lines = self._recorder.lines, []
        return lines

    def rules(self, text):
        self._begin(parse_rules(text))

    def join(self, *names, **fields):
        for name in names:
            self._world.join(node_info(name, **fields))

    def submit(self, name, warm_from=None, **fields):
        given = {key: fields.pop(key) for key in _WORKLOAD if key in fields}
        workload = Workload(**{"dump": 10, "restore": 5} | given)
        self._world.submit(job_spec(name, **fields), workload, warm_from)

    def wait(self, seconds):
        self._world.run(self._world.elapsed + float(seconds))

    def notify(self, kind, **fields):
        self._world.notify(kind, **fields)

    def ask(self, verb, job, **fields):
        self._world.request(JobRequest, verb=verb, job=job, **fields)

    def node(self, verb, node):
        self._world.request(NodeRequest, verb=verb, node=node)

    def pin(self, job):
        self._world.request(Pin, job=job)

    def pause(self, paused):
        self._world.request(Pause, paused=paused)

    def rescan(self):
        self._world.request(Rescan)

    def vanish(self, node):
        self._world.vanish(node)

    def reboot(self, node, **fields):
        self._world.reboot(node, **fields)

    def disconnect(self, node):
        self._world.machines[node].disconnect()

    def connect(self, node):
        self._world.machines[node].connect()

    def exit(self, node, code):
        self._world.machines[node].live[0].exit(code)

    def damage(self, checkpoint):
        for checkpoints in self._world.store.images.values():
            for stored in checkpoints.get(checkpoint, {}).values():
                stored.damaged = True

    def fail(self, command_type, node, blame="passing"):
        """The next command of this type fails on this node."""
        failures = [
            InjectedFailure(Failure(code="injected", message="it fails", kind=FailureKind(blame)))
        ]

        def inject(command):
            matches = (command.type, command.node) == (command_type, node)
            return failures.pop() if matches and failures else None

        self._world.context.injected = inject

    def lose_journal(self):
        self._world.engine.core = Core(self._world.core.fleet.rules)

    def _begin(self, rules):
        world = self._world = World(rules)
        world.watchers.append(lambda output: self._recorder(world, output))


def compare(file, text):
    """The file must hold this text, unless `make transcripts` is recording it."""
    if os.environ.get("RECORD_TRANSCRIPTS"):
        file.write_text(text)
    assert text == file.read_text()


def replay(text):
    """The scenario in this text, with today's results under each of its steps."""
    scenario, lines = Scenario(), []
    for line in text.splitlines():
        if line.startswith("#"):
            lines.append(line)
        elif line.startswith("$"):
            lines += [line, *scenario.play(line[1:])]
    return "".join(f"{line}\n" for line in lines)


def of_seed(seed):
    recorder = Recorder()
    run_seed(seed, watch=recorder)
    return recorder.lines


def digest_of_seed(seed):
    lines = of_seed(seed)
    digest = hashlib.blake2b("\n".join(lines).encode(), digest_size=8).hexdigest()
    return f"seed {seed}: {len(lines)} lines, {digest}\n"


def _decision(decision):
    fields = {"job": decision.job, "node": decision.node, "cause": decision.cause}
    reasons = ",".join(f"{it.about}:{it.code}" for it in decision.reasons)
    return f"decision {decision.event}{_pairs(fields | {'rule': decision.rule, 'why': reasons})}"


def _command(command):
    fields = {"member": command.member} if isinstance(command, MemberCommand) else {}
    fields |= {name: getattr(command, name, None) for name in _COMMAND_FIELDS}
    if image := getattr(command, "image", None):
        fields["from"] = image.checkpoint
    return f"command {command.type} to {command.node}{_pairs(fields)}"


def _pairs(fields):
    shown = {name: round(it, 1) if isinstance(it, float) else it for name, it in fields.items()}
    return "".join(f" {name}={value}" for name, value in shown.items() if value)

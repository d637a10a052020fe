"""The core under a hand-turned clock, with executors that answer at once unless told not to.

After every turn the invariants are checked, and so is the journal: the records reported as changed
must rebuild the very state that the core holds.
"""

import itertools
import json

from decamp.events.api import JobRequest, NodeRequest, Query, Submit
from decamp.events.commands import (
    SPEC_NUMBER,
    Activate,
    Find,
    ListImages,
    ListJobs,
    Prepare,
    Prune,
    PutSpec,
    Release,
    Save,
    Stop,
    StoreCommand,
)
from decamp.events.model import Gpu, Host, Image, JobSpec, NodeInfo, Origin, Owner
from decamp.events.notices import Notice
from decamp.events.reports import (
    Heartbeat,
    JobList,
    MemberHeartbeat,
    MemberReport,
    Phase,
    Register,
    StoreReport,
    Usage,
)
from decamp.events.values import as_datetime
from decamp.executors.protocol import dispatch, member
from decamp.executors.protocol.member import MemberStatus
from decamp.policy.core import Core, Noticed
from decamp.policy.core.queries import answers
from decamp.policy.core.state import invariants, records
from decamp.rules import load_rules, parse_rules

GB = 10**9
NO_PERIODIC = "  - {name: never, every: 1h, do: ignore}\n"


class Bench:
    def __init__(self, rules=None):
        self.rules = load_rules() if rules is None else parse_rules(rules)
        self.core = Core(self.rules)
        self.now = 1_800_000_000.0
        self.wake_at = None
        self.journal = {}
        self.infos, self.sizes, self.cards, self.versions = {}, {}, {}, {}
        self.memory = {}
        self.sent, self.decisions, self.outcomes = [], [], {}
        self.statuses, self.unanswered = {}, []
        self.slow = lambda command: False
        """Commands to leave in `unanswered`."""
        self.fail = lambda command: None
        """The Failure with which to answer a command."""
        self.damage = lambda command: {}
        self.cannot = lambda command: None
        """The Failure that keeps a store task from being done at all."""
        self.stored, self.notes = {}, {}
        self._tickets = (f"t{n}" for n in itertools.count(1))

    def give(self, *inputs):
        out = self.core.handle(self.now, *inputs)
        self.wake_at = out.wake_at
        self.decisions += out.decisions
        self.outcomes |= {outcome.ticket: outcome for outcome in out.outcomes}
        self.sent += out.commands
        state = self.core.fleet.state
        self.journal |= {key: json.loads(records.encode(state, key)) for key in out.records}
        assert list(invariants.violations(self.core.fleet)) == []
        assert records.rebuild(self.journal) == state
        for command in out.commands:
            if self.slow(command):
                self.unanswered.append(command)
            else:
                self.answer(command)
        return out

    def restart(self):
        self.core = Core(self.rules, records.rebuild(self.journal))
        return self.give()

    def wait(self, seconds):
        end = self.now + seconds
        while self.wake_at is not None and self.wake_at <= end:
            self.now = self.wake_at
            self.give()
        self.now = end

    def finish(self, seconds=0.0):
        """Answer, after this long, the last command that was left unanswered."""
        self.wait(seconds)
        command = self.unanswered[-1]
        self.unanswered = [
            each
            for each in self.unanswered
            if each.serial != command.serial or each.member != command.member
        ]
        self.answer(command, seconds)

    def answer(self, command, seconds=0.0):
        if isinstance(command, StoreCommand):
            self._store_task(command)
            return
        if isinstance(command, ListJobs):
            held = {job for job, _ in self.stored}
            self.give(JobList(ticket=command.ticket, store="s", jobs=held, **_sender(command)))
        if not isinstance(command, Prepare | Activate | Save | Release | Stop):
            return
        status = self.statuses.get(command.member) or MemberStatus(phase=Phase.PREPARING)
        result = {"failure": self.fail(command), "seconds": seconds}
        if isinstance(command, Prepare):
            self.cards[command.member] = command.gpus
            self.versions[command.member] = command.spec.versions
        elif isinstance(command, Save) and not result["failure"]:
            result["image"] = self.write(command)
        phase = member.phase_after(command, result.get("image"))
        if result["failure"] and isinstance(command, Prepare | Activate):
            phase = Phase.BROKEN
        status = status.answering(command.serial, phase=phase, **result)
        self.statuses[command.member] = status
        report = dispatch.report(self.infos[command.node], command.member, status)
        news = _sender(command)
        if isinstance(command, Activate):
            uid = command.member.job
            news["usage"] = Usage(host_bytes=self.sizes[uid], memory=self.memory.get(uid, 0))
        self.give(report.model_copy(update=news))

    def write(self, save):
        image = self.stored.setdefault((save.member.job, save.serial), {})[save.member.rank] = (
            Image(
                rank=save.member.rank,
                job=save.member.job,
                checkpoint=save.serial,
                number=save.number,
                method=save.method,
                digest="0" * 64,
                size=self.sizes[save.member.job],
                stored=self.sizes[save.member.job],
                final=save.final,
                origin=Origin(
                    host=self.infos[save.node].host,
                    gpus=self.cards[save.member],
                    memory=self.memory.get(save.member.job, 0),
                    epoch=save.member.epoch,
                    versions=self.versions[save.member],
                ),
            )
        )
        return image

    def _store_task(self, command):
        held = {number: each for (job, number), each in self.stored.items() if job == command.job}
        fields = {"damaged": self.damage(command), "failure": self.cannot(command)}
        if isinstance(command, Find):
            fields["found"] = [
                each
                for n in (command.checkpoint, command.also)
                for each in held.get(n, {}).values()
            ]
        elif isinstance(command, ListImages):
            created = dict.fromkeys(held, self.now)
            fields = {
                "found": [each for ranks in held.values() for each in ranks.values()],
                "spec": self.notes.get(command.job),
                "created": created,
                "damaged": fields["damaged"],
            }
        elif isinstance(command, PutSpec):
            self.notes[command.job] = command.spec
        elif isinstance(command, Prune):
            for number in held:
                if number <= command.through and number not in command.keep:
                    del self.stored[command.job, number]
            if SPEC_NUMBER not in command.keep:
                self.notes.pop(command.job, None)
        self.give(StoreReport(job=command.job, serial=command.serial, **fields, **_sender(command)))

    def node(self, name, gpus=0, *, chip="H100", driver="580.95", cards=None, host=(), **fields):
        cards = cards or [f"GPU-{name}-{n}" for n in range(gpus)]
        described = {
            "store": "s",
            "criu": "4.2",
            "driver": driver if cards else None,
            "gpus": [Gpu(uuid=card, chip=chip, memory=80 * GB) for card in cards],
        }
        usual = {"boot_id": "boot", "state_id": name, "heartbeat": 1e7, "save_rate": GB}
        info = NodeInfo(name=name, host=Host(**described | dict(host)), **usual | fields)
        self.infos[name] = info
        self.give(Register(info=info, at=self.now))

    def beat(self, name, **fields):
        incarnation = self.infos[name].incarnation
        return self.give(Heartbeat(node=name, incarnation=incarnation, at=self.now, **fields))

    def uses(self, name, rank=0, **usage):
        """A heartbeat tells of a job's latest member."""
        last = [each for each in self.commands(Activate, name) if each.member.rank == rank][-1]
        usage = Usage(**{"host_bytes": self.sizes[last.member.job]} | usage)
        # Sizes reach the journal only with the job's next change.
        self.core.fleet.out.records["jobs", last.member.job] = None
        self.beat(last.node, members=[MemberHeartbeat(member=last.member, usage=usage)])

    def submission(self, name, size=GB, warm_from=None, memory_used=0, **fields):
        ticket = next(self._tickets)
        self.sizes[ticket], self.memory[ticket] = size, memory_used
        fields.setdefault("owner", Owner(uid=1000, gid=1000))
        spec = JobSpec(name=name, command=("train",), **fields)
        return Submit(ticket=ticket, spec=spec, warm_from=warm_from)

    def run(self, *arguments, **fields):
        self.give(submission := self.submission(*arguments, **fields))
        return submission.ticket

    def noticed(self, kind, deadline=None, **fields):
        due = None if deadline is None else as_datetime(self.now + deadline)
        return Noticed(Notice(kind=kind, deadline=due, **fields), next(self._tickets))

    def notify(self, kind, deadline=None, **fields):
        noticed = self.noticed(kind, deadline, **fields)
        self.give(noticed)
        return noticed.ticket

    def request(self, kind, **fields):
        ticket = next(self._tickets)
        self.give(kind(ticket=ticket, **fields))
        return ticket

    def ask(self, verb, job, **fields):
        return self.request(JobRequest, verb=verb, job=job, **fields)

    def ask_node(self, verb, node):
        return self.request(NodeRequest, verb=verb, node=node)

    def report(self, name, phase, rank=0, **fields):
        """Something happens to a job's latest member, unasked."""
        last = [each for each in self.commands(Activate, name) if each.member.rank == rank][-1]
        self.give(MemberReport(member=last.member, phase=phase, **_sender(last), **fields))

    def query(self, about="status", **fields):
        return answers.answer(self.core, self.now, Query(about=about, **fields))

    def job(self, name):
        return self.query(job=name).jobs[0]

    def where(self, name):
        return self.job(name).state, self.job(name).node

    def node_state(self, name):
        return next(node.state for node in self.query().nodes if node.name == name)

    def checkpoints(self, name):
        return [each.number for each in self.query("checkpoints", job=name).checkpoints]

    def serials(self, name):
        return [each.serial for each in self.query("checkpoints", job=name).checkpoints]

    def commands(self, kind, name=None):
        uid = name and self.job(name).uid
        chosen = [each for each in self.sent if isinstance(each, kind)]
        return [each for each in chosen if uid is None or each.member.job == uid]

    def story(self, name, event=None):
        return [each for each in self.decisions if each.job == name and event in (None, each.event)]

    def refusals(self, name):
        """The codes that the job's latest placement gave, by node."""
        told = [each for each in self.story(name) if each.event in ("placed", "waiting", "refused")]
        return {reason.about: reason.code for reason in told[-1].reasons}


def _sender(command):
    return {"node": command.node, "incarnation": command.incarnation}


def is_save(command):
    return isinstance(command, Save)


def rules(*lines, rest=""):
    """A rule file from one-line rules, with periodic checkpoints off unless a line asks."""
    return (
        "version: 1\nrules:\n" + "".join(f"  - {{{line}}}\n" for line in lines) + NO_PERIODIC + rest
    )

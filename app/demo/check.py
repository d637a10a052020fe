"""Reads the demo job's output, and judges whether the move changed anything."""

import itertools
import json
from dataclasses import dataclass, field
from pathlib import Path

from decamp.demo import job


@dataclass(frozen=True)
class Step:
    step: int
    pi: float
    time: float
    process: str


@dataclass
class Transcript:
    steps: list[Step] = field(default_factory=list)
    digest: str | None = None
    stray: list[str] = field(default_factory=list)
    """Any other lines, such as a traceback."""

    @classmethod
    def read(cls, log: Path) -> "Transcript":
        transcript = cls()
        text = log.read_text(errors="replace") if log.exists() else ""
        for line in text.split("\n")[:-1]:  # The last may be half written.
            if line.startswith('{"step"'):
                transcript.steps.append(Step(**json.loads(line)))
            elif line.startswith('{"digest"'):
                transcript.digest = json.loads(line)["digest"]
            else:
                transcript.stray.append(line)
        return transcript


@dataclass(frozen=True)
class Proof:
    steps: int
    in_order: bool
    """Every step from the first to the last was taken exactly once."""
    digest: str | None
    expected: str
    """The digest of as many steps, computed here without interruption."""
    same_process: bool
    pause: float
    """The longest time between two steps, by the job's own clock."""
    paused_after: int

    @property
    def ok(self) -> bool:
        return self.in_order and self.digest == self.expected


def prove(transcript: Transcript, seed: int) -> Proof:
    steps = transcript.steps
    last = steps[-1].step
    reference = job.Cpu(job.first_state(seed))
    for _ in range(last):
        reference.step()
    pause, paused_after = max((b.time - a.time, a.step) for a, b in itertools.pairwise(steps))
    return Proof(
        steps=last,
        in_order=[each.step for each in steps] == list(range(1, last + 1)),
        digest=transcript.digest,
        expected=job.digest(reference.state()),
        same_process=steps[0].process == steps[-1].process,
        pause=pause,
        paused_after=paused_after,
    )

"""Finds out early whether a job can be saved and restored, while little is at stake.

A new job is saved once, soon after its start, and that checkpoint is drilled on another node.
"""

import itertools

from decamp.events.api import ProofState
from decamp.events.model import Method
from decamp.events.reports import FailureKind
from decamp.policy.core.checkpoints import drills, estimates, methods
from decamp.policy.core.scheduler import placement
from decamp.policy.core.scheduler.placers import placer_of
from decamp.policy.core.scheduler.request import PlacementResult
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import bandwidth_group
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import Run, Running
from decamp.policy.core.state.store_task import DrillTask

FIRST_SAVE_AFTER = 20.0
FIRST_EXIT_AFTER = 600.0
"""The same for a job that exits to save itself, which would otherwise only repeat its loading."""
WAIT_FOR_CUDA = 180.0
"""How long the first save waits for CUDA, without which it would not test the hardest part."""

_AT_ONCE = 16
"""About this many first saves and drills use one store at a time."""
_NODES_ASKED = 64
_LOOK_SOON = 10.0
_LOOK_LATER = 300.0


def verdict(fleet: Fleet, job: Job) -> tuple[ProofState, str]:
    """Say what is known of a job's checkpoints, and why."""
    proof, run = job.proof, job.live
    if run and (failure := methods.why_unsavable(fleet, job, run)):
        return "unsavable", failure.message
    if proof.state == "restored":
        return "proven", proof.reason
    if proof.state == "failed":
        # An image that lacks only a file is still of use, once the file is there.
        fixable = any(each.kind is FailureKind.CHANGED for each in proof.failed_on.values())
        return "unproven" if fixable else "unsavable", proof.reason
    return "unproven", proof.reason or _why_untested(job)


def wants_save(fleet: Fleet, job: Job, run: Run, method: Method) -> bool:
    """Whether a job that gets periodic checkpoints should have one now, ahead of its timer."""
    if not _applies(fleet, job) or run.started is None:
        return False
    if method in run.lasting_failures and methods.why_unsavable(fleet, job, run):
        return True  # Only a save can show that the cause has gone. Failed saves back off.
    if job.good_checkpoints or job.proof.state == "restored":
        return False
    if not _is_time(fleet, job, run.started):
        return False
    loading = job.spec.gpus and not all(member.gpu_bytes for member in run.members)
    if loading and fleet.now < run.started + WAIT_FOR_CUDA:
        fleet.wake(job, min(fleet.now + _LOOK_SOON, run.started + WAIT_FOR_CUDA))
        return False
    return _has_its_turn(fleet, job, run)


def drill_if_due(fleet: Fleet, job: Job) -> None:
    """Drill a running job's newest checkpoint, until one has restored on another node."""
    proof, run = job.proof, job.live
    if proof.elsewhere or not _applies(fleet, job) or run is None or run.started is None:
        return
    busy = (
        not isinstance(run.phase, Running)
        or run.checking
        or fleet.saves.intent_of(job)
        or job.tasks(DrillTask)
    )
    if busy or not job.good_checkpoints:
        return
    checkpoint = job.good_checkpoints[0]
    # A job that waits for this one's place waits for the result, so the drill takes no turn.
    awaited = run.blocking and not run.blocking.ready and not checkpoint.drills
    if not (awaited or _is_time(fleet, job, run.started)):
        return
    if not awaited and proof.turn is not None and proof.turn > fleet.now:
        fleet.wake(job, proof.turn)  # To choose a node costs far more.
        return
    if (node := _choose_node(fleet, job, run, checkpoint)) is None:
        if proof.state != "restored":
            fleet.wake(job, fleet.now + _LOOK_LATER)
    elif not awaited and _is_busy(fleet, node):
        fleet.wake(job, fleet.now + _LOOK_SOON)
    elif awaited or _has_its_turn(fleet, job, run):
        proof.turn = None
        drills.start(fleet, job, checkpoint, node, "periodic")


def can_drill(fleet: Fleet, job: Job, run: Run, checkpoint: Checkpoint) -> bool:
    """Whether any one node could restore all its images, which a gang's may not allow."""
    return bool(job.tasks(DrillTask)) or _choose_node(fleet, job, run, checkpoint) is not None


def _applies(fleet: Fleet, job: Job) -> bool:
    """Whether to test the job early. An allocation has no other node, and no spare memory."""
    return fleet.rules.proof and placer_of(job).knows_nodes


def _why_untested(job: Job) -> str:
    if tasks := job.tasks(DrillTask):
        return f"{job.checkpoint(tasks[0].checkpoint)} is being drilled on {tasks[0].node}"
    if job.failed_saves and job.reason:
        return job.reason
    if not job.good_checkpoints:
        return "it has no checkpoint yet; `decamp checkpoint` takes one"
    command = "move" if job.spec.pod else "checkpoints drill"
    return f"no checkpoint of it has been restored yet; `decamp {command}` tries one"


def _is_time(fleet: Fleet, job: Job, started: float) -> bool:
    young = job.spec.saves_and_exits and not job.checkpoints
    at = max(started + (FIRST_EXIT_AFTER if young else FIRST_SAVE_AFTER), job.proof.retry_at)
    fleet.wake(job, at)
    return at <= fleet.now


def _has_its_turn(fleet: Fleet, job: Job, run: Run) -> bool:
    """Whether the job may use the store now. Jobs take turns, spaced by how long each needs."""
    proof, store = job.proof, fleet.nodes[run.node].store
    if proof.turn is None:
        proof.turn = max(fleet.now, fleet.next_proof_turn.get(store, 0.0))
        seconds = estimates.save_seconds(fleet, job, run, None)
        fleet.next_proof_turn[store] = proof.turn + seconds / _AT_ONCE
        fleet.journal("jobs", job.uid)
    fleet.wake(job, proof.turn)
    return proof.turn <= fleet.now


def _choose_node(fleet: Fleet, job: Job, run: Run, checkpoint: Checkpoint) -> str | None:
    """Choose another node, the least tried first, or the job's own if no other could take it."""
    if job.spec.pod:  # Its processes can be made only in a container like its own.
        return None

    def rank(name: str) -> tuple[bool, float, bool, bool]:
        tried = checkpoint.drills[name].at if name in checkpoint.drills else 0.0
        return name in own, tried, name in job.proof.failed_on, _is_busy(fleet, name)

    own, reaching = set(run.nodes), fleet.index.reaching[checkpoint.store]
    names = dict.fromkeys((*itertools.islice(reaching, _NODES_ASKED), *run.nodes))
    at_home = checkpoint.drills.get(checkpoint.node)
    if job.proof.state == "restored" or (at_home and at_home.failure is None):
        names.pop(checkpoint.node, None)
    for name in sorted(names, key=rank):
        if name in reaching and placement.can_restore(
            fleet, job, checkpoint, name, PlacementResult()
        ):
            if len(reaching) > _NODES_ASKED:
                reaching.move_to_end(name)
            return name
    return None


def _is_busy(fleet: Fleet, name: str) -> bool:
    """Whether the node has a drill already, or a rescue needs its bandwidth."""
    group = bandwidth_group(fleet.nodes[name].info)
    return name in fleet.index.drilling or fleet.saves.has_deadline(group)

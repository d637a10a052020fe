"""Brings the records of an earlier release's journal to today's format, as parsed JSON."""

from typing import Any

Row = dict[str, Any]

_JOB_KEYS = {
    "berth": "reservation",
    "strays": "terminating",
    "order": "manual_intent",
    "doubt": "unconfirmed_checkpoint",
    "litter": "gc_pending",
    "noted": "spec_backup",
    "hush_until": "start_blocked_until",
    "safe": "saved_progress",
    "began_with": "start_progress",
    "fled_upgrade": "moved_for_upgrade",
    "seed": "warm_source",
    "racing": "save_deadline",
}
_NODE_KEYS = {"hello_at": "registered_at", "former": "past_incarnations", "spent": "vacated"}
_TASKS = {
    "find": ("find", "checkpoints"),
    "verify": ("verify", "checkpoints"),
    "prune": ("prune", "keep"),
    "recall": ("list", "known"),
}


def from_format_3(table: str, row: Any) -> Any:
    if table == "nodes":
        node = _renamed(row, _NODE_KEYS)
        node["conditions"] = {
            key: _renamed(each, {"sources": "notices"}) for key, each in node["conditions"].items()
        }
        return node
    if table != "jobs":
        return row
    job = _renamed(row, _JOB_KEYS)
    _keep_numbers(job)
    job["phase"] = _job_phase(job)
    job["manual_intent"] = _intent(job["manual_intent"])
    job["store_tasks"] = {serial: _task(each) for serial, each in job.pop("chores").items()}
    job["waiters"] = [_renamed(each, {"errand": "drill"}) for each in job["waiters"]]
    for waiter in job["waiters"]:
        waiter["kind"] = waiter["condition"] and waiter["condition"].split()[0]
    return job


def _keep_numbers(job: Row) -> None:
    """Users know these checkpoints by their serials, so the count goes on from those."""
    job["checkpoints"] = [_numbered(each) for each in job["checkpoints"]]
    job["warm_source"] = _numbered(job["warm_source"])
    if run := job["run"]:
        job["run"] = run | {"source": _numbered(run["source"]), "draft": _unnumbered(run["draft"])}
    job["unconfirmed_checkpoint"] = _unnumbered(job["unconfirmed_checkpoint"])
    # A pruned one may have had a higher serial than any that is kept, if the last was made offline.
    job["last_number"] = job["serial"] if job["checkpoints"] else 0


def _numbered(row: Row | None) -> Row | None:
    return row and row | {"serial": row["number"]}


def _unnumbered(row: Row | None) -> Row | None:
    """A save gets its number only when it is committed."""
    return row and _renamed(row, {"number": "serial"})


def _job_phase(job: Row) -> Row:
    state, run, found, unvouched = map(job.pop, ("state", "run", "found", "unvouched"))
    plan, parked = (_plan(job.pop(key), state) for key in ("comeback", "parked"))
    if run:
        return {"name": "placed", "run": _run(run), "plan": plan}
    if plan:
        return {"name": "queued", "plan": plan, "waits_for": "node" if state == "waiting" else None}
    if state != "suspended":
        return {"name": "ended", "state": state}
    if not unvouched:
        return {"name": "suspended", "resume_plan": parked}
    keys = {"last_resort": "offline_checkpoint"}
    return {"name": "discovered", "members": {k: _renamed(it, keys) for k, it in found.items()}}


def _run(row: Row) -> Row:
    run = _renamed(row, {"last_resort": "offline_checkpoint", "rulings": "matches"})
    step, draft, laps, pool = map(run.pop, ("step", "draft", "laps", "pool"))
    stop = {"intent": _intent(run.pop("intent")), "checkpoint": draft}
    save = stop | {"estimate": run.pop("estimate")}
    data: dict[str, Row] = {
        "activating": {"laps": laps},
        "saving": save,
        "releasing": {"save": save if draft else None},
        "stopping": stop,
    }
    run["phase"] = {"name": step, **data.get(step, {})}
    run["members"] = [each | {"pool": each["pool"] or pool} for each in run["members"]]
    # `told` was the sentence last logged. Without it, each match is logged once more.
    run["matches"] = {
        key: {name: value for name, value in each.items() if name != "told"}
        for key, each in run["matches"].items()
    }
    if loss := run["loss"]:
        run["loss"] = _renamed(loss, {"story": "message"}) | {"during": _intent(loss["during"])}
    return run


def _plan(row: Row | None, state: str) -> Row | None:
    return row and row | {"intent": _intent(row["intent"]), "first": state == "pending"}


def _intent(row: Row | None) -> Row | None:
    return row and _renamed(row, {"shun": "exclude_origin"})


def _task(row: Row) -> Row:
    task = {"store": row["store"]}
    if row["kind"] == "note":
        return task | {"name": "put_spec"}
    if row["kind"] == "drill":
        return task | {"name": "drill", "checkpoint": row["numbers"][0], "node": row["node"]}
    name, numbers = _TASKS[row["kind"]]
    return task | {"name": name, numbers: row["numbers"]}


def _renamed(row: Row, keys: dict[str, str]) -> Row:
    return {keys.get(key, key): value for key, value in row.items()}

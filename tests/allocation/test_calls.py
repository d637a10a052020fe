"""`decamp exec` delivers the calls of its own engine."""

from support.webhooks import SECRET, Hook


def run(terminal, hook, script, code):
    (terminal.folder / "rules.yaml").write_text(
        f"version: 1\nrules: [{{name: tell, on: job.ended, call: {{url: '{hook.url}'}}}}]"
    )
    flags = ("--name", "my job", "--store", "store", "--rules", "rules.yaml")
    return terminal.decamp("exec", *flags, "--", "sh", "-c", script, code=code)


def test_the_end_of_the_job_is_delivered_before_the_wrapper_exits(terminal):
    with Hook() as hook:
        ran = run(terminal, hook, "exit 0", 0)
    (event,) = hook.bodies
    assert (event["type"], event["source"]) == ("decamp.job.ended", "/decamp/exec/my%20job")
    assert event["data"]["state"] == "succeeded" and "not delivered" not in ran.text


def test_a_call_that_cannot_be_delivered_is_reported_and_keeps_the_exit_status(terminal):
    with Hook(listening=False) as hook:
        ran = run(terminal, hook, "exit 3", 3)
    assert ran.err.count("Connection refused") == 1 and SECRET not in ran.text
    assert "calls of rule tell that were not delivered: 1; the job has ended" in ran.err

import urllib.request

from support.fake_driver import FakeDriver
from support.fleet import wait_for
from support.servers import free_address
from support.webhooks import SECRET, Hook, status


def rules(**call_on):
    lines = (
        f"  - {{name: {name}, on: {kind}, call: {{{call}}}}}\n"
        for name, (kind, call) in call_on.items()
    )
    return "version: 1\nrules:\n" + "".join(lines)


def outbox(fleet):
    return {each["rule"]: each for each in fleet.status()["rules"]["calls"]}


def test_a_receiver_starts_an_executor_and_the_waiting_job_runs_there(fleet, tmp_path):
    def scale(body):
        yield from status(202)
        driver = FakeDriver(tmp_path / "driver", cards=body["data"]["need"]["gpus"])
        fleet.start_executor("new", env=driver.env, wait=False)

    with Hook(scale) as hook:
        fleet.start("small", rules=rules(scale=("job.waiting", f"url: '{hook.url}'")))
        fleet.spawn("run", "run", "--name", "train", "--gpus", "3", "--", "sleep", "600")
        fleet.wait_for_job("train", state="running", node="new")
    (event,) = hook.bodies
    assert (event["type"], event["subject"]) == ("decamp.job.waiting", "train")
    assert event["source"] == "/decamp/default"


def test_calls_outlive_the_engine_and_show_no_secret(fleet):
    def get(path):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return direct.open(f"http://{address}{path}").read().decode()

    address, token, file = free_address(), fleet.folder / "token", fleet.folder / "rules.yaml"
    token.write_text(f"{SECRET}-token\r\n")
    with Hook(lambda _: None) as hung, Hook(lambda _: status(503)) as down:
        file.write_text(
            rules(
                hung=("custom.ping", f"url: '{hung.url}'"),
                down=("custom.ping", f"url: '{down.url}', token_file: {token}"),
            )
        )
        fleet.env["DECAMP_LOG_LEVEL"] = "debug"
        fleet.start_engine("--rules", file, "--http", address, wait=False)
        fleet.start_executor("a")
        for name in ("one", "two"):
            fleet.decamp("run", "--name", name, "--", "sleep", "600")
        fleet.decamp("notify", "custom.ping", "--node", "a", "--wait")
        wait_for(lambda: hung.posts and "503" in outbox(fleet)["down"]["error"])
        wait_for(lambda: "decamp_waiting_calls 4.0" in get("/metrics"))
        assert "decamp_call_failures_total 0.0" not in get("/metrics")
        shown = [fleet.decamp("status").text, str(fleet.status()), get("/metrics")]
        shown.append(get("/page/board"))

        fleet.kill("engine")
        tried, before = {*hung.ids, *down.ids}, (len(hung.posts), len(down.posts))
        hung.answer = down.answer = lambda _: status(200)
        fleet.restart("engine")
        wait_for(lambda: "decamp_calls_delivered_total 4.0" in get("/metrics"))
        assert not any(each["waiting"] for each in outbox(fleet).values())

    for hook, count in zip((hung, down), before, strict=True):
        assert {body["subject"] for body in hook.bodies[count:]} == {"one", "two"}
    assert tried <= {*hung.ids[before[0] :], *down.ids[before[1] :]}
    assert down.posts[-1].headers["Authorization"] == f"Bearer {SECRET}-token"
    shown += [fleet.output("engine"), str(fleet.story("one")), str(fleet.story("two"))]
    assert "503" in fleet.output("engine") and not any(SECRET in each for each in shown)

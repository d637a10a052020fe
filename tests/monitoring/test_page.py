"""One real fleet, seen in a real Chromium and by promtool. The tests follow on from one another."""

import json
import re
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect

from decamp.events.bus import Address
from decamp.events.connection import connect
from decamp.policy.engine import streams
from decamp.policy.engine.journal.writer import Journal
from support.browser import chromium
from support.core import Bench, rules
from support.fleet import Fleet, wait_for
from support.jobs import saver
from support.programs import program
from support.servers import free_address, request

MONITORING = Path(__file__).parents[2] / "deploy/monitoring"
MARKUP = "<img src=x>"
JOB = "<b>train&.1"
SECRET = "hunter2-in-the-environment"

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def site(tmp_path_factory, browser):
    with Fleet(tmp_path_factory.mktemp("page")) as fleet:
        at = {name: free_address() for name in ("engine", "a")}
        (fleet.folder / "rules.yaml").write_text(rules())
        flags = ("--http", at["engine"], "--rules", "rules.yaml", "--log-format", "json")
        fleet.start_engine(*flags, wait=False)
        wait_until_ready(at["engine"])
        page, complaints, asked = browser.new_page(), [], []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("request", lambda each: asked.append(each.url))
        page.goto(f"http://{at['engine']}/")
        yield SimpleNamespace(**locals())


@pytest.fixture(scope="module")
def moved(site):
    """A job has been moved by a reclaim while the page, opened on an empty fleet, looked on."""
    fleet, page = site.fleet, site.page
    expect(page.locator("#jobs")).to_contain_text("No jobs yet")
    page.evaluate("window.neverReloaded = true")
    fleet.start_executor("a", "--capacity", "spot", "--http", site.at["a"], wait=False)
    fleet.start_executor("b", "--label", f"rack={MARKUP}", wait=False)
    expect(page.locator("#nodes .state")).to_have_text(["ready", "ready"])
    flags = ("--node", "a", "--method", "application", "--label", f"team={MARKUP}")
    fleet.decamp("run", "--name", JOB, *flags, "--", *saver(), env={"API_KEY": SECRET})
    cells = page.locator("#jobs tbody td")
    expect(cells.nth(2)).to_have_text("a")
    expect(cells.nth(5)).to_contain_text("fits")
    page.locator("#jobs .name").press("Enter")
    expect(page.locator(".timeline > li").first).to_contain_text("running on a")
    fleet.decamp("notify", "spot.reclaim", "--node", "a", "--deadline", "50m", "--wait")
    return site


def wait_until_ready(address):
    wait_for(lambda: request(f"http://{address}/readyz")[0] == 200, f"{address} to be ready")


def promtool(*arguments, given=None):
    command = [program("promtool"), *map(str, arguments)]
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def scrape(site, name):
    status, text = request(f"http://{site.at[name]}/metrics")
    return text if status == 200 else ""


def dashboard_queries():
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def test_a_new_leader_shows_a_gang_and_the_gpu_hours_that_the_last_saved_and_lost(
    browser, tmp_path
):
    """The last leader is the core on a bench, where hours take no time."""
    bench = Bench(rules())
    bench.now = time.time() // 1 - 3 * 3600
    for name in "abcde":
        bench.node(name, gpus=2)
    bench.run("gang", members=3, gpus=2, method="application")
    bench.wait(2 * 3600)
    bench.notify("spot.reclaim", 120, node=bench.job("gang").nodes[0])
    bench.wait(900)
    bench.notify("node.lost", node=bench.job("gang").nodes[0])
    first, second, _ = bench.job("gang").nodes

    async def hand_over(url):
        async with connect(Address(url), "test") as bus:
            await streams.create(bus)
            await Journal(bus).rewrite(bench.core.fleet.state)

    with Fleet(tmp_path) as fleet, browser.new_page() as page:
        with start_blocking_portal() as portal:  # Playwright has this thread's event loop.
            portal.call(hand_over, fleet.nats.url)
        fleet.start_engine("--http", address := free_address(), wait=False)
        wait_until_ready(address)
        page.goto(f"http://{address}/")
        figures = page.locator("#figures > div")
        expect(figures.nth(3)).to_contain_text("Saved12.0 GPU-hours2 moves")
        expect(figures.nth(4)).to_contain_text("Lost1.5 GPU-hours")
        expect(page.locator("#jobs tbody td").nth(2)).to_have_text(f"{first}, {second} +1")
        expect(page.locator("#jobs tbody td").nth(3)).to_have_text("3\N{MULTIPLICATION SIGN}2")
        totals = "decamp_saved_gpu_seconds_total 43200.0", "decamp_lost_gpu_seconds_total 5400.0"
        assert all(each in request(f"http://{address}/metrics")[1] for each in totals)


def test_the_move_appears_without_a_reload(moved):
    page = moved.page
    expect(page.locator("#jobs tbody td").nth(2)).to_have_text("b")
    expect(page.locator(".timeline")).to_contain_text("running on b from checkpoint")
    expect(page.locator("#figures")).to_contain_text("1 move since")
    expect(page.locator("#rules tbody tr:not(.unused)")).to_contain_text(["spot.reclaim"])
    left = page.locator("#nodes .notice strong")
    expect(left).to_have_text(re.compile(r"\dm \d\ds left"))
    expect(left).not_to_have_text(left.inner_text())
    assert page.evaluate("window.neverReloaded")


def test_users_text_stays_text_and_no_environment_arrives(moved):
    page, origin = moved.page, f"http://{moved.at['engine']}/"
    expect(page.locator("#jobs .label")).to_have_text(f"team={MARKUP}")
    expect(page.locator("#jobs .name")).to_have_text(JOB)
    assert page.locator(":is(main, aside) img, .name b").count() == 0
    assert [each for each in moved.complaints if "status of 503" not in each] == []
    for url in set(moved.asked):
        assert url.startswith(origin)
        status, text = request(url)
        assert status == 200 and SECRET not in text


def test_the_keyboard_closes_the_history_and_filters(moved):
    page = moved.page
    page.keyboard.press("Escape")
    expect(page.locator("#story")).to_be_hidden()
    expect(page.locator("#jobs .name")).to_be_focused()
    page.keyboard.type("/rack=<IMG")
    expect(page.locator("#nodes .name")).to_have_text(["b"])
    expect(page.locator("#jobs")).to_contain_text("No job matches")
    page.keyboard.press("Escape")
    expect(page.locator("#nodes .name")).to_have_text(["a", "b"])


def test_the_log_carries_the_job_and_the_cause(moved):
    wait_for(lambda: "running on b" in moved.fleet.output("engine"))
    lines = map(json.loads, moved.fleet.output("engine").split("\n")[:-1])
    saved = next(line for line in lines if line.get("event") == "saved")
    assert (saved["job"], saved["node"], saved["cause"]) == (JOB, "a", "spot.reclaim")


def test_promtool_accepts_the_metrics_and_they_are_all_that_alerts_and_dashboard_need(moved):
    saves = 'decamp_executor_command_duration_seconds_count{command="save",result="ok"} 1.0'
    wait_for(lambda: "decamp_moves_total 1.0" in scrape(moved, "engine"))
    wait_for(lambda: saves in scrape(moved, "a"))
    offered = set()
    for name in moved.at:
        wait_until_ready(moved.at[name])
        promtool("check", "metrics", given=(text := scrape(moved, name)))
        assert "train" not in text and "img" not in text
        offered |= set(re.findall(r"^[a-z_]+", text, re.MULTILINE))
    assert all(name.startswith("decamp_") for name in offered)
    used = (MONITORING / "alerts.yaml").read_text() + " ".join(dashboard_queries())
    assert set(re.findall(r"decamp_\w+", used)) <= offered


def test_the_alerts_pass_their_tests_and_the_dashboards_queries_parse(tmp_path):
    promtool("check", "rules", "--lint-fatal", MONITORING / "alerts.yaml")
    promtool("test", "rules", MONITORING / "alerts.test.yaml")
    alerts, tests = ((MONITORING / f"alerts{end}.yaml").read_text() for end in ("", ".test"))
    assert set(re.findall(r"alert: (\w+)", alerts)) == set(re.findall(r"alertname: (\w+)", tests))
    rules = [
        {"record": f"panel_{at}", "expr": re.sub(r"\$__\w+", "5m", query)}
        for at, query in enumerate(dashboard_queries())
    ]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules")


def test_a_standby_shows_the_same_and_a_dead_engines_page_says_so(moved):
    fleet, other = moved.fleet, moved.browser.new_page()
    # Only now, since it would take over from a leader that a busy machine held up.
    moved.at["standby"] = free_address()
    fleet.start_engine("--http", moved.at["standby"], name="standby", wait=False)
    fleet.wait_for_output("standby", "standing by")
    promtool("check", "metrics", given=(text := scrape(moved, "standby")))
    assert "decamp_leader 0.0" in text and "decamp_jobs" not in text
    other.goto(f"http://{moved.at['standby']}/")
    expect(other.locator("#pulse")).to_have_text("Live, through a standby")
    expect(other.locator("#jobs .name")).to_have_text(JOB)

    fleet.kill("engine")
    expect(moved.page.get_by_role("alert")).to_contain_text("The engine is gone")
    expect(moved.page.locator("#jobs .name")).to_have_text(JOB)
    expect(other.locator("#pulse")).to_have_text("Live")
    expect(other.locator("#figures")).to_contain_text("1 move since")

    fleet.restart("engine", wait=False)
    expect(moved.page.locator("#pulse")).to_contain_text("Live")
    expect(moved.page.get_by_role("alert")).to_be_empty()

    fleet.nats.kill()
    expect(other.get_by_role("alert")).to_contain_text("NATS is out of reach")
    for address in moved.at.values():
        wait_for(lambda address=address: request(f"http://{address}/readyz")[0] == 503)
        assert request(f"http://{address}/healthz")[0] == 200

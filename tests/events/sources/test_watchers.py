"""The watchers, against stand-ins for the clouds and for NVML."""

import ctypes
import queue
import time
import types

import anyio
import pynvml
import pytest

from decamp.events.sources import publisher
from decamp.events.sources.aws import AwsWatcher
from decamp.events.sources.azure import AzureWatcher
from decamp.events.sources.gcp import GcpWatcher
from decamp.events.sources.health import SourceError
from decamp.events.sources.nvml import NvmlWatcher
from decamp.events.sources.sqs import SqsWatcher
from support import clouds
from support.clouds import from_now
from support.fleet import wait_for
from support.samples import sample

DAY = 86400
SCHEDULED = "events/maintenance/scheduled"


def reboot(days):
    due = from_now(days * DAY, "%-d %b %Y 04:00:00 GMT")
    return [{"EventId": "e", "Code": "system-reboot", "State": "active", "NotBefore": due}]


def test_aws_is_heard_once_through_failures_proxies_and_expired_tokens(listener, monkeypatch):
    with clouds.Aws("i-1") as aws, clouds.Aws("i-proxy") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.delenv("no_proxy", raising=False)
        aws.fail(500, "redirect", "drop", "half")
        aws.set(SCHEDULED, reboot(20))
        listener.start(AwsWatcher(aws.url))
        [first] = listener.expect("node.maintenance")
        assert first.node == "i-1" and first.deadline.timestamp() > time.time() + 19 * DAY

        aws.tokens.clear()
        aws.set(SCHEDULED, reboot(30))
        later, withdrawn = listener.expect("node.maintenance", "notice.cancel")
        assert later.deadline > first.deadline and withdrawn.id == first.id
        assert "/elsewhere" not in aws.requests and not proxy.requests


def test_an_outage_of_the_source_shows_and_withdraws_nothing(listener):
    with clouds.Azure("vm_1") as azure:
        azure.set("Events", [azure.event("x", "Redeploy", "vm_0", "vm_1", seconds=600)])
        listener.start(AzureWatcher(azure.url))
        listener.expect("node.maintenance")
        azure.broken = True
        wait_for(lambda: "503" in listener.trouble)
        azure.broken = False
        wait_for(lambda: not listener.trouble)
        listener.expect()
        assert not azure.approved


def test_what_ended_while_the_watcher_was_down_is_withdrawn(listener):
    with clouds.Azure("vm_1") as azure:
        azure.set("Events", [azure.event("x", "Reboot", "vm_1", seconds=900)])
        listener.start(AzureWatcher(azure.url))
        listener.expect("node.maintenance")
        listener.stop()
        azure.set("Events", [])
        listener.start(AzureWatcher(azure.url))
        assert listener.expect("notice.cancel")[0].id == "x"


def test_gcp_is_heard_through_a_broken_poll_and_keeps_its_deadline_over_a_restart(listener):
    with clouds.Gcp("vm") as gcp:
        listener.start(GcpWatcher(gcp.url))
        wait_for(lambda: len(gcp.waiting) == 2)
        gcp.fail("drop", 503)
        gcp.set("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE")
        [first] = listener.expect("node.maintenance")
        assert 3500 < first.deadline.timestamp() - time.time() <= 3600

        listener.start(GcpWatcher(gcp.url))
        assert listener.expect("node.maintenance") == [first]
        gcp.set("maintenance-event", "NONE")
        listener.expect("notice.cancel")
        gcp.set("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE")
        assert listener.expect("node.maintenance")[0].id != first.id


def test_while_nats_is_down_notices_are_overheard_and_later_stored_in_order(listener, nats):
    with clouds.Gcp("vm") as gcp:
        listener.start(GcpWatcher(gcp.url))
        nats.kill()
        try:
            gcp.set("maintenance-event", "TERMINATE_ON_HOST_MAINTENANCE")
            wait_for(lambda: listener.overheard)
            gcp.set("preempted", "TRUE")
            wait_for(lambda: len(listener.overheard) == 2)
        finally:
            nats.start()
        assert listener.expect("node.maintenance", "spot.reclaim") == listener.overheard


def test_a_damaged_memory_is_passed_over_and_a_newer_one_refused(listener, tmp_path):
    memory = tmp_path / "sources" / "gcp.json"
    memory.parent.mkdir()
    with clouds.Gcp("vm") as gcp:
        memory.write_text('{"v": 1, "topics": 3}')
        gcp.set("preempted", "TRUE")
        listener.start(GcpWatcher(gcp.url))
        listener.expect("spot.reclaim")
        listener.stop()
        memory.write_text('{"v": 2}')
        listener.start(GcpWatcher(gcp.url))
        with pytest.RaisesGroup(pytest.RaisesExc(SourceError, match="has version 2")):
            listener.join()


@pytest.fixture
def sqs(listener, monkeypatch, tmp_path):
    with clouds.Queue() as sqs:
        for name, value in sqs.env(tmp_path).items():
            monkeypatch.setenv(name, value)
        listener.start(SqsWatcher(sqs.queue_url, sqs.url, 3600))
        yield sqs
        listener.stop()


def health(days, written, status="upcoming"):
    body = sample("aws-eventbridge-health-scheduled")
    body["detail"] |= {
        "startTime": from_now(days * DAY, "%a, %-d %b %Y 02:00:00 GMT"),
        "lastUpdatedTime": from_now(written),
        "statusCode": status,
        "affectedEntities": [{"entityValue": "i-1"}],
    }
    return body


def test_nothing_stays_in_the_queue_and_a_block_is_looked_up(sqs, listener):
    block = sample("aws-eventbridge-capacity-block-expiry")
    block["detail"]["end-date"] = from_now(2400)
    sqs.reservations[block["detail"]["capacity-reservation-id"]] = ["i-1", "i-2"]
    stale_hook = sample("aws-eventbridge-asg-terminate") | {"time": from_now(-7200)}
    long_past = sample("aws-sns-spot-warning")
    sqs.fail(500, "drop")
    sqs.send("\x00 junk", {"Event": "autoscaling:TEST_NOTIFICATION"}, stale_hook, long_past, block)
    wait_for(lambda: not sqs.messages)
    assert "about 0 messages" in anyio.run(SqsWatcher(sqs.queue_url, sqs.url, 60).check)
    assert [each.node for each in listener.expect("spot.reclaim", "spot.reclaim")] == ["i-1", "i-2"]


def test_a_new_date_replaces_the_old_in_whatever_order_they_come(sqs, listener):
    sqs.send(health(10, written=-300))
    listener.expect("node.maintenance")
    sqs.send(health(20, written=-200))
    postponed, _ = listener.expect("node.maintenance", "notice.cancel")
    sqs.send(health(10, written=-300))
    wait_for(lambda: not sqs.messages)
    sqs.send(health(20, written=-100, status="closed"))
    assert listener.expect("notice.cancel")[0].id == postponed.id


def test_messages_that_keep_going_back_to_the_queue_show_as_trouble(sqs, listener):
    sqs.denied.add("DeleteMessage")
    sqs.send(*[{"Event": "autoscaling:TEST_NOTIFICATION"}] * 3)
    wait_for(lambda: "DeleteMessage" in listener.trouble)
    sqs.denied.clear()
    sqs.time_out_visibility()
    wait_for(lambda: not (sqs.messages or listener.trouble))


def test_a_hooks_limit_does_not_start_again_when_its_message_comes_back(sqs, listener):
    hook = sample("aws-eventbridge-asg-terminate") | {"time": from_now(0)}
    taken = sqs.hooks[hook["detail"]["LifecycleActionToken"]] = []
    sqs.send(hook)
    listener.expect("node.drain")
    sqs.first_received = dict.fromkeys(sqs.messages, time.time() - DAY)
    sqs.time_out_visibility()
    wait_for(lambda: not sqs.messages)
    assert "CompleteLifecycleAction" not in taken


def test_a_notice_that_gets_no_outcome_is_repeated_while_it_stands(listener, monkeypatch):
    monkeypatch.setattr(publisher, "_TO_BE_ANSWERED", 0.1)
    with clouds.Gcp("vm") as gcp:
        gcp.set("preempted", "TRUE")
        listener.start(GcpWatcher(gcp.url))
        wait_for(lambda: len(listener.stored()) > 1)
        first, again, *_ = listener.stored()
        assert again == first


class FakeNvml:
    """Two GPUs. `events` takes (GPU, Xid), or an NVML error code."""

    def __init__(self, monkeypatch):
        self.events, self.lost = queue.Queue(), set()
        calls = {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "EventSetCreate": object,
            "EventSetFree": lambda events: None,
            "DeviceGetCount": lambda: 2,
            "DeviceGetHandleByIndex": lambda index: ctypes.c_void_p(index + 1),
            "DeviceGetUUID": lambda card: f"GPU-{card.value - 1}",
            "DeviceRegisterEvents": lambda card, kinds, events: self._memory(card),
            "DeviceGetMemoryInfo": self._memory,
            "EventSetWait_v2": self._wait,
        }
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", call)

    def _memory(self, card):
        if card.value - 1 in self.lost:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    def _wait(self, events, milliseconds):
        try:
            event = self.events.get(timeout=0.05)
        except queue.Empty:
            event = pynvml.NVML_ERROR_TIMEOUT
        if isinstance(event, int):
            raise pynvml.NVMLError(event)
        return types.SimpleNamespace(device=ctypes.c_void_p(event[0] + 1), eventData=event[1])


def test_xids_are_told_once_with_their_gpu_and_a_vanished_gpu_is_a_fault(listener, monkeypatch):
    nvml = FakeNvml(monkeypatch)
    assert "2 GPUs" in anyio.run(NvmlWatcher("a").check)
    listener.start(NvmlWatcher("a"))
    for event in [(0, 43), *[(1, 48)] * 100, pynvml.NVML_ERROR_UNKNOWN, (0, 13)]:
        nvml.events.put(event)
    told = listener.expect("gpu.fault", "gpu.fault")
    nvml.lost.add(0)
    nvml.events.put(pynvml.NVML_ERROR_GPU_IS_LOST)
    told += listener.expect("gpu.fault")
    assert [(each.gpu, each.xid) for each in told] == [("GPU-1", 48), ("GPU-0", 13), ("GPU-0", 79)]
    listener.stop()


def test_a_gpu_that_cannot_be_registered_shows_and_the_others_are_heard(listener, monkeypatch):
    nvml = FakeNvml(monkeypatch)
    nvml.lost.add(0)
    with pytest.raises(SourceError, match="GPU 0 reports no faults"):
        anyio.run(NvmlWatcher("a").check)
    listener.start(NvmlWatcher("a"))
    wait_for(lambda: "GPU 0 reports no faults" in listener.trouble)
    nvml.events.put((1, 48))
    assert listener.expect("gpu.fault")[0].gpu == "GPU-1"
    listener.stop()

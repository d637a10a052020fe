"""What providers send beyond the samples."""

import base64
import json
from datetime import UTC, datetime, timedelta

import pytest

from decamp.cli.decode import DECODERS
from decamp.events.sources.decoding import Context, parse_time, read_change
from support.samples import sample

NOW = datetime(2026, 3, 3, 10, 0, 5, tzinfo=UTC)
RECLAIM = {"kind": "spot.reclaim", "node": "gpu-7"}


def reading(source, body, at=NOW, machine="gpupool_1", **context):
    payload = (body if isinstance(body, str) else json.dumps(body)).encode()
    return read_change(DECODERS[source], payload, Context(at, machine, **context))


def decode(*arguments, **context):
    notices, fault = reading(*arguments, **context)
    assert fault is None
    return notices


def kinds(*arguments, **context):
    return [notice.kind for notice in decode(*arguments, **context)]


def event(name, **detail):
    body = sample(f"aws-eventbridge-{name}")
    return body | {"detail": body["detail"] | detail}


def azure(**fields):
    return {"Events": [sample("azure-redeploy-shared")["Events"][0] | fields]}


def node(labels=None, conditions=None, **spec):
    metadata = {"name": "n", "uid": "u", "labels": labels}
    return {
        "kind": "Node",
        "metadata": metadata,
        "spec": spec,
        "status": {"conditions": conditions},
    }


@pytest.mark.parametrize(
    "spelling",
    [
        "2026-03-09T04:00:00Z",
        "2026-03-09T04:00:00.000Z",
        "2026-03-09t05:00:00.000000000+01:00",
        "2026-03-09T04:00:00+0000",
        "2026-03-09T04:00:00",
        "2026-03-09 04:00:00 UTC",
        "9 Mar 2026 04:00:00 GMT",
        "09 Mar 2026 04:00:00 GMT",
        "Mon, 9 Mar 2026 04:00:00 GMT",
        "Mon, 09 Mar 2026 04:00:00 +0000",
        "1773028800",
        1773028800000,
    ],
)
def test_a_time_is_read_in_every_spelling(spelling):
    assert parse_time(spelling) == datetime(2026, 3, 9, 4, tzinfo=UTC)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("aws", "aws-imds-spot-terminate"),
        ("aws", "aws-imds-rebalance"),
        ("aws", "aws-sns-spot-warning"),
        ("aws", "aws-eventbridge-asg-terminate"),
        ("aws", "aws-eventbridge-capacity-block-expiry"),
        ("gcp", "gcp-upcoming-maintenance"),
        ("azure", "azure-preempt"),
        ("azure", "azure-redeploy-shared"),
        ("kubernetes", "k8s-pod-preempted"),
        ("kubernetes", "k8s-kueue-evicted"),
    ],
)
def test_a_long_past_event_moves_nothing(source, name):
    assert decode(source, sample(name), NOW + timedelta(days=30)) == []


def test_a_reboot_that_still_reads_active_when_it_is_over_is_withdrawn():
    listed = [sample("aws-imds-maintenance-canceled")[0] | {"State": "active", "Description": ""}]
    [announced] = decode("aws", listed)
    [ended] = decode("aws", listed, NOW + timedelta(days=9), previous=json.dumps(listed).encode())
    assert (announced.deadline.day, ended.kind, ended.id) == (12, "notice.cancel", announced.id)


def test_one_bad_entry_hides_no_other_and_withdraws_nothing():
    good = {"NotBefore": "9 Mar 2026 04:00:00 GMT", "EventId": "good"}
    before = json.dumps([good | {"EventId": "bad"}]).encode()
    notices, fault = reading(
        "aws", [{"NotBefore": "soon", "EventId": "bad"}, good], previous=before
    )
    assert [notice.kind for notice in notices] == ["node.maintenance"]
    assert str(fault) == "entry 1: NotBefore: 'soon' is not a time"


def test_a_reclaim_is_heard_even_without_a_time_that_can_be_read():
    assert decode("aws", {"action": "stop", "time": "soon"})[0].deadline is None
    assert kinds("azure", azure(EventType="Preempt", NotBefore="soon")) == ["spot.reclaim"]
    assert decode("aws", "not a time", path="spot/termination-time") == []


def test_a_second_interruption_of_one_instance_is_a_new_event():
    first, second = ({"action": "stop", "time": f"2026-03-03T1{hour}:02:00Z"} for hour in "01")
    assert decode("aws", first)[0].id != decode("aws", second)[0].id


def test_hibernation_comes_without_warning():
    [notice] = decode("aws", event("spot-warning", **{"instance-action": "hibernate"}))
    assert notice.deadline == NOW.replace(second=0)


@pytest.mark.parametrize(
    ("state", "minutes_late", "expected"),
    [
        ("running", 0, []),
        ("shutting-down", 0, ["node.maintenance"]),
        ("stopped", 0, ["node.lost"]),
        ("stopping", 3, []),
        ("stopped", 3, []),
        ("terminated", 1440, ["node.lost"]),
    ],
)
def test_only_a_machine_that_is_surely_off_is_lost(state, minutes_late, expected):
    at = NOW + timedelta(minutes=minutes_late)
    assert kinds("aws", event("state-terminated", state=state), at) == expected


def test_a_hook_is_read_without_an_envelope_and_a_warm_pool_is_no_drain():
    hook = event("asg-terminate")["detail"] | {"Time": "2026-03-03T10:00:00.123Z"}
    assert kinds("aws", {"Type": "Notification", "Message": json.dumps(hook)}) == ["node.drain"]
    assert kinds("aws", hook | {"Destination": "WarmPool"}) == ["node.maintenance"]


@pytest.mark.parametrize(
    ("source", "body"),
    [
        ("aws", {"Event": "autoscaling:TEST_NOTIFICATION", "Time": "2026-03-03T10:00:00.123Z"}),
        ("aws", {"Type": "SubscriptionConfirmation", "Message": "You have chosen to subscribe"}),
        ("aws", {"LifecycleTransition": "autoscaling:EC2_INSTANCE_LAUNCHING"}),
        ("aws", {"detail-type": "Object Created", "source": "aws.s3"}),
        ("aws", event("health-scheduled", service="RDS")),
        ("aws", event("health-scheduled", eventTypeCategory="accountNotification")),
        ("aws", "InService"),
        ("gcp", "FALSE"),
        ("gcp", "MIGRATE_ON_HOST_MAINTENANCE"),
        ("azure", azure(EventType="Freeze", DurationInSeconds=9)),
        ("azure", azure(Resources=["gpupool_10"])),
        ("kubernetes", node(taints=[{"key": "node.kubernetes.io/unreachable"}])),
        ("kubernetes", node(taints=[{"key": "aks-node-termination-handler/freeze"}])),
        ("kubernetes", node({"nvidia.com/gpu-driver-upgrade-state": "upgrade-required"})),
        ("kubernetes", {"kind": "Lease", "metadata": {}}),
        ("alertmanager", {"alerts": [{"labels": {"alertname": "DiskFull", "node": "n"}}]}),
        ("alertmanager", {"alerts": [{"labels": {"gpu": "0", "err_code": "0", "node": "n"}}]}),
        ("nvml", "NVRM: Xid (PCI:0000:05:00): 43, pid=7, name=python"),
    ],
)
def test_tests_pauses_and_other_peoples_events_mean_nothing(source, body):
    assert decode(source, body) == []


def test_googles_hour_counts_only_from_a_change_that_was_seen():
    value = "TERMINATE_ON_HOST_MAINTENANCE"
    assert decode("gcp", value, previous=value.encode())[0].deadline is None
    assert kinds("gcp", "NONE", previous=value.encode()) == ["notice.cancel"]


def test_googles_other_spelling_and_longer_notice_are_read():
    [planned] = decode("gcp", {"window_start_time": "2026-04-01T19:00:00+00:00"})
    assert planned.deadline == datetime(2026, 4, 1, 19, tzinfo=UTC)
    assert decode("gcp", {"startTimeWindow": {"earliest": "2026-04-01T19:00:00Z"}}) == [planned]
    assert decode("gcp", "TRUE", preemption_notice=120)[0].deadline == NOW + timedelta(seconds=120)
    assert reading("gcp", "TRUE", path="instance/scheduling/preemptible").fault


def test_an_azure_event_that_has_started_is_the_same_event_due_now():
    [scheduled] = decode("azure", azure(Resources=["GPUPool_1"]))
    [started] = decode("azure", azure(EventStatus="Started", NotBefore=""))
    assert (started.id, started.deadline) == (scheduled.id, NOW)


@pytest.mark.parametrize(
    ("marked", "kind"),
    [
        (node(), "node.drain"),
        (node(taints=[{"key": "ToBeDeletedByClusterAutoscaler", "value": "1"}]), "node.drain"),
        (node(taints=[{"key": "aws-node-termination-handler/spot-itn"}]), "spot.reclaim"),
        (node(taints=[{"key": "aks-node-termination-handler/redeploy"}]), "node.maintenance"),
        (node(taints=[{"key": "node.kubernetes.io/out-of-service"}]), "node.lost"),
        (
            node(
                {"cloud.google.com/gke-spot": "true"},
                taints=[{"key": "cloud.google.com/impending-node-termination"}],
            ),
            "spot.reclaim",
        ),
        (node({"nvidia.com/gpu-driver-upgrade-state": "drain-required"}), "driver.upgrade"),
    ],
)
def test_a_cordon_is_an_event_only_when_nothing_else_explains_it(marked, kind):
    cordoned = marked | {"spec": marked["spec"] | {"unschedulable": True}}
    assert kinds("kubernetes", cordoned) == [kind]


def test_a_date_days_ahead_hides_no_cordon():
    message = "Redeploy Scheduled: Fri, 06 Mar 2026 10:00:00 GMT."
    scheduled = [{"type": "VMEventScheduled", "status": "True", "message": message}]
    cordoned = node(conditions=scheduled, unschedulable=True)
    assert kinds("kubernetes", cordoned) == ["node.maintenance", "node.drain"]


def test_deleting_a_node_withdraws_its_drain_but_not_its_reclaim():
    taints = [{"key": "aws-node-termination-handler/spot-itn"}, {"key": "karpenter.sh/disrupted"}]
    [withdrawn] = decode("kubernetes", {"type": "DELETED", "object": node(taints=taints)})
    assert withdrawn.kind == "notice.cancel" and "karpenter" in withdrawn.id


def test_aks_conditions_give_the_event_and_its_deadline():
    def scheduled(what):
        message = f"{what} Scheduled: Tue, 03 Mar 2026 10:00:34 GMT. For more information..."
        return node(conditions=[{"type": "VMEventScheduled", "status": "True", "message": message}])

    [notice] = decode("kubernetes", scheduled("Preempt"))
    assert (notice.kind, notice.deadline) == ("spot.reclaim", NOW.replace(second=34))
    assert decode("kubernetes", scheduled("Freeze")) == []


@pytest.mark.parametrize(
    ("provider_id", "instance"),
    [
        ("gce://project/us-central1-a/gpu-vm-7", "gpu-vm-7"),
        ("azure:///subscriptions/s/x/virtualMachineScaleSets/pool/virtualMachines/1", "pool_1"),
        ("azure:///subscriptions/s/x/virtualMachines/alone", "alone"),
        ("", None),
    ],
)
def test_a_provider_id_becomes_the_id_that_the_machine_knows_itself_by(provider_id, instance):
    [notice] = decode("kubernetes", node(providerID=provider_id, unschedulable=True))
    assert notice.instance == instance


def test_a_pods_disruption_names_its_job_and_can_be_called_off():
    pod = sample("k8s-pod-preempted")["object"]
    assert decode("kubernetes", pod)[0].job == "train-0"
    assert decode("kubernetes", sample("k8s-kueue-evicted"))[0].job == "train"
    pod["metadata"]["labels"] = {"decamp/job": "mine"}
    before = json.dumps(pod).encode()
    pod["status"]["conditions"][0]["status"] = "False"
    [notice] = decode("kubernetes", pod, previous=before)
    assert (notice.kind, notice.job) == ("notice.cancel", "mine")


def test_a_workload_that_finished_as_it_was_evicted_moves_nothing():
    workload = sample("k8s-kueue-evicted")["object"]
    workload["status"]["conditions"].append({"type": "Finished", "status": "True"})
    assert decode("kubernetes", workload) == []


def test_an_alert_gives_its_gpu_and_firing_again_is_a_new_event():
    group = sample("alertmanager-xid79-firing")
    group["alerts"].append(group["alerts"][0] | {"startsAt": "2026-03-03T11:00:00Z"})
    first, second = decode("alertmanager", group)
    assert (first.xid, first.gpu[:12], first.labels["severity"]) == (79, "GPU-e3c5ba51", "critical")
    assert first.id != second.id


def test_an_alert_can_say_what_it_means():
    alert = {
        "labels": {"decamp_kind": "node.maintenance", "hostname": "n"},
        "annotations": {"decamp_deadline": "2026-04-01T00:00:00Z"},
    }
    [notice] = decode("alertmanager", {"alerts": [alert]})
    assert (notice.kind, notice.node, notice.deadline.month) == ("node.maintenance", "n", 4)
    del alert["labels"]["hostname"]
    assert "names no node" in str(reading("alertmanager", {"alerts": [alert]}).fault)


@pytest.mark.parametrize(
    ("xid", "blame"), [(79, "card"), (999, "card"), (13, "application"), (63, "wear")]
)
def test_an_xid_says_whose_fault_it_is(xid, blame):
    [notice] = decode("nvml", f"[ 12.3] NVRM: Xid (PCI:0000:05:00): {xid}, pid=7\n" * 3)
    assert (notice.xid, notice.labels) == (xid, {"blame": blame})


def test_a_cloudevent_has_one_identity_in_every_mode():
    envelope = {"specversion": "1.0", "source": "/a b%41", "id": "7"}
    encoded = base64.b64encode(json.dumps(RECLAIM).encode()).decode()
    binary = {"Ce-SpecVersion": "1.0", "CE-Source": "/a%20b%2541", "ce-id": '"7"'}
    structured = {"Content-Type": "application/cloudevents+json", "ce-specversion": "1.0"}
    notices = [
        *decode("cloudevents", envelope | {"data": RECLAIM}, headers=structured),
        *decode("cloudevents", envelope | {"data_base64": encoded}),
        *decode("cloudevents", RECLAIM, headers=binary),
    ]
    assert [notice.id for notice in notices] == ["/a b%41#7"] * 3


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        ({"specversion": "1.0"}, {}, "no 'data'"),
        ({"specversion": "1.0", "data": RECLAIM, "data_base64": ""}, {}, "never both"),
        ({"specversion": "1.0", "data_base64": "?"}, {}, "not base64"),
        (RECLAIM, {"ce-specversion": "1.0", "ce-id": "%c0%a0"}, "UTF-8"),
        ([], {"content-type": "application/cloudevents-batch+json"}, "one at a time"),
    ],
)
def test_a_malformed_cloudevent_is_refused_with_its_cause(body, headers, cause):
    assert cause in str(reading("cloudevents", body, headers=headers).fault)


@pytest.mark.parametrize(("form", "count"), [("Nonfatal", 0), ("Fatal", 1)])
def test_only_the_fatal_form_of_an_nvlink_error_is_a_fault(form, count):
    assert len(decode("nvml", f"NVRM: Xid (PCI:0000:05:00): 145, RLW_CTRL {form} XC0 i0")) == count


def test_an_alert_names_its_node_rather_than_its_exporters_pod():
    labels = {"xid": "79", "Hostname": "dcgm-exporter-x7k2p", "node": "gpu-7"}
    assert [it.node for it in decode("alertmanager", {"alerts": [{"labels": labels}]})] == ["gpu-7"]


def test_a_capacity_blocks_end_is_read_under_either_name_and_with_one_bare_resource():
    event, known = sample("aws-eventbridge-capacity-block-expiry"), {"machine": "i-0abc"}
    known["reservations"] = {event["detail"]["capacity-reservation-id"]: ["i-0abc"]}
    other = {"detail-type": "Capacity Block Reservation Expiration Warning", "resources": "arn:x"}
    assert decode("aws", event | other, **known) == decode("aws", event, **known) != []

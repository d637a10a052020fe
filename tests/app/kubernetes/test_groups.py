"""What the controller makes of pods and their owners."""

import copy

import pytest

from decamp.events.pods import Steering
from decamp.kubernetes import backoff, groups, owners, steering
from decamp.kubernetes.cache import PodCache
from decamp.kubernetes.mutation import Injection, mutate_pod
from support.workloads import RESCUE, container, owned_pod, replicas

DIGEST = "sha256:" + "a" * 64
EVICTED = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
INDEX = "batch.kubernetes.io/job-completion-index"


def managed(pod):
    return mutate_pod(pod, Injection("decamp:1"))


def with_metadata(pod, **fields):
    return pod | {"metadata": pod["metadata"] | fields}


@pytest.mark.parametrize("command", [["train"], None])
def test_a_pod_is_of_one_group_with_the_launcher_without_it_and_when_pinned(command):
    pod = owned_pod(containers=[container(command=command, args=["-v"])])
    pinned = steering.released(managed(pod), "restore", digest=DIGEST)
    assert pinned["spec"]["containers"][0]["image"] == f"example.test/train:1@{DIGEST}"
    assert groups.group_of(pod) == groups.group_of(managed(pod)) == groups.group_of(pinned)


def test_pods_that_differ_in_what_they_run_or_may_do_are_of_different_groups():
    pod = owned_pod()
    different = [
        pod,
        with_metadata(pod, namespace="other"),
        with_metadata(pod, annotations={INDEX: "1"}),
        with_metadata(pod, labels={"controller-revision-hash": "2"}),
        owned_pod(uid="u2"),
        owned_pod(serviceAccountName="admin"),
        owned_pod(securityContext={"runAsUser": 0}),
        owned_pod(hostNetwork=True),
        owned_pod(hostIPC=True),
        owned_pod(containers=[container(securityContext={"privileged": True})]),
        owned_pod(containers=[container(image="example.test/train:2")]),
        owned_pod(containers=[container(image=f"example.test/train:1@{DIGEST}")]),
        owned_pod(containers=[container(command=["other"])]),
        owned_pod(containers=[container(args=["-v"])]),
    ]
    assert len({groups.group_of(each).id for each in different}) == len(different)


@pytest.mark.parametrize("text", ["x" * 254, "a\nb", "../secrets/key"])
@pytest.mark.parametrize("field", ["owner", "uid"])
def test_a_reference_that_no_owner_could_match_stops_nothing(field, text):
    cache = PodCache(lambda key: None)
    cache.update(with_metadata(owned_pod(**{field: text}), uid="p"), True)
    assert cache.groups["p"].identity is None


@pytest.mark.parametrize(
    ("forged", "superseded"),
    [({}, True), ({"namespace": "other"}, False), ({"name": "x-0"}, False), ({"app": "x"}, False)],
)
def test_only_a_statefulsets_own_pod_ends_the_wait_for_an_ordinal(forged, superseded):
    def pod(revision, app="db", **fields):
        labels = RESCUE | {"app": app, "controller-revision-hash": revision}
        made = owned_pod("StatefulSet", "db", name="db-0", labels=labels)
        return with_metadata(made, uid=revision, **fields)

    owner = with_metadata(replicas("db"), uid="u1", namespace="ml")
    cache = PodCache(lambda key: None)
    cache.update(pod("2", **forged), True)
    assert cache.is_superseded(groups.group_of(pod("1")), owner) == superseded


def test_a_spec_stays_within_its_limits():
    labels = {f"example.test/{number}": "x" for number in range(100)} | {"team": "ml"}
    pod = owned_pod("StatefulSet", "s" * 253, name="s-12", labels=labels, priority=7)
    spec = groups.job_spec(groups.group_of(pod), None, pod)
    assert (spec.name[:4], spec.name[-4:]) == ("ml/s", "s-12")
    assert (len(spec.labels), spec.labels["team"], spec.priority) == (64, "ml", 7)


@pytest.mark.parametrize(
    ("conditions", "deleting", "suspended", "state"),
    [
        ([EVICTED], False, False, "gated"),
        ([EVICTED], True, False, "disrupted"),
        ([], True, False, "deleted"),
        ([], True, True, "disrupted"),
    ],
)
def test_how_a_pod_ends(conditions, deleting, suspended, state):
    pod = with_metadata(managed(owned_pod()), uid="p", deletionTimestamp=deleting and "now")
    pod["status"] = {"conditions": conditions}
    assert groups.describe(pod, {"spec": {"suspend": suspended}}, 0).state == state


@pytest.mark.parametrize(
    ("kind", "index", "owner", "active", "awaited"),
    [
        ("Job", "", None, 0, 0),
        ("Job", "", {"status": {"conditions": [{"type": "Failed", "status": "True"}]}}, 0, 0),
        ("Job", "", {"spec": {"parallelism": 0}}, 0, None),
        ("Job", "3", {"spec": {"completions": 9, "suspend": True}}, 0, None),
        ("Job", "3", {"spec": {"completions": 9}, "status": {"completedIndexes": "0,4-8"}}, 0, 1),
        ("Job", "5", {"spec": {"completions": 9}, "status": {"completedIndexes": "0,4-8"}}, 0, 0),
        ("Job", "3", {"spec": {"completions": 3}}, 0, 0),
        ("ReplicaSet", "", {"spec": {"replicas": 3}}, 1, 2),
        ("ReplicaSet", "", {"spec": {"replicas": 0}}, 1, 0),
        ("StatefulSet", "2", {"spec": {"replicas": 2}}, 0, 0),
        ("StatefulSet", "2", {"spec": {"replicas": 2, "ordinals": {"start": 1}}}, 0, 1),
    ],
)
def test_how_many_more_pods_an_owner_will_make(kind, index, owner, active, awaited):
    group = groups.group_of(owned_pod(kind)).model_copy(update={"index": index})
    owner = owner and {"metadata": {}, "spec": {}} | owner
    assert owners.awaited(group, owner, active) == awaited


@pytest.mark.parametrize(
    ("status", "stopped", "uncounted"),
    [
        ({}, True, True),
        ({}, False, False),  # It may yet succeed.
        ({"conditions": []}, True, False),
        ({"phase": "Succeeded"}, True, False),
        ({"main": 75}, False, True),
        ({"main": 0}, True, False),
        ({"main": 1}, True, False),
        ({"main": 75, "helper": 143}, True, True),
        ({"main": 75, "helper": 1}, True, False),
    ],
)
def test_only_a_rescue_is_kept_from_a_jobs_count(status, stopped, uncounted):
    pod = with_metadata(owned_pod(), deletionTimestamp="now", finalizers=[backoff.TRACKING])
    exits = [
        {"name": name, "state": {"terminated": {"exitCode": status[name]}}}
        for name in status.keys() & {"main", "helper"}
    ]
    pod["status"] = {"conditions": [EVICTED], "containerStatuses": exits} | status
    assert backoff.may_go_uncounted(pod, {"spec": {}}, stopped) == uncounted

    counts = {"rules": [{"action": "Count", "onPodConditions": [EVICTED]}]}
    assert not backoff.may_go_uncounted(pod, {"spec": {"podFailurePolicy": counts}}, stopped)
    failed_before = {"batch.kubernetes.io/job-index-failure-count": "1"}
    pod = with_metadata(pod, annotations=failed_before)
    assert not backoff.may_go_uncounted(pod, {"spec": {}}, stopped)


def test_an_evicted_pod_with_no_launcher_cannot_complete_its_job():
    pod = with_metadata(owned_pod(), deletionTimestamp="now", finalizers=[backoff.TRACKING])
    pod["status"] = {"conditions": [EVICTED]}
    assert backoff.may_go_uncounted(pod, {"spec": {"podReplacementPolicy": "Failed"}}, False)


def test_a_pod_has_the_adapters_unless_it_declines_them():
    declined = with_metadata(owned_pod(), annotations={"decamp/adapters": "false"})
    specs = [groups.job_spec(groups.group_of(it), None, it) for it in (owned_pod(), declined)]
    assert [spec.adapters for spec in specs] == [True, False]


def test_each_of_a_users_terms_is_narrowed():
    zone = {"key": "zone", "operator": "In", "values": ["a"]}
    named = {"key": "metadata.name", "operator": "In", "values": ["n"]}
    terms = [{"matchExpressions": [zone]}, {"matchFields": [named]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    pod = managed(owned_pod(affinity={"nodeAffinity": copy.deepcopy(required)}))
    wanted = Steering(labels={"kubernetes.io/arch": ("amd64",)}, avoid=("b",))
    [narrowed] = steering.released(pod, "restore", wanted)["spec"]["affinity"][
        "nodeAffinity"
    ].values()
    ours = [
        {"key": "kubernetes.io/arch", "operator": "In", "values": ["amd64"]},
        {"key": "decamp/node", "operator": "NotIn", "values": ["b"]},
    ]
    assert narrowed["nodeSelectorTerms"] == [
        {"matchExpressions": [zone, *ours]},
        {"matchFields": [named], "matchExpressions": ours},
    ]


@pytest.mark.parametrize(
    ("image", "image_id", "digest"),
    [
        ("python:3", f"docker.io/library/python@{DIGEST}", DIGEST),
        ("example.test:5000/ml/train", f"example.test:5000/ml/train@{DIGEST}", DIGEST),
        ("train:1", f"docker.io/library/import-2026-01-01@{DIGEST}", ""),
        ("train:1", DIGEST, ""),
    ],
)
def test_only_a_digest_that_can_be_pulled_is_pinned(image, image_id, digest):
    pod = owned_pod(containers=[container(image=image)])
    pod["status"] = {"containerStatuses": [{"name": "main", "imageID": image_id}]}
    assert steering.digest_of(pod) == digest

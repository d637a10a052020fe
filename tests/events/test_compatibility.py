from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decamp.events.compatibility import gpu_map, refuse_dump, refuse_job, refuse_restore
from decamp.events.model import Gpu, Host, Image, JobSpec, NodeInfo, Origin, Owner
from decamp.events.reports import FailureKind
from decamp.events.unsupported import UnsupportedFeature

GIB = 1024**3
MIXED = ["H100", "H100", "A100", "A100"]


def host(name, chips=("H100",) * 4, mig=False, **changes):
    """Its GPUs are called `a0`, `a1` and so on, after its name."""
    gpus = [
        Gpu(uuid=f"{name}{index}", chip=chip, memory=80 * GIB, mig=mig)
        for index, chip in enumerate(chips)
    ]
    usual = {
        "cpu_features": {"sse2", "avx2"},
        "criu": "4.2.1",
        "driver": "580.178.04",
        "store": "shared",
        "versions": {"engine": "0.9", "model": "r7"},
    }
    return Host(**usual | changes, gpus=gpus)


def image(made_on=None, gpus=("a0", "a1"), method="criu"):
    origin = Origin(host=made_on or host("a"), gpus=gpus, gpu_bytes=20 * GIB * len(gpus))
    return Image(
        job="j", checkpoint=1, method=method, digest="", size=1, stored=1, final=True, origin=origin
    )


def code(failure):
    return failure and failure.code


TARGETS = [
    (host("b"), None),
    (host("b", ["H100"] * 8), "gpu_count"),
    (host("b", ["H100"] * 2), "gpu_count"),
    (host("b", [], driver=None), "gpu_count"),
    (host("b", ["A100"] * 4), "gpu_type"),
    (host("b", MIXED), "gpu_type"),
    (host("b", driver="580.95.05"), "driver_version"),
    (host("b", driver="590.1"), "driver_version"),
    (host("b", mig=True), "mig"),
    (host("b", arch="aarch64"), "cpu_arch"),
    (host("b", cpu_features={"sse2"}), "cpu_features"),
    (host("b", cpu_features={"sse2", "avx2", "avx512f"}), None),
    (host("b", criu=None), "no_criu"),
    (host("b", criu="4.1"), "criu_too_old"),
    (host("b", criu="4.2"), None),
    (host("b", criu="4.10"), None),
    (host("b", store="local"), "other_store"),
    (host("b", versions={"engine": "1.0", "model": "r7"}), "version_changed"),
    (host("b", versions={"engine": "0.9"}), "version_changed"),
    (host("b", versions={"engine": "0.9", "model": "r7", "more": "1"}), None),
]


@pytest.mark.parametrize(("target", "expected"), TARGETS)
def test_an_image_made_among_four_gpus_goes_only_to_a_like_host(target, expected):
    assert code(refuse_restore(image(), target, ["b2", "b3"])) == expected


@pytest.mark.parametrize(("target", "expected"), TARGETS)
def test_an_application_image_needs_only_its_store(target, expected):
    refusal = refuse_restore(image(method="application"), target, ["b2", "b3"])
    assert code(refusal) == (expected if expected == "other_store" else None)


def test_an_eight_gpu_node_refuses_a_four_gpu_image_and_says_both_numbers():
    whole = image(gpus=["a0", "a1", "a2", "a3"])
    refusal = refuse_restore(whole, host("b", ["H100"] * 8), ["b0", "b1", "b2", "b3"])
    assert (refusal.code, refusal.kind) == ("gpu_count", FailureKind.NODE)
    assert refusal.message == "it has 8 GPUs; the image was made among 4"


@pytest.mark.parametrize("gpus", [[], ["b0"], ["b0", "b1", "b2"]])
def test_a_member_comes_back_on_as_many_gpus_as_it_held(gpus):
    assert code(refuse_restore(image(), host("b"), gpus)) == "gpu_count"


def test_mixed_gpus_must_be_in_the_same_order_on_the_host_and_in_the_job():
    mixed = image(host("a", MIXED), ["a0", "a2"])
    assert refuse_restore(mixed, host("b", MIXED), ["b1", "b3"]) is None
    assert code(refuse_restore(mixed, host("b", MIXED), ["b3", "b1"])) == "gpu_order"
    assert code(refuse_restore(mixed, host("b", MIXED[::-1]), ["b2", "b0"])) == "gpu_order"


def test_a_job_without_gpus_does_not_mind_gpus_or_drivers():
    assert refuse_restore(image(gpus=[]), host("b", [], driver=None), []) is None


def test_on_driver_580_other_gpus_are_reached_by_a_map_of_every_uuid():
    assert refuse_restore(image(), host("b"), ["b3", "b2"]) is None
    pairs = gpu_map(image().origin, host("b"), ["b3", "b2"])
    assert pairs == {"a0": "b3", "a1": "b2", "a2": "b0", "a3": "b1"}


def isolating(name, chips):
    plain = host(name, chips)
    gpus = [gpu.model_copy(update={"minor": index}) for index, gpu in enumerate(plain.gpus)]
    return plain.model_copy(update={"gpus": tuple(gpus)})


def test_only_its_own_gpus_matter_to_a_job_that_saw_no_others():
    saved = image(isolating("a", MIXED[:3]), ["a2", "a0"])
    origin = saved.origin.model_copy(update={"own_gpus_only": True})
    saved, larger = saved.model_copy(update={"origin": origin}), isolating("b", MIXED * 2)
    assert refuse_restore(saved, larger, ["b1", "b6"]) is None
    assert gpu_map(origin, larger, ["b6", "b1"]) == {"a0": "b1", "a2": "b6"}
    assert gpu_map(origin, origin.host, ["a0", "a2"]) == {}
    assert code(refuse_restore(saved, larger, ["b0", "b1"])) == "gpu_type"
    assert code(refuse_restore(saved, larger, ["b2", "b4"])) == "gpu_order"
    assert code(refuse_restore(saved, larger, ["b0"])) == "gpu_count"
    assert code(refuse_restore(saved, host("b", MIXED), ["b0", "b2"])) == "gpu_isolation"


def test_on_driver_570_only_the_very_same_gpus_will_do():
    here, there = host("a", driver="570.86.15"), host("b", driver="570.86.15")
    assert refuse_restore(image(here), here, ["a0", "a1"]) is None
    assert gpu_map(image(here).origin, here, ["a0", "a1"]) == {}
    for target, gpus in ((there, ["b0", "b1"]), (here, ["a2", "a3"]), (here, ["a1", "a0"])):
        assert code(refuse_restore(image(here), target, gpus)) == "no_remap"


@given(st.permutations(range(4)), st.permutations(range(4)), st.integers(1, 4), st.booleans())
def test_a_map_pairs_every_gpu_with_one_of_its_own_type(old, new, count, moves):
    source, target = host("a", MIXED), host("b" if moves else "a", MIXED)
    held = [source.gpus[index].uuid for index in old[:count]]
    given = [target.gpus[index].uuid for index in new[:count]]
    saved = image(source, held)
    if refuse_restore(saved, target, given) is None and held != given:
        pairs = gpu_map(saved.origin, target, given)
        chips = {gpu.uuid: gpu.chip for gpu in source.gpus + target.gpus}
        assert [pairs[uuid] for uuid in held] == given
        assert sorted(pairs) == [gpu.uuid for gpu in source.gpus]
        assert sorted(pairs.values()) == [gpu.uuid for gpu in target.gpus]
        assert all(chips[was] == chips[now] for was, now in pairs.items())


def test_changed_files_or_versions_make_the_checkpoint_invalid():
    files = refuse_restore(image(), host("b"), ["b0", "b1"], changed_files=["/lib/libc.so.6"])
    versions = refuse_restore(image(), host("b", versions={"engine": "1.0"}), ["b0", "b1"])
    assert (files.code, files.kind) == ("files_changed", FailureKind.CHANGED)
    assert (versions.code, versions.kind) == ("version_changed", FailureKind.CHANGED)
    assert "/lib/libc.so.6" in files.message
    assert versions.message == "it declares engine 1.0; the image ran with 0.9"


def test_a_restore_needs_free_memory_on_the_gpus_that_it_is_given():
    free = {"b0": 20 * GIB, "b1": 20 * GIB, "b2": 19 * GIB, "b3": 80 * GIB}
    assert refuse_restore(image(), host("b"), ["b0", "b1"], gpu_free=free) is None
    refusal = refuse_restore(image(), host("b"), ["b1", "b2"], gpu_free=free)
    assert (refusal.code, refusal.kind) == ("gpu_memory", FailureKind.TRANSIENT)


def test_a_dump_needs_host_memory_for_all_the_gpu_memory_and_a_little_more():
    assert refuse_dump(host("a"), ["a0"], gpu_bytes=40 * GIB, host_free=43 * GIB) is None
    refusal = refuse_dump(host("a"), ["a0"], gpu_bytes=40 * GIB, host_free=40 * GIB)
    assert (refusal.code, refusal.kind) == ("host_memory", FailureKind.TRANSIENT)


@pytest.mark.parametrize(
    ("source", "with_gpu", "without"),
    [
        (host("a", driver="570.86.15"), None, None),
        (host("a", driver="565.57.01"), "driver_too_old", None),
        (host("a", mig=True), "mig", None),
        (host("a", criu=None), "no_criu", "no_criu"),
    ],
)
def test_a_dump_needs_criu_and_for_a_gpu_job_a_whole_gpu_on_driver_570(source, with_gpu, without):
    assert code(refuse_dump(source, ["a0"])) == with_gpu
    assert code(refuse_dump(source, [])) == without


@pytest.mark.parametrize("obstacle", get_args(UnsupportedFeature))
def test_what_cannot_be_checkpointed_is_refused_by_name_with_the_way_out(obstacle):
    refusal = refuse_dump(host("a"), ["a0"], obstacles=[obstacle])
    assert refusal.code == obstacle
    assert refusal.message.endswith("use the application method")


@pytest.mark.parametrize(
    ("executor", "owner", "allow_root", "expected"),
    [
        (0, 1000, False, None),
        (0, 0, False, "root_not_allowed"),
        (0, 0, True, None),
        (1000, 1000, False, None),
        (1000, 1001, False, "other_owner"),
        (1000, 0, True, "other_owner"),
    ],
)
def test_a_job_runs_only_where_it_can_run_as_its_owner(executor, owner, allow_root, expected):
    spec = JobSpec(name="train", command=["true"], owner=Owner(uid=owner, gid=owner))
    node = NodeInfo(
        name="n", boot_id="b", state_id="s", host=host("a"), uid=executor, allow_root=allow_root
    )
    assert code(refuse_job(spec, node)) == expected

"""With TEST_CLUSTER=STATE, the tests use a cluster that was started by hand, and leave it up."""

import os
import secrets
from pathlib import Path

import pytest

from support.kubernetes import images
from support.kubernetes.chart import install_chart
from support.kubernetes.cluster import Cluster
from support.kubernetes.namespace import Namespace


def pytest_itemcollected(item):
    """A file's first test also waits for the images, the cluster and the chart."""
    item.add_marker(pytest.mark.timeout(1200))


@pytest.fixture(scope="module")
def cluster(request):
    """A module can choose `Cluster`'s arguments with a dict named CLUSTER."""
    if state := os.environ.get("TEST_CLUSTER"):
        yield Cluster.attach(Path(state))
        return
    usual = {"nodes": 3, "shared": True, "images": (images.JOB, images.NATS, images.DECAMP)}
    with Cluster(**usual | getattr(request.module, "CLUSTER", {})) as started:
        yield started


@pytest.fixture(scope="module")
def chart(cluster, request):
    """A module can choose the chart's values with a dict named VALUES."""
    install_chart(cluster, **getattr(request.module, "VALUES", {}))


@pytest.fixture
def namespace(cluster, chart):
    with Namespace(cluster, f"ml-{secrets.token_hex(3)}") as made:
        yield made


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when != "teardown" and (cluster := item.funcargs.get("cluster")):
        report.sections.append(("The cluster", cluster.diagnosis()))
    return report

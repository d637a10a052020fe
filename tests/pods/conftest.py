import pytest

from support.kubernetes import images
from support.kubernetes.cluster import Cluster


@pytest.fixture(scope="module")
def cluster(request):
    """A module can choose `Cluster`'s arguments with a dict named CLUSTER."""
    usual = {"images": (images.JOB, images.NATS, images.DECAMP)}
    with Cluster(**usual | getattr(request.module, "CLUSTER", {})) as started:
        yield started


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and report.when != "teardown" and (cluster := item.funcargs.get("cluster")):
        report.sections.append(("The cluster", cluster.diagnosis()))
    return report

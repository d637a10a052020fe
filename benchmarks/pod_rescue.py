"""How soon a labelled pod's job makes its next step, after a drain and after the loss of its node.

    python benchmarks/pod_rescue.py [--drains N] [--lose-node]

Three real kubelets and the chart run on this machine, with no way out. It needs root, and what
`.ci/run` installs. The job counts, and holds 64 MiB of random bytes. For comparison, the same
program is drained as a Deployment without the label, and starts again from zero.
"""

import argparse
import secrets
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import workloads
from support.kubernetes import images
from support.kubernetes.chart import decamp, drained, install_chart
from support.kubernetes.cluster import Cluster
from support.kubernetes.namespace import Namespace, Step

_PROGRAM = """
import os, runpy, sys
heap = os.urandom(64 * 2**20)
sys.path.insert(0, "/programs")
runpy.run_path("/programs/count.py")
"""
_SETTLE = 5.0


def start_job(namespace: Namespace, labelled: bool) -> Step:
    pod = namespace.template("-", args=["-c", _PROGRAM])
    pod["metadata"]["labels"]["decamp/rescue"] = str(labelled).lower()
    if labelled:
        namespace.create("Job", workloads.job(pod=pod))
        return namespace.await_protected()
    # As PID 1, Python would ignore its SIGTERM. And a Job would pause before its next pod.
    pod["spec"]["terminationGracePeriodSeconds"] = 1
    namespace.create("Deployment", workloads.replicas(pod=pod))
    return namespace.await_step()


def time_drains(cluster: Cluster, labelled: bool, count: int) -> list[float]:
    with Namespace(cluster, f"ml-{secrets.token_hex(3)}") as namespace:
        seen, times = [start_job(namespace, labelled)], []
        for _ in range(count):
            time.sleep(_SETTLE)
            node, began = namespace.node_of(seen[-1].pod), time.time()
            with drained(cluster, node):
                seen.append(namespace.await_step(after=seen))
            times.append(seen[-1].time - began)
        if labelled:
            namespace.assert_unbroken(seen[0].run)
            assert seen[-1].run == seen[0].run
        return times


def time_loss(cluster: Cluster) -> float:
    with Namespace(cluster, "lost") as namespace:
        first = start_job(namespace, labelled=True)
        decamp(cluster, "checkpoint", "lost/train")
        node, began = namespace.node_of(first.pod), time.time()
        cluster.kill_node(node)
        second = namespace.await_step(first.run, after=[first], timeout=600)
        return second.time - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drains", type=int, default=5)
    parser.add_argument("--lose-node", action="store_true")
    options = parser.parse_args()
    with Cluster(3, (images.JOB, images.NATS, images.DECAMP), shared=True) as cluster:
        install_chart(cluster)
        medians = []
        for name, labelled in (("rescued", True), ("restarted", False)):
            times = time_drains(cluster, labelled, options.drains)
            medians.append(median := statistics.median(times))
            print(f"{name:<10} {median:.1f} s ({min(times):.1f} to {max(times):.1f})", flush=True)
        print(f"a rescue takes {medians[0] / medians[1]:.2f} times as long as a restart")
        if options.lose_node:
            print(f"after a power loss, the job goes on in {time_loss(cluster):.0f} s")


if __name__ == "__main__":
    main()

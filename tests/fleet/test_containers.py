"""A runc container on a real fleet, through the real command line."""

from support.bundles import bind, configure, make_bundle, stamps
from support.fleet import wait_for

# Each step checks its count, which is in memory, against files of the layer and of a tmpfs.
_JOB = """
rm /etc/deleted; rm -r /etc/replaced; mkdir /etc/replaced; touch /etc/replaced/new
ln /etc/kept /etc/twin; chown 7:8 /etc/kept
exec 4>> /steps
i=0; echo 0 > /count; echo 0 > /run/count; echo 0 > /dev/shm/count
until [ -e /host/finish ]; do
    for file in /count /run/count /dev/shm/count; do
        read -r kept < $file; [ "$kept" = $i ] || exit 1; echo $((i+1)) > $file
    done
    echo $i; echo $i >&4; i=$((i+1)); sleep 0.05
done
{ hostname; ls /etc /etc/replaced; stat -c %u:%g,%h /etc/twin; } > /host/seen
cat /steps > /host/steps
exit 7
"""


def test_a_container_survives_two_moves_and_a_drill_with_its_layer(fleet):
    bundle, log = make_bundle(fleet.folder / "bundle", _JOB), fleet.folder / "box.log"
    rootfs, shared = bundle / "rootfs", fleet.folder / "shared"
    for folder in (rootfs / "etc/replaced", shared):
        folder.mkdir()
    for name in ("deleted", "kept", "replaced/old"):
        (rootfs / "etc" / name).touch()
    configure(
        bundle,
        process={"capabilities": {kind: ["CAP_CHOWN"] for kind in ("bounding", "permitted")}},
        mounts=[{"destination": "/run", "type": "tmpfs"}, bind(shared, "/host")],
    )
    pristine = stamps(rootfs)

    def progresses():
        goal = len(log.read_text().split()) + 3
        wait_for(lambda: len(log.read_text().split()) > goal, log.read_text)

    fleet.start("a", "b")
    fleet.decamp("run", "--name", "box", "--node", "a", "--log", log, "--bundle", bundle)
    progresses()
    fleet.decamp("move", "box", "--to", "b")
    progresses()
    assert "restored" in fleet.decamp("checkpoints", "drill", "box").out
    fleet.decamp("notify", "spot.reclaim", "--node", "b", "--deadline", "2m", "--wait")
    fleet.wait_for_job("box", state="running", node="a")
    progresses()
    (shared / "finish").touch()

    assert "7" in fleet.wait_for_job("box", state="failed")["reason"]
    *steps, last = log.read_text().splitlines()
    assert "what the container wrote is kept" in last
    assert steps == list(map(str, range(len(steps)))) == (shared / "steps").read_text().split()
    seen = "runc /etc: kept replaced twin /etc/replaced: new 7:8,2"
    assert (shared / "seen").read_text().split() == seen.split()
    assert stamps(rootfs) == pristine


def test_a_container_keeps_its_python_path_and_its_first_process_gets_a_cancels_sigterm(fleet):
    job = "trap 'echo handled; exit' TERM; echo $PYTHONPATH; while :; do sleep 0.05; done"
    bundle, log = make_bundle(fleet.folder / "bundle", job), fleet.folder / "box.log"
    configure(bundle, process={"env": ["PATH=/bin", "PYTHONPATH=/own"]})
    fleet.start("a")
    fleet.decamp("run", "--name", "box", "--log", log, "--bundle", bundle)
    wait_for(lambda: "/python:/own\n" in log.read_text(), log.read_text)
    fleet.decamp("cancel", "box")
    assert "handled" in log.read_text()

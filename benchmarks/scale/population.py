"""A fleet as an engine would know it after months of running, written straight to the journal."""

import random
import secrets
import time
import uuid

from decamp.events.bus import Bus
from decamp.events.model import Gpu, Host, Image, JobSpec, NodeInfo, Origin, Owner
from decamp.policy.core.state import records
from decamp.policy.core.state.checkpoint import Checkpoint, Proof
from decamp.policy.core.state.durable import State
from decamp.policy.core.state.job import Job, Placed
from decamp.policy.core.state.node import Node, Pool
from decamp.policy.core.state.run import Member, Run, Running
from decamp.policy.engine import streams
from decamp.policy.engine.journal.writer import Journal

JOBS_A_NODE = 5
HOST_BYTES, GPU_BYTES = 4 * 10**9, 20 * 10**9

_CHECKPOINTS = 3
_CPU_FEATURES = """
    abm adx aes amx_bf16 amx_int8 amx_tile avx avx2 avx512_bf16 avx512_bitalg avx512_fp16
    avx512_vbmi2 avx512_vnni avx512_vpopcntdq avx512bw avx512cd avx512dq avx512f avx512ifma
    avx512vbmi avx512vl avx_vnni bmi1 bmi2 clflushopt clwb cmov cx16 cx8 f16c fma fsgsbase fxsr
    gfni lahf_lm mmx movbe movdir64b movdiri ospke pclmulqdq pni popcnt rdpid rdrand rdseed rdtscp
    serialize sha_ni sse sse2 sse4_1 sse4_2 ssse3 vaes vpclmulqdq waitpkg xgetbv1 xsave xsavec
"""
_COMMON_ENV = {
    f"{prefix}_{setting}": f"/opt/{prefix.lower()}/12.4/{setting.lower()}:/usr/local/{setting}"
    for prefix in ("CUDA", "NCCL", "TORCH", "CONDA", "HF", "XDG")
    for setting in ("HOME", "PATH", "CACHE_DIR", "CONFIG", "PLUGINS")
}


def populate(nodes: int, heartbeat: float) -> State:
    state, now = State(), time.time()
    for number in range(nodes):
        node = Node(_node(number, heartbeat), now)
        state.nodes[node.name] = node
        state.pools.setdefault(node.pool, Pool(now)).running += JOBS_A_NODE
        for gpu in node.info.host.gpus[:JOBS_A_NODE]:
            job = _job(len(state.jobs), node, (gpu.uuid,), now)
            state.jobs[job.uid] = job
    return state


async def write(bus: Bus, state: State) -> None:
    await streams.create(bus)
    journal, keys = Journal(bus), list(records.keys(state))
    await journal.replay()
    for at in range(0, len(keys), 1000):
        await journal.append(state, keys[at : at + 1000], [])


def image(job: str, number: int, host: Host, gpus: tuple[str, ...], *, final: bool) -> Image:
    return Image(
        job=job,
        checkpoint=number,
        method="criu",
        digest=secrets.token_hex(32),
        size=HOST_BYTES + GPU_BYTES,
        stored=HOST_BYTES + GPU_BYTES,
        final=final,
        origin=Origin(host=host, gpus=gpus, gpu_bytes=GPU_BYTES, memory=HOST_BYTES),
    )


def _node(number: int, heartbeat: float) -> NodeInfo:
    chip = {"chip": "NVIDIA H100 80GB HBM3", "memory": 85_520_809_984}
    return NodeInfo(
        name=f"gpu-{number}",
        boot_id=str(uuid.uuid4()),
        state_id=secrets.token_hex(8),
        instance_id=f"i-{secrets.token_hex(8)}",
        capacity="spot",
        labels={"zone": f"zone-{number % 3}", "rack": f"rack-{number // 16}"},
        cpus=192,
        memory=2 * 10**12,
        heartbeat=heartbeat,
        watches=True,
        host=Host(
            cpu_features=frozenset(_CPU_FEATURES.split()),
            criu="4.2.1",
            driver="580.65.06",
            gpus=tuple(Gpu(uuid=f"GPU-{uuid.uuid4()}", **chip) for _ in range(8)),
            store="0123456789abcdef",
        ),
    )


def _job(index: int, node: Node, gpus: tuple[str, ...], now: float) -> Job:
    """It was restored from the oldest of its checkpoints, and last saved minutes ago."""
    uid, host, since = secrets.token_hex(8), node.info.host, now - random.uniform(0, 300)
    name = f"train-{index}"
    spec = JobSpec(
        name=name,
        command=("python", "train.py", "--config", f"configs/{name}.yaml"),
        cwd=f"/home/research/{name}",
        env=_COMMON_ENV | {f"RUN_SETTING_{at}": secrets.token_hex(16) for at in range(10)},
        owner=Owner(uid=1000, gid=1000),
        log=f"/home/research/{name}/out.log",
        gpus=len(gpus),
        labels={"team": "research", "project": f"project-{index % 100}", "experiment": name},
    )
    members = [Member(node.name, gpus, HOST_BYTES, GPU_BYTES, pool=node.pool)]
    run = Run(2, members, None, Running(), _CHECKPOINTS, since)
    job = Job(uid, spec, now - 86400, since, Placed(run), epoch=2, last_node=node.name)
    for age in reversed(range(_CHECKPOINTS)):
        job.progress = job.saved_progress = job.progress + 1200
        serial, at = job.next_serial(), since - 1200 * age
        images = (image(uid, serial, host, gpus, final=False),)
        job.checkpoints.append(
            Checkpoint(serial, at, node.name, host.store, "criu", job.saved_progress, images)
        )
        job.last_number = job.checkpoints[-1].number = serial
    run.source = source = job.checkpoints[0]
    job.spec_backup = host.store
    job.proof = Proof("restored", f"checkpoint 1 restored on {node.name}", elsewhere=True)
    job.restored, job.save_seconds = source.serial, {"criu": 60.0}
    run.started, run.offline_checkpoint = source.at, job.next_serial()
    return job

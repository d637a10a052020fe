"""Builds a job's environment variables, and the file that names its peers."""

from pathlib import Path

from decamp.events.commands import Prepare
from decamp.events.model import Profile
from decamp.executors.isolation import visible_gpus
from decamp.executors.state.member_dir import MemberFolder, discard

_PROFILES: dict[Profile, dict[str, str]] = {
    "plain": {},
    "dumpable": {
        # CRIU cannot dump io_uring, which libuv uses under uvloop, Node.js and PyTorch's TCPStore.
        "UV_USE_IO_URING": "0",
        # The driver cannot suspend GPU memory that is shared, nor CRIU dump an RDMA device.
        "NCCL_P2P_DISABLE": "1",
        "NCCL_SHM_DISABLE": "1",
        "NCCL_NVLS_ENABLE": "0",
        "NCCL_IB_DISABLE": "1",
        "NCCL_NET": "Socket",  # A network plugin, such as AWS's for EFA, ignores the line above.
        "NCCL_NET_PLUGIN": "none",
        "NCCL_CUMEM_ENABLE": "0",
        "NCCL_CUMEM_HOST_ENABLE": "0",
        "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    },
}


def environment(command: Prepare, folder: MemberFolder, handshake: Path) -> dict[str, str]:
    """Return a job's variables. `handshake` is the path at which it sees `folder.handshake`."""
    spec = command.spec
    told = {
        "DECAMP_JOB": spec.name,
        "DECAMP_SAVE_DIR": str(handshake / folder.save_dir.name),
        "DECAMP_SAVED": str(handshake / folder.saved.name),
        "DECAMP_ASKED": str(handshake / folder.asked.name),
        "DECAMP_SIGNAL": spec.signal or "USR1",
        "DECAMP_RANK": str(command.member.rank),
        "DECAMP_MEMBERS": str(spec.members),
    } | visible_gpus.variables(command, folder.read_node_config())
    if command.peers:
        told["DECAMP_PEERS"] = ",".join(command.peers)
        told["DECAMP_PEERS_FILE"] = str(handshake / folder.peers.name)
    if spec.server and spec.server.port:
        told["DECAMP_PORT"] = str(spec.server.port)
    if spec.gpus and spec.method != "application":
        # Open MPI's daemon lists the hardware with hwloc, whose OpenCL would keep the GPUs open.
        told["HWLOC_COMPONENTS"] = f"{spec.env.get('HWLOC_COMPONENTS', '')},-opencl".lstrip(",")
    return spec.env | _PROFILES[spec.profile] | told


def write_peers(command: Prepare, folder: MemberFolder) -> None:
    """Write the peers file for this run, since a restored process keeps its old environment."""
    if command.peers:
        # The job owns the handshake folder and may have left a link there, so nothing is opened.
        draft = folder.path / folder.peers.name
        draft.write_text("".join(f"{peer}\n" for peer in command.peers))
        draft.chmod(0o644)
        folder.data.mkdir(mode=0o700, exist_ok=True)
        folder.handshake.mkdir(mode=0o700, exist_ok=True)
        discard(folder.peers)
        draft.replace(folder.peers)

"""A job for the fake driver that shows in /proc what NCCL's ranks show."""

RANKS = """
import ctypes, itertools, os, socket, sys, time
cuda = ctypes.CDLL(sys.argv[1])
ranks = [word for word in sys.argv[2:] if not word.startswith("--")]
index = next((index for index in range(1, len(ranks)) if not os.fork()), 0)
cards = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
os.environ["CUDA_VISIBLE_DEVICES"] = cards[index % len(cards)]
communicators = []
for rank in ranks[index].split("+") if ranks[index] != "gloo" else ():
    communicators.append(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    communicators[-1].bind(f"\\0/tmp/nccl-socket-{rank}-{os.urandom(8).hex()}")
cuda.fakeAllocate(ctypes.c_uint64(1))
if not os.fork():
    time.sleep(600)
open(f"ready-{index}", "w").close()
for step in itertools.count():
    cuda.fakeCompute()
    if os.path.exists("destroy"):
        while communicators:
            communicators.pop().close()
        open(f"destroyed-{index}", "w").close()
    if os.path.exists("finish"):
        break
    if not index:
        print(step, flush=True)
    time.sleep(0.01)
"""
"""Its arguments are the driver's library, and a word for each process: `1` has a communicator in
which it is rank 1, `0+1` has two, and `gloo` has none. Each forks a worker, and destroys its
communicators once there is a file named `destroy`."""

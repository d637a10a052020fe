# Holds one of each everyday kind of descriptor that CRIU can save.
# Right: it moves, and nothing is said against it.
import ctypes, itertools, mmap, os, select, socket, time

libc = ctypes.CDLL(None)
link = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
link.bind((0, 0))
held = [
    os.eventfd(0), select.epoll(), libc.inotify_init(), libc.timerfd_create(1, 0),
    libc.signalfd(-1, bytes(128), 0), os.pidfd_open(os.getpid()), os.memfd_create("m"), os.pipe(),
    socket.socketpair(), socket.socket(), socket.socket(type=socket.SOCK_DGRAM), mmap.mmap(-1, 9999),
    open("/dev/urandom"), open("/proc/self/stat"), open("/proc/meminfo"), os.open("/", 0),
    open(f"/proc/self/task/{os.getpid()}/stat"), os.openpty(),
]
for step in itertools.count(1):
    print(step, flush=True)
    time.sleep(0.1)

# Counts in System V shared memory, and passes the count through a System V queue.
# Right: both move with it.
# case: user
import ctypes, itertools, struct, time

libc = ctypes.CDLL(None)
libc.shmat.restype = ctypes.c_void_p
size = 4 << 20
count = ctypes.c_long.from_address(libc.shmat(libc.shmget(0, size, 0o600), None, 0) + size - 8)
queue, letter = libc.msgget(0, 0o600), ctypes.create_string_buffer(16)
libc.msgsnd(queue, struct.pack("qq", 1, 1), 8, 0)
for step in itertools.count(1):
    libc.msgsnd(queue, struct.pack("qq", 1, step + 1), 8, 0)
    assert libc.msgrcv(queue, letter, 8, 0, 0o4000) == 8, "the queue is empty"
    count.value += 1
    assert struct.unpack("qq", letter.raw)[1] == count.value == step
    print(step, flush=True)
    time.sleep(0.1)

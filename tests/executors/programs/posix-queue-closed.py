# Has left a POSIX message queue for later.
# Right: it moves with the queue, or the loss is named.
# case: say=queues.are.lost:./later
import ctypes, itertools, os, time

os.close(ctypes.CDLL("librt.so.1").mq_open(b"/later", os.O_CREAT | os.O_RDWR, 0o600, None))
for step in itertools.count(1):
    print(step, flush=True)
    time.sleep(0.1)

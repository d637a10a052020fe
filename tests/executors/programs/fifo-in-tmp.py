# Holds a FIFO that it made under /tmp, as mpirun does.
import itertools, os, tempfile, time

path = tempfile.mkdtemp(dir="/tmp") + "/control"
os.mkfifo(path)
fifo = os.open(path, os.O_RDWR)
os.write(fifo, b"x")
for step in itertools.count(1):
    os.write(fifo, b"x")
    assert os.read(fifo, 1) == b"x"
    print(step, flush=True)
    time.sleep(0.1)
